"""The functions that a C program calls, and the object file that holds them with their kernels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from nnweave.compiler import (
    ARENA,
    CONSTANTS,
    FIRST_TENSOR,
    TABLES,
    BoundLaunch,
    BoundLoop,
    LaunchSchedule,
    round_up,
)
from nnweave.compiler.dsl import Pointer
from nnweave.compiler.kernels import KernelSignature
from nnweave.ir import Array, State, bool_, int32, int64, uint8
from nnweave.memory import ALIGNMENT
from nnweave_cpu.export.footprint import Footprint, measure
from nnweave_cpu.isa import Target
from nnweave_cpu.kernels.writer import write_kernel
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.llvm.linkage import ConstantData, call_function, copy_bytes
from nnweave_cpu.llvm.system import address
from nnweave_cpu.runtime.codegen import generate, linked_module, with_unwind_tables


@dataclass(frozen=True)
class Arena:
    """The caller's memory: the states, their successors, the tensors, then working memory."""

    state_offsets: Sequence[int]
    state_bytes: int
    tensors_offset: int
    local_offset: int
    size: int

    @staticmethod
    def plan(schedule: LaunchSchedule, states: Sequence[State]) -> "Arena":
        sizes = [round_up(state.initial.nbytes) for state in states]
        *state_offsets, state_bytes = accumulate(sizes, initial=0)
        tensors_offset = 2 * state_bytes
        local_offset = tensors_offset + round_up(schedule.arena_bytes)
        size = local_offset + round_up(schedule.local_bytes)
        return Arena(state_offsets, state_bytes, tensors_offset, local_offset, size)


class ObjectWriter:
    """Writes `NAME_run`, which makes a schedule's calls in turn, and `NAME_reset`."""

    def __init__(
        self,
        name: str,
        target: Target,
        schedule: LaunchSchedule,
        kernels: Mapping[str, KernelSignature],
        states: Sequence[State],
    ) -> None:
        self.arena = Arena.plan(schedule, states)
        self._name = name
        self._target = target
        self._schedule = schedule
        self._states = states
        self._calls = list(_calls(schedule.steps))
        symbols = dict.fromkeys(call.kernel for call in self._calls)
        self._kernels = {symbol: write_kernel(kernels[symbol], target) for symbol in symbols}
        self._data: list[ConstantData] = []

    def write(self) -> tuple[bytes, Footprint | None]:
        """The object and, for a microcontroller, what it takes."""
        entries, target = [self._write_run()], self._target
        if self._states:
            entries.append(self._write_reset())
        module = linked_module(entries, self._kernels.values())
        if target.system == "windows":  # which cannot walk through a frame without them
            module = with_unwind_tables(module)
        unfinished = bytearray(generate(target, module))
        for data in self._data:
            data.fill(unfinished)
        code, names = bytes(unfinished), [k.name for k in entries]
        return code, measure(target, code, module, names) if target.is_microcontroller else None

    def _write_run(self) -> LlvmFunction:
        schedule, layout = self._schedule, self.arena
        inputs = len(schedule.inputs) - len(self._states)
        outputs = len(schedule.outputs) - len(self._states)
        k = LlvmFunction(
            f"{self._name}_run", [Pointer] * (1 + inputs + outputs), int32, self._target
        )
        arena, *given = k.arguments
        states = [arena + offset for offset in layout.state_offsets]
        successors = [state + layout.state_bytes for state in states]
        tensors = [*given[:inputs], *states, *given[inputs:], *successors]
        bases = k.stack_array(int64, FIRST_TENSOR + len(tensors))
        for place, pointer in (
            (ARENA, arena + layout.tensors_offset),
            (CONSTANTS, self._embed(k, "weights", schedule.constants)),
            (TABLES, self._embed(k, "tables", schedule.tables)),
            *enumerate(tensors, FIRST_TENSOR),
        ):
            bases[place] = address(pointer)
        numbers = np.array([n for call in self._calls for n in call.parameters], int64)
        start = self._embed(k, "parameters", numbers).view(int64)
        offsets = accumulate((len(call.parameters) for call in self._calls), initial=0)
        parameters = (start + offset for offset in offsets)
        self._write_steps(k, schedule.steps, parameters, bases, arena + layout.local_offset)
        # Only a run that has succeeded replaces the states by their successors.
        copy_bytes(arena, arena + layout.state_bytes, layout.state_bytes)
        k.ret(k.constant(0, int32))
        return k

    def _write_steps(
        self,
        k: LlvmFunction,
        steps: Sequence[BoundLaunch | BoundLoop],
        parameters: Iterator[Pointer],
        bases: Pointer,
        local: Pointer,
    ) -> None:
        for step in filter(_runs, steps):
            if isinstance(step, BoundLoop) and step.flag is not None:
                flag = k.pointer(bases[ARENA], bool_) + step.flag
                with k.loop_while(flag.load):
                    self._write_steps(k, step.body, parameters, bases, local)
            elif isinstance(step, BoundLoop):
                with k.loop(step.count) as turn:
                    bases[step.counter] = turn
                    self._write_steps(k, step.body, parameters, bases, local)
            else:
                kernel = self._kernels[step.kernel]
                status = call_function(k, kernel, next(parameters), bases, 0, step.items, local)
                with k.when(~status.equals(0)):
                    k.ret(status)

    def _write_reset(self) -> LlvmFunction:
        k = LlvmFunction(f"{self._name}_reset", [Pointer], None, self._target)
        (arena,) = k.arguments
        initial = np.zeros(self.arena.state_bytes, uint8)
        for state, offset in zip(self._states, self.arena.state_offsets, strict=True):
            contents = np.frombuffer(state.initial.tobytes(), uint8)
            initial[offset : offset + contents.size] = contents
        copy_bytes(arena, self._embed(k, "initial_state", initial), initial.size)
        k.ret()
        return k

    def _embed(self, k: LlvmFunction, name: str, contents: Array) -> Pointer:
        data = ConstantData(k, f"{self._name}.{name}", contents, ALIGNMENT)
        self._data.append(data)
        return data.start


def _runs(step: BoundLaunch | BoundLoop) -> bool:
    return (step.count if isinstance(step, BoundLoop) else step.items) > 0


def _calls(steps: Sequence[BoundLaunch | BoundLoop]) -> Iterator[BoundLaunch]:
    for step in filter(_runs, steps):
        yield from _calls(step.body) if isinstance(step, BoundLoop) else (step,)
