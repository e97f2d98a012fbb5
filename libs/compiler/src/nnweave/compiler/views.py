"""Where tensors lie in memory. Slices, transposes and most reshapes only make a new view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nnweave.compiler.calls import ARENA
from nnweave.ir import Dim, DType, Shape, TensorType
from nnweave.ir.dims import product
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class Encoding:
    """How numbers are stored. In a partition, a quantized tensor has the type its reader wants."""

    dtype: DType
    zero: int = 0
    """The stored number that stands for real zero."""

    @staticmethod
    def of(type_: TensorType) -> Encoding:
        """The form that the tensor has outside the partition."""
        return Encoding(type_.dtype, type_.quant.zero_point if type_.quant else 0)


@dataclass(eq=False)
class Buffer:
    """Bytes in one of the regions of `calls`. Those of arena and tables move with the shape."""

    region: int
    nbytes: Dim
    offset: int = 0
    """Used only for constants in the block."""
    name: str = ""


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    offset: Dim = 0
    steps: tuple[tuple[int, Dim], ...] = ()
    """For each loop counter that moves it, the bytes per count."""


@dataclass(frozen=True)
class Local:
    """A place in the thread's own memory, which a pipeline chooses as it runs."""

    number: int


@dataclass(frozen=True)
class Access:
    """What a kernel knows of a tensor: the stride, in elements, for each axis that it walks."""

    address: Address | Local
    dtype: DType
    strides: Shape

    def with_strides(self, strides: Shape) -> Access:
        return replace(self, strides=strides)


class Walk(NamedTuple):
    """One loop over a tensor's elements."""

    extent: Dim
    stride: Dim


@dataclass(frozen=True)
class View:
    address: Address | Local
    encoding: Encoding
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(buffer: Buffer, encoding: Encoding, shape: Shape) -> View:
        return View(Address(buffer), encoding, shape, dense_strides(shape))

    @property
    def access(self) -> Access:
        return Access(self.address, self.encoding.dtype, self.strides)

    @property
    def has_slack(self) -> bool:
        """Whether a few bytes past its end may be read."""
        return isinstance(self.address, Local) or self.address.buffer.region == ARENA

    @property
    def has_dense_rows(self) -> bool:
        """Whether neighbours on the last axis that has any are neighbours in memory."""
        loops = walks(self.shape, self.strides)
        return not loops or loops[-1].stride == 1

    def same_place(self, other: View) -> bool:
        """Whether two views of one shape put every element at the same address."""
        return (self.address, self.encoding) == (other.address, other.encoding) and all(
            a == b or size == 1
            for size, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def transposed(self, perm: Sequence[int]) -> View:
        return replace(self, shape=permuted(self.shape, perm), strides=permuted(self.strides, perm))

    def sliced(self, starts: Shape, sizes: Shape, steps: Sequence[int]) -> View:
        assert isinstance(self.address, Address)
        skipped = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        offset = self.address.offset + skipped * self.encoding.dtype.itemsize
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return View(replace(self.address, offset=offset), self.encoding, sizes, strides)

    def narrowed(self, axis: int, start: Dim, size: Dim) -> View:
        starts = tuple(start if a == axis else 0 for a in range(len(self.shape)))
        sizes = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.sliced(starts, sizes, [1] * len(sizes))

    def flipped(self, axis: int) -> View:
        rank, last = len(self.shape), self.shape[axis] - 1
        starts = tuple(last if a == axis else 0 for a in range(rank))
        return self.sliced(starts, self.shape, [-1 if a == axis else 1 for a in range(rank)])

    def broadcast(self, shape: Shape) -> View:
        own = (0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def row_by_counter(self, counter: int) -> View:
        """The row of the first axis that a loop's counter selects."""
        assert isinstance(self.address, Address)
        step = (counter, self.strides[0] * self.encoding.dtype.itemsize)
        address = replace(self.address, steps=(*self.address.steps, step))
        return View(address, self.encoding, self.shape[1:], self.strides[1:])

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements under another shape, if strides can express that."""
        runs = list(walks(self.shape, self.strides)) or [Walk(1, 1)]
        strides: list[Dim] = []
        covered: Dim = 1
        for dim in reversed(shape):
            if len(runs) > 1 and covered == runs[-1].extent:
                runs.pop()
                covered = 1
            strides.append(runs[-1].stride * covered)
            covered *= dim
        return replace(self, shape=shape, strides=tuple(strides[::-1])) if len(runs) == 1 else None


def fresh_view(encoding: Encoding, shape: Shape, name: str = "") -> View:
    """A dense tensor in a new buffer of the arena."""
    buffer = Buffer(ARENA, product(shape) * encoding.dtype.itemsize, name=name)
    return View.dense(buffer, encoding, shape)


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_axes(
    shape: Shape, strides: Sequence[Shape], keep_one: bool = False
) -> tuple[Shape, list[Shape]]:
    """Drop axes of size 1, and join neighbours that every tensor walks as one.

    Gives the new shape and each tensor's strides. With `keep_one`, at least one axis remains.
    """
    sizes: list[Dim] = []
    columns: list[list[Dim]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        column = [tensor[axis] for tensor in strides]
        if sizes and columns[-1] == [stride * size for stride in column]:
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
    if keep_one and not sizes:
        return (1,), [(0,)] * len(strides)
    return tuple(sizes), [tuple(column[i] for column in columns) for i in range(len(strides))]


def merge_leading_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """`merge_axes` for all axes but the last, which stays as it is."""
    leading, merged = merge_axes(shape[:-1], strides)
    whole = [(*new, old[-1]) for new, old in zip(merged, strides, strict=True)]
    return (*leading, shape[-1]), whole


def walks(shape: Shape, strides: Shape) -> tuple[Walk, ...]:
    """The fewest loops that visit one tensor's elements in order, outermost first."""
    extents, (merged,) = merge_axes(shape, [strides])
    return tuple(map(Walk, extents, merged))


def permuted(dims: Shape, order: Sequence[int]) -> Shape:
    return tuple(dims[axis] for axis in order)


def moved_last(dims: Shape, axis: int) -> Shape:
    return (*dims[:axis], *dims[axis + 1 :], dims[axis])
