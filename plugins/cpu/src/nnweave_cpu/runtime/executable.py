"""A schedule, ready to run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnweave.backend import DirectCall, IExecutable, LazySteps, PlacedTensor, StepProfile
from nnweave.compiler import LaunchSchedule
from nnweave.errors import ExecutionError
from nnweave.ir import Array
from nnweave.memory import ALIGNMENT
from nnweave_cpu.runtime.binding import bind_execute, bind_run
from nnweave_cpu.runtime.layouts import MISFIT, SUCCESS
from nnweave_cpu.runtime.library import Library
from nnweave_cpu.runtime.table import CallTable


class Executable(IExecutable):
    def __init__(self, schedule: LaunchSchedule, library: Library, threads: int) -> None:
        self._table = CallTable(schedule, library, threads)
        self._execute = bind_execute(self._table)
        self._tensors = len(schedule.inputs) + len(schedule.outputs)
        self.scratch_bytes = self._table.scratch_bytes

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        self._run(inputs, outputs, scratch)

    def profile(
        self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any
    ) -> Sequence[StepProfile]:
        times = np.zeros((len(self._table.calls), 2), np.int64)
        self._run(inputs, outputs, scratch, times)
        return LazySteps(partial(_steps, self._table, times))

    def scratch_layout(self) -> Sequence[PlacedTensor]:
        schedule = self._table.schedule
        start = schedule.arena_bytes - ALIGNMENT
        own = PlacedTensor(
            "kernels' own", start, self.scratch_bytes - start, 0, len(schedule.steps)
        )
        return [*schedule.layout(), own]

    def direct_call(self, call: DirectCall) -> Callable[..., dict[str, Array]] | None:
        return bind_run(self._table, call)

    def _run(self, inputs: Sequence[Any], outputs: Sequence[Any], *memory: Any) -> None:
        fits = len(inputs) + len(outputs) == self._tensors
        outcome = self._execute(*inputs, *outputs, *memory) if fits else MISFIT
        if outcome == MISFIT:
            schedule = self._table.schedule
            found = [getattr(buffer, "nbytes", 0) for buffer in (*inputs, *outputs, memory[0])]
            raise ExecutionError(
                f"the cpu backend planned {list(schedule.inputs)} -> {list(schedule.outputs)} with "
                f"{self.scratch_bytes} bytes of scratch, but got buffers of {found} bytes"
            )
        if outcome != SUCCESS:
            subject = self._table.calls[outcome].subject
            raise ExecutionError(f"{subject}: an index in its data is out of range")


def _steps(table: CallTable, times: Array) -> list[StepProfile]:
    """`times` has each call's first start and total duration, or zeros if it never ran."""
    size = table.schedule.sizes
    steps = []
    for call, repeats, (start, ns) in zip(table.calls, table.repeats, times.tolist(), strict=True):
        if start:
            flops, nbytes = repeats * size(call.flops), repeats * size(call.bytes)
            steps.append(StepProfile(call.name, call.origins, start, ns, flops, nbytes))
    return steps
