"""The launch list over dynamic dimensions. A new shape only evaluates it and plans the arena."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from nnweave.backend import PlacedTensor
from nnweave.compiler.calls import ARENA, BoundLaunch, BoundLoop, LaunchSchedule
from nnweave.compiler.memory import aligned_bytes, round_up
from nnweave.compiler.size_program import Size, SizeProgramBuilder
from nnweave.compiler.views import Address, Buffer
from nnweave.ir import Array, Bindings, Dim, Expr, Origin, Shape, TensorType
from nnweave.lazy import cached_property, dataclass
from nnweave.memory import ALIGNMENT, Block, Planner, plan_memory

OVERREAD = ALIGNMENT
"""A dot product may read a few bytes past its last operand."""


class Ramp(NamedTuple):
    """`count` numbers, from `start` in steps of `step`. Each value comes `repeats` times."""

    start: Dim
    step: int
    count: Dim  # type: ignore[assignment]
    repeats: int = 1


@dataclass(frozen=True)
class SizeFunction:
    """Makes a tensor that depends on sizes: `compute(*sizes)`."""

    compute: Callable[..., Array]
    sizes: Shape
    type: TensorType
    ramps: tuple[Ramp, ...] = ()
    """The same contents without Python, if they are arithmetic progressions, one after another."""
    margin: Dim = 0
    """The ramps are right only where this is not negative."""

    def contents(self, sizes: Bindings) -> Array:
        array = self.compute(*sizes.shape(self.sizes))
        return array.astype(self.type.dtype).reshape(sizes.shape(self.type.shape))


def sizes_as_array(*sizes: int) -> Array:
    """A `compute` that cached programs name. Here, it costs a warm load no import of the rules."""
    return np.array(sizes)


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
    flag: Buffer | None = None
    """A boolean in the arena. After `count` turns, the loop goes on for as long as it is true."""


def launches(steps: Sequence[Launch | LaunchLoop]) -> Iterator[Launch]:
    for step in steps:
        yield from launches(step.body) if isinstance(step, LaunchLoop) else (step,)


class SymbolicSchedule(NamedTuple):
    """The numbers of a `LaunchSchedule` for any sizes, as terms of a size program."""

    rows: Sequence[Sequence[Size]]
    """For each of `launches(steps)`: its items and cycles, then its parameters."""
    offsets: Mapping[Buffer, Size]
    """Of the arena's buffers, the tables and the weights."""
    arena_bytes: Size
    local_bytes: Size
    table_bytes: Size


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
        """The calls for one set of sizes. It takes a millisecond or so."""
        blocks = [Block(sizes(buffer.nbytes), *life) for buffer, life in self._lifetimes.items()]
        plan = plan_memory(blocks, ALIGNMENT, planner)
        offsets = dict(zip(self._lifetimes, plan.offsets, strict=True))
        table_offsets, table_bytes = self._table_offsets(sizes)
        offsets |= self.weight_offsets() | table_offsets
        tables = aligned_bytes(table_bytes)
        for buffer, function in self.tables.items():
            contents = function.contents(sizes)
            np.ndarray(contents.shape, contents.dtype, tables, offsets[buffer])[...] = contents
        inputs, outputs = (
            [type_.with_shape(sizes.shape(type_.shape)) for type_ in types]
            for types in (self.inputs, self.outputs)
        )
        rows = self._numbers.evaluate(sizes, offsets)
        return LaunchSchedule(
            [_bind(step, sizes, rows, offsets) for step in self.steps],
            inputs,
            outputs,
            self.constants,
            tables,
            plan.size + OVERREAD,
            max((sizes(launch.local_bytes) for launch in launches(self.steps)), default=0),
            partial(self.layout, sizes, plan.offsets),
            sizes,
            tuple(self.weights.values()),
        )

    def symbolic_schedule(self, b: SizeProgramBuilder, planner: Planner) -> SymbolicSchedule:
        """Write the work of `schedule` into a size program, once for all sizes.

        The offset of each of the `weights` is the program's input under that buffer as a key.
        """
        from nnweave.compiler.arena import stack_arena

        places, height = stack_arena(b, self._lifetimes, batch_symbols(self.inputs), planner)
        offsets, table_bytes = self._table_offsets(b)
        offsets.update(zip(self._lifetimes, places, strict=True))
        offsets.update((buffer, b.input(buffer)) for buffer in self.weights)
        rows = list(_Numbers(self.steps).evaluate(b, offsets))
        local_bytes = b.maximum(0, *(b(launch.local_bytes) for launch in launches(self.steps)))
        return SymbolicSchedule(rows, offsets, height + OVERREAD, local_bytes, table_bytes)

    @property
    def arena_buffers(self) -> Sequence[Buffer]:
        return list(self._lifetimes)

    def layout(self, sizes: Bindings, offsets: Sequence[int]) -> list[PlacedTensor]:
        """The `arena_buffers` at these offsets, for reports."""
        return [
            PlacedTensor(buffer.name, offset, sizes(buffer.nbytes), *life)
            for (buffer, life), offset in zip(self._lifetimes.items(), offsets, strict=True)
        ]

    def weight_offsets(self) -> dict[Buffer, int]:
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

    def _table_offsets(self, sizes: Callable[[Dim], Any]) -> tuple[dict[Buffer, Any], Any]:
        """The offset of each table, and the bytes of all."""
        *starts, end = accumulate((round_up(sizes(t.nbytes)) for t in self.tables), initial=0)
        return dict(zip(self.tables, starts, strict=True)), end


def batch_symbols(inputs: Iterable[TensorType]) -> set[str]:
    """The dynamic first axes, which are taken to be batches, and so mostly 1."""
    first = (type_.shape[0] for type_ in inputs if type_.rank > 1)
    return {dim.name for dim in first if isinstance(dim, Expr) and dim.name}


class _Numbers:
    """The distinct numbers in a program's calls. Layers repeat most, and each is evaluated once."""

    def __init__(self, steps: Sequence[Launch | LaunchLoop]) -> None:
        self._places: dict[Dim | Address, int] = {}
        self._rows = [self._row(launch) for launch in launches(steps)]

    def evaluate(
        self, sizes: Callable[[Dim], Any], offsets: Mapping[Buffer, Any]
    ) -> Iterator[list[Any]]:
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
    step: Launch | LaunchLoop,
    sizes: Bindings,
    rows: Iterator[list[int]],
    offsets: Mapping[Buffer, int],
) -> BoundLaunch | BoundLoop:
    if isinstance(step, LaunchLoop):
        body = [_bind(inner, sizes, rows, offsets) for inner in step.body]
        return BoundLoop(
            sizes(step.count), step.counter, body, offsets[step.flag] if step.flag else None
        )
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
