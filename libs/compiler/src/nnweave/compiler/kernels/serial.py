"""Kernels in which the order along a line matters: running sums, top-k and scatters."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import field
from functools import reduce
from operator import mul
from typing import Any

from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.compiler.kernels.expression import checked_index
from nnweave.compiler.kernels.heap import Heap
from nnweave.compiler.kernels.kernel import Kernel
from nnweave.compiler.kernels.writer import KernelWriter
from nnweave.compiler.views import Access
from nnweave.ir import Dim, Shape, ceil_div, int64, product
from nnweave.lazy import dataclass

_COMBINE: dict[str, Callable[[Register, Register], Register]] = {
    "replace": lambda _, new: new,
    "add": Register.__add__,
    "mul": Register.__mul__,
    "min": numeric.lesser,
    "max": numeric.greater,
}


class Line:
    """The elements of a tensor along its last axis, at one position on the others.

    With `lanes`, each element is a vector, of `count` lines that are neighbours on the axis before.
    """

    def __init__(
        self,
        k: KernelWriter,
        access: Access,
        position: list[Index],
        lanes: int = 1,
        count: Index = 1,
    ) -> None:
        self._k, self._start, self._stride = k, k.start(access, position), access.strides[-1]
        self.dtype, self._lanes, self._count = access.dtype, lanes, count
        self._across = k.size(access.strides[-2]) if lanes > 1 else 1

    def vector(self, lanes: int, index: Index, count: Index) -> Register:
        return self._at(index).load(lanes, count, self._k.size(self._stride))

    def __getitem__(self, index: Index) -> Register:
        return self._at(index).load(self._lanes, self._count, self._across)

    def __setitem__(self, index: Index, value: Register) -> None:
        self._at(index).store(value, self._count, self._across)

    def _at(self, index: Index) -> Pointer:
        return self._k.advance(self._start, index, self._stride)


@dataclass(frozen=True)
class LineKernel(Kernel):
    """An item is one line along the space's last axis, in each of `tensors`."""

    space: Shape
    tensors: tuple[Access, ...]
    lanes: int = field(default=1, kw_only=True)
    """If more than 1, an item is so many lines side by side, each in a lane."""

    @property
    def items(self) -> Dim:
        *outer, columns, _ = 1, *self.space
        return product(outer) * ceil_div(columns, self.lanes)

    @property
    def cycles(self) -> Dim:
        return 3 * product(self.space) // min(self.lanes, 16)

    def emit(self, k: KernelWriter) -> None:
        *outer, extent = k.sizes(self.space)
        if self.lanes == 1:
            with k.each_item(outer) as position:
                self.emit_line(k, extent, [Line(k, access, position) for access in self.tensors])
            return
        lanes, columns = self.lanes, outer.pop()
        with k.each_item([*outer, ceil_div(columns, lanes)]) as (*position, block):
            right = k.minimum(block * lanes + lanes, columns)
            for column, count in k.strips(right, lanes, start=block * lanes, extent=columns):
                lines = [Line(k, a, [*position, column], lanes, count) for a in self.tensors]
                self.emit_line(k, extent, lines)

    @abstractmethod
    def emit_line(self, k: Any, extent: Index, lines: list[Line]) -> None: ...


@dataclass(frozen=True)
class CumSum(LineKernel):
    exclusive: bool

    def emit_line(self, k: KernelWriter, extent: Index, lines: list[Line]) -> None:
        source, target = lines
        total = k.variable(k.constant(0, source.dtype, self.lanes))
        with k.loop(extent) as index:
            before = total.value
            total.value = before + source[index]
            target[index] = before if self.exclusive else total.value


@dataclass(frozen=True)
class TopK(LineKernel):
    """Heap selection, then heap sort. The root of the heap is the worst position kept."""

    count: Dim
    largest: bool

    def emit_line(self, k: KernelWriter, extent: Index, lines: list[Line]) -> None:
        source, values, kept = lines
        count = k.as_register(k.size(self.count))

        def place(index: Index) -> Register:
            return k.as_register(index).astype(kept.dtype)

        def beats(a: Register, b: Register) -> Register:
            return _exceeds(a, b) if self.largest else _exceeds(b, a)

        def is_worse(i: Register, j: Register) -> Register:
            a, b = source[j], source[i]
            return beats(a, b) | (~beats(b, a) & (i > j))

        heap = Heap(k, kept, is_worse, arity=4)
        with k.when(count > 0):
            with k.loop(count) as index:
                kept[index] = place(index)
            heap.build(count)
            bar = k.variable(source[kept[0]])
            with k.loop(extent, start=count) as index, k.when(beats(source[index], bar.value)):
                heap.sink(0, place(index), count)
                bar.value = source[kept[0]]
            with k.loop(count) as done:
                end, worst = count - 1 - done, heap.pop(count - done)
                kept[end], values[end] = worst, source[worst]


def _exceeds(a: Register, b: Register) -> Register:
    """`a > b`, with NaN as the greatest number."""
    return (a > b) | (a.is_nan() & ~b.is_nan()) if a.dtype.kind == "f" else a > b


@dataclass(frozen=True)
class Scatter(Kernel):
    """Applies updates in order, since two may meet at one place.

    The space is that of the updates. Each of `indices` moves the target along one more axis.
    """

    space: Shape
    target: Access
    updates: Access
    indices: tuple[Access, ...]
    limits: Shape
    index_strides: Shape
    combine: str
    apart: int = 0
    """How many leading axes, never the last, keep updates apart and so count items."""
    lanes: int = 1
    """Of the vectors in which a line of updates is applied, if one index places all of it."""

    @property
    def items(self) -> Dim:
        return product(self.space[: self.apart])

    @property
    def cycles(self) -> Dim:
        return 2 * product(self.space) // self.lanes

    def emit(self, k: KernelWriter) -> None:
        *outer, extent = k.sizes(self.space)
        along_line = any(access.strides[-1] != 0 for access in self.indices)
        with (
            k.each_item(k.sizes(self.space[: self.apart])) as item,
            k.loop(reduce(mul, outer[self.apart :], 1)) as flat,
        ):
            position = [*item, *k.position(flat, outer[self.apart :])]
            line = None if along_line else self._locate(k, position)
            lanes = self.lanes if line else 1
            steps = k.sizes([self.target.strides[-1], self.updates.strides[-1]])
            for index, count in k.strips(extent, lanes):
                here = [*position, index]
                place = (
                    k.advance(line, index, self.target.strides[-1])
                    if line
                    else self._locate(k, here)
                )
                old = place.load(lanes, count, steps[0])
                new = k.start(self.updates, here).load(lanes, count, steps[1])
                place.store(_COMBINE[self.combine](old, new), count, steps[0])

    def _locate(self, k: KernelWriter, position: list[Index]) -> Pointer:
        place = k.start(self.target, position)
        for access, limit, stride in zip(
            self.indices, self.limits, self.index_strides, strict=True
        ):
            index = k.start(access, position).load().astype(int64)
            place = k.advance(place, checked_index(k, index, k.size(limit)), stride)
        return place
