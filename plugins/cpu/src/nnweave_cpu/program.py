"""A compiled part over symbolic sizes. A new shape only evaluates extents and plans the arena."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnweave.backend import PlacedTensor
from nnweave.ir import Array, Bindings, Dim, Origin, Shape, TensorType
from nnweave.lazy import cached_property
from nnweave.memory import ALIGNMENT, Block, Planner, plan_memory
from nnweave_cpu.calls import ARENA, Call, Loop, Schedule
from nnweave_cpu.runtime.memory import aligned_bytes, round_up
from nnweave_cpu.views import Address, Buffer


@dataclass(frozen=True)
class Recipe:
    """Makes a tensor that depends on sizes: `function(*sizes)`."""

    function: Callable[..., Array]
    sizes: Shape
    type: TensorType

    def contents(self, sizes: Bindings) -> Array:
        array = self.function(*sizes.shape(self.sizes))
        return array.astype(self.type.dtype).reshape(sizes.shape(self.type.shape))


@dataclass(frozen=True)
class Launch:
    """A `Call` before its sizes are known."""

    kernel: str
    name: str
    parameters: tuple[Dim | Address, ...]
    origins: tuple[Origin, ...]
    items: Dim
    cycles: Dim
    flops: Dim
    local_bytes: Dim

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(p.buffer for p in self.parameters if isinstance(p, Address)))

    @cached_property
    def touched_bytes(self) -> Dim:
        return sum(buffer.nbytes for buffer in self.buffers)

    @cached_property
    def subject(self) -> str:
        return ", ".join(map(str, self.origins)) or "a copy"


@dataclass(frozen=True)
class Repeat:
    """A `Loop` before its sizes are known."""

    count: Dim
    counter: int
    body: Sequence["Launch | Repeat"]


def launches(steps: Sequence[Launch | Repeat]) -> Iterator[Launch]:
    for step in steps:
        yield from launches(step.body) if isinstance(step, Repeat) else (step,)


@dataclass(frozen=True)
class Program:
    steps: Sequence[Launch | Repeat]
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    constants: Array
    tables: Mapping[Buffer, Recipe]

    def schedule(self, sizes: Bindings, planner: Planner) -> Schedule:
        blocks = [Block(sizes(buffer.nbytes), *life) for buffer, life in self._lifetimes.items()]
        plan = plan_memory(blocks, ALIGNMENT, planner)
        offsets = dict(zip(self._lifetimes, plan.offsets, strict=True))
        tables = self._fill_tables(sizes, offsets)
        inputs, outputs = (
            [type_.with_shape(sizes.shape(type_.shape)) for type_ in types]
            for types in (self.inputs, self.outputs)
        )
        rows = self._numbers.evaluate(sizes, offsets)
        return Schedule(
            [_bind(step, sizes, rows) for step in self.steps],
            inputs,
            outputs,
            self.constants,
            tables,
            plan.size + ALIGNMENT,  # a dot product may read a few bytes past its last operand
            max((sizes(launch.local_bytes) for launch in launches(self.steps)), default=0),
            lambda: [
                PlacedTensor(buffer.name, offset, *block)
                for buffer, offset, block in zip(self._lifetimes, plan.offsets, blocks, strict=True)
            ],
            sizes,
        )

    @cached_property
    def _numbers(self) -> "_Numbers":
        return _Numbers(self.steps)

    @cached_property
    def _lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and last step that touches each buffer of the arena. A loop is one step."""
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for time, step in enumerate(self.steps):
            for launch in launches([step]):
                for buffer in launch.buffers:
                    if buffer.region == ARENA:
                        first, _ = lifetimes.get(buffer, (time, time))
                        lifetimes[buffer] = first, time
        return lifetimes

    def _fill_tables(self, sizes: Bindings, offsets: dict[Buffer, int]) -> Array:
        end = 0
        for buffer in self.tables:
            offsets[buffer] = end
            end += round_up(sizes(buffer.nbytes))
        block = aligned_bytes(end)
        for buffer, recipe in self.tables.items():
            contents = recipe.contents(sizes)
            np.ndarray(contents.shape, contents.dtype, block, offsets[buffer])[...] = contents
        return block


class _Numbers:
    """The distinct numbers in a program's calls. Layers repeat most, and each is evaluated once."""

    def __init__(self, steps: Sequence[Launch | Repeat]) -> None:
        self._places: dict[Dim | Address, int] = {}
        self._rows = [self._row(launch) for launch in launches(steps)]

    def evaluate(self, sizes: Bindings, offsets: Mapping[Buffer, int]) -> Iterator[list[int]]:
        """For each launch in turn: its items and cycles, then its parameters."""
        values = [
            offsets.get(n.buffer, n.buffer.offset) + sizes(n.offset)
            if isinstance(n, Address)
            else sizes(n)
            for n in self._places
        ]
        return ([values[place] for place in row] for row in self._rows)

    def _row(self, launch: Launch) -> list[int]:
        numbers: list[Dim | Address] = [launch.items, launch.cycles]
        for parameter in launch.parameters:
            if isinstance(parameter, Address):
                numbers += parameter.buffer.region, parameter
                numbers += (stride for _, stride in parameter.steps)
            else:
                numbers.append(parameter)
        return [self._places.setdefault(number, len(self._places)) for number in numbers]


def _bind(step: Launch | Repeat, sizes: Bindings, rows: Iterator[list[int]]) -> Call | Loop:
    if isinstance(step, Repeat):
        body = [_bind(inner, sizes, rows) for inner in step.body]
        return Loop(sizes(step.count), step.counter, body)
    items, cycles, *numbers = next(rows)
    return Call(
        step.kernel,
        numbers,
        items,
        cycles,
        step.subject,
        step.origins,
        step.flops,
        step.touched_bytes,
        step.name,
    )
