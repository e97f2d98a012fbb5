"""A table, ready to run."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnweave.backend import IExecutable, LazySteps, PlacedTensor, StepProfile
from nnweave.compiler import OVERREAD, Launch, LaunchLoop, launches
from nnweave.errors import ExecutionError
from nnweave.ir import Array, Bindings
from nnweave_cpu.runtime.layouts import MISFIT, SUCCESS, Header
from nnweave_cpu.runtime.table_maker import TableMaker


class Executable(IExecutable):
    def __init__(self, maker: TableMaker, execute: Callable[..., int], sizes: Bindings) -> None:
        self._maker, self._execute, self._sizes = maker, execute, sizes
        self._table = maker.table(sizes)
        self._words = memoryview(self._table).cast("q")
        self.scratch_bytes = self._words[Header.SCRATCH_BYTES]

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        self._run(inputs, outputs, scratch)

    def profile(
        self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any
    ) -> Sequence[StepProfile]:
        times = np.zeros((self._maker.program.calls, 2), np.int64)
        self._run(inputs, outputs, scratch, times)
        return LazySteps(partial(_steps, self._maker.launches.steps, self._sizes, times))

    def scratch_layout(self) -> Sequence[PlacedTensor]:
        maker, start = self._maker, self._words[Header.ARENA_BYTES] - OVERREAD
        registers = maker.registers(self._sizes)
        offsets = [registers[register] for register in maker.program.arena_offsets]
        steps = len(maker.launches.steps)
        own = PlacedTensor("kernels' own", start, self.scratch_bytes - start, 0, steps)
        return [*maker.launches.layout(self._sizes, offsets), own]

    def _run(self, inputs: Sequence[Any], outputs: Sequence[Any], *memory: Any) -> None:
        program = self._maker.launches
        fits = len(inputs) == len(program.inputs) and len(outputs) == len(program.outputs)
        outcome = self._execute(self._table, *inputs, *outputs, *memory) if fits else MISFIT
        if outcome == MISFIT:
            taken, given = (
                [type_.with_shape(self._sizes.shape(type_.shape)) for type_ in side]
                for side in (program.inputs, program.outputs)
            )
            found = [getattr(buffer, "nbytes", 0) for buffer in (*inputs, *outputs, memory[0])]
            raise ExecutionError(
                f"the cpu backend planned {taken} -> {given} with "
                f"{self.scratch_bytes} bytes of scratch, but got buffers of {found} bytes"
            )
        if outcome != SUCCESS:
            subject = list(launches(program.steps))[outcome].subject
            raise ExecutionError(f"{subject}: an index in its data is out of range")


def _steps(steps: Sequence[Launch | LaunchLoop], size: Bindings, times: Array) -> list[StepProfile]:
    """`times` has each call's first start and total duration, or zeros if it never ran."""
    profiles = []
    for (call, repeats), (start, ns) in zip(_repeated(steps, size), times.tolist(), strict=True):
        if start:
            flops, nbytes = repeats * size(call.flops), repeats * size(call.touched_bytes)
            profiles.append(StepProfile(call.name, call.origins, start, ns, flops, nbytes))
    return profiles


def _repeated(
    steps: Sequence[Launch | LaunchLoop], size: Bindings, repeats: int = 1
) -> Iterator[tuple[Launch, int]]:
    for step in steps:
        if isinstance(step, LaunchLoop):
            yield from _repeated(step.body, size, repeats * size(step.count))
        else:
            yield step, repeats
