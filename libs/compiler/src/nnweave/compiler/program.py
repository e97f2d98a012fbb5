"""The launch list over dynamic dimensions. A new shape only evaluates it and plans the arena."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnweave.backend import PlacedTensor
from nnweave.compiler.calls import ARENA, BoundLaunch, BoundLoop, LaunchSchedule
from nnweave.compiler.memory import aligned_bytes, round_up
from nnweave.compiler.views import Address, Buffer
from nnweave.ir import Array, Bindings, Dim, Origin, Shape, TensorType
from nnweave.lazy import cached_property
from nnweave.memory import ALIGNMENT, Block, Planner, plan_memory


@dataclass(frozen=True)
class SizeFunction:
    """Makes a tensor that depends on sizes: `compute(*sizes)`."""

    compute: Callable[..., Array]
    sizes: Shape
    type: TensorType

    def contents(self, sizes: Bindings) -> Array:
        array = self.compute(*sizes.shape(self.sizes))
        return array.astype(self.type.dtype).reshape(sizes.shape(self.type.shape))


@dataclass(frozen=True)
class Launch:
    """One kernel with its parameters, in terms of dynamic dimensions."""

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
class LaunchLoop:
    """Launches that repeat, with `counter` counting the turns."""

    count: Dim
    counter: int
    body: Sequence["Launch | LaunchLoop"]


def launches(steps: Sequence[Launch | LaunchLoop]) -> Iterator[Launch]:
    for step in steps:
        yield from launches(step.body) if isinstance(step, LaunchLoop) else (step,)


@dataclass(frozen=True)
class LaunchList:
    steps: Sequence[Launch | LaunchLoop]
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    constants: Array
    weights: Mapping[Buffer, Array]
    """Constants outside that block. Their offsets are their distances from it in host memory."""
    tables: Mapping[Buffer, SizeFunction]

    def schedule(self, sizes: Bindings, planner: Planner) -> LaunchSchedule:
        blocks = [Block(sizes(buffer.nbytes), *life) for buffer, life in self._lifetimes.items()]
        plan = plan_memory(blocks, ALIGNMENT, planner)
        offsets = dict(zip(self._lifetimes, plan.offsets, strict=True))
        offsets |= self._weight_offsets()
        tables = self._fill_tables(sizes, offsets)
        inputs, outputs = (
            [type_.with_shape(sizes.shape(type_.shape)) for type_ in types]
            for types in (self.inputs, self.outputs)
        )
        rows = self._numbers.evaluate(sizes, offsets)
        return LaunchSchedule(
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
            tuple(self.weights.values()),
        )

    def _weight_offsets(self) -> dict[Buffer, int]:
        start = self.constants.ctypes.data
        return {buffer: weight.ctypes.data - start for buffer, weight in self.weights.items()}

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
        for buffer, function in self.tables.items():
            contents = function.contents(sizes)
            np.ndarray(contents.shape, contents.dtype, block, offsets[buffer])[...] = contents
        return block


class _Numbers:
    """The distinct numbers in a program's calls. Layers repeat most, and each is evaluated once."""

    def __init__(self, steps: Sequence[Launch | LaunchLoop]) -> None:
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


def _bind(
    step: Launch | LaunchLoop, sizes: Bindings, rows: Iterator[list[int]]
) -> BoundLaunch | BoundLoop:
    if isinstance(step, LaunchLoop):
        body = [_bind(inner, sizes, rows) for inner in step.body]
        return BoundLoop(sizes(step.count), step.counter, body)
    items, cycles, *numbers = next(rows)
    return BoundLaunch(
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
