"""Kernels in which the order along a line matters: running sums, top-k and scatters."""

from abc import abstractmethod
from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.compiler.kernels.expression import checked_index
from nnweave.compiler.kernels.heap import Heap
from nnweave.compiler.kernels.kernel import Kernel
from nnweave.compiler.kernels.writer import KernelWriter
from nnweave.compiler.views import Access
from nnweave.ir import Dim, Shape, int64, product
from nnweave.lazy import dataclass

_COMBINE: dict[str, Callable[[Register, Register], Register]] = {
    "replace": lambda _, new: new,
    "add": Register.__add__,
    "mul": Register.__mul__,
    "min": numeric.lesser,
    "max": numeric.greater,
}


class Line:
    """The elements of a tensor along its last axis, at one position on the others."""

    def __init__(self, k: KernelWriter, access: Access, position: list[Index]) -> None:
        self._k, self._start, self._stride = k, k.start(access, position), access.strides[-1]
        self.dtype = access.dtype

    def vector(self, lanes: int, index: Index, count: Index) -> Register:
        return self._at(index).load(lanes, count, self._k.size(self._stride))

    def __getitem__(self, index: Index) -> Register:
        return self._at(index).load()

    def __setitem__(self, index: Index, value: Register) -> None:
        self._at(index).store(value)

    def _at(self, index: Index) -> Pointer:
        return self._k.advance(self._start, index, self._stride)


@dataclass(frozen=True)
class LineKernel(Kernel):
    """An item is one line along the space's last axis, in each of `tensors`."""

    space: Shape
    tensors: tuple[Access, ...]

    @property
    def items(self) -> Dim:
        return product(self.space[:-1])

    @property
    def cycles(self) -> Dim:
        return 3 * product(self.space)

    def emit(self, k: KernelWriter) -> None:
        *outer, extent = k.sizes(self.space)
        with k.each_item(outer) as position:
            self.emit_line(k, extent, [Line(k, access, position) for access in self.tensors])

    @abstractmethod
    def emit_line(self, k: Any, extent: Index, lines: list[Line]) -> None: ...


@dataclass(frozen=True)
class CumSum(LineKernel):
    exclusive: bool

    def emit_line(self, k: KernelWriter, extent: Index, lines: list[Line]) -> None:
        source, target = lines
        total = k.variable(k.constant(0, source.dtype))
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

        def is_worse(i: Register, j: Register) -> Register:
            a, b = (source[j], source[i]) if self.largest else (source[i], source[j])
            return _exceeds(a, b) | (~_exceeds(b, a) & (i > j))

        heap = Heap(k, kept, is_worse)
        with k.when(count > 0):
            with k.loop(count) as index:
                kept[index] = place(index)
            heap.build(count)
            with (
                k.loop(extent, start=count) as index,
                k.when(is_worse(kept[0], place(index))),
            ):
                heap.sink(0, place(index), count)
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

    @property
    def items(self) -> Dim:
        return product(self.space[: self.apart])

    @property
    def cycles(self) -> Dim:
        return 2 * product(self.space)

    def emit(self, k: KernelWriter) -> None:
        *outer, extent = k.sizes(self.space)
        along_line = any(access.strides[-1] != 0 for access in self.indices)
        with (
            k.each_item(k.sizes(self.space[: self.apart])) as item,
            k.loop(reduce(mul, outer[self.apart :], 1)) as flat,
        ):
            position = [*item, *k.position(flat, outer[self.apart :])]
            line = None if along_line else self._locate(k, position)
            with k.loop(extent) as index:
                here = [*position, index]
                if line:
                    place = k.advance(line, index, self.target.strides[-1])
                else:
                    place = self._locate(k, here)
                old, new = place.load(), k.start(self.updates, here).load()
                place.store(_COMBINE[self.combine](old, new))

    def _locate(self, k: KernelWriter, position: list[Index]) -> Pointer:
        place = k.start(self.target, position)
        for access, limit, stride in zip(
            self.indices, self.limits, self.index_strides, strict=True
        ):
            index = k.start(access, position).load().astype(int64)
            place = k.advance(place, checked_index(k, index, k.size(limit)), stride)
        return place
