"""The function of one kernel: its frame, its parameters and its loop over work items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nnweave.compiler import Access, Address, Local
from nnweave.compiler.kernels import Kernel, Number, Parameter, Signature
from nnweave.ir import Dim, Expr
from nnweave.ir.types import int32, int64
from nnweave_cpu.dsl.function import Function
from nnweave_cpu.dsl.memory import Pointer
from nnweave_cpu.dsl.values import Index, Value, may_hold
from nnweave_cpu.isa import Target


def lanes_in_use(count: int, lanes: int) -> list[Index]:
    """How many of `count` elements fall in each vector."""
    return [min(lanes, count - start) for start in range(0, count, lanes)]


class Writer(Function):
    """The function of one kernel, as `calls` describes it."""

    def __init__(self, signature: Signature, target: Target) -> None:
        super().__init__(signature.symbol, [Pointer, Pointer, int64, int64, Pointer], int32, target)
        parameters, bases, begin, end, self.local = self.arguments
        self._range: tuple[Index, Index] = begin, end
        self._parameters: Pointer = parameters.view(int64)
        self._bases: Pointer = bases.view(int64)
        self.places: dict[Local, Pointer] = {}
        self._loaded = {
            parameter: self._load(parameter, place) for parameter, place in signature.places.items()
        }

    def size(self, dim: Dim) -> Index:
        return self._loaded[dim] if isinstance(dim, Expr) else dim

    def run_items(self, kernel: Kernel, begin: Index, end: Index) -> None:
        """Write another kernel's code here, for some of its items."""
        outer, self._range = self._range, (begin, end)
        kernel.emit(self)
        self._range = outer

    def sizes(self, dims: Sequence[Dim]) -> list[Index]:
        return [self.size(dim) for dim in dims]

    def number(self, number: Number) -> Value:
        return self._loaded[number]

    def start(self, access: Access, position: Sequence[Index] = ()) -> Pointer:
        """The element of a tensor at this position on its leading axes."""
        if isinstance(access.address, Local):
            pointer = self.places[access.address].view(access.dtype)
        else:
            pointer = self.pointer(self._loaded[access.address], access.dtype)
        for index, stride in zip(position, access.strides, strict=False):
            pointer = self.advance(pointer, index, stride)
        return pointer

    def advance(self, pointer: Pointer, index: Index, stride: Dim) -> Pointer:
        if stride == 0 or (isinstance(index, int) and index == 0):
            return pointer
        return pointer + index * self.size(stride)

    @contextmanager
    def each_item(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """Loop over this call's items, giving each as a position in row-major `extents`."""
        begin, end = self._range
        with self.loop(end, start=begin) as item:
            yield self.position(item, extents)

    def position(self, flat: Index, extents: Sequence[Index]) -> list[Index]:
        """The coordinates of the `flat`-th place in row-major `extents`."""
        varying = [a for a, n in enumerate(extents) if isinstance(n, Value) or n != 1]
        position: list[Index] = [0] * len(extents)
        rest = self.as_value(flat).view(np.dtype(np.uint64))  # unsigned division is cheaper
        for axis in reversed(varying[1:]):
            extent = self.as_value(extents[axis]).view(rest.dtype)
            position[axis] = (rest % extent).view(int64)
            rest //= extent
        if varying:
            position[varying[0]] = rest.view(int64)
        return position

    def strips(
        self, stop: Index, width: int, start: Index = 0, extent: Index | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """Cover a range with a loop over whole strips and a last short one: (start, count).

        For a piece of a longer `extent`, the short strip is that of the whole.
        """
        rest = (stop if extent is None else extent) % width
        whole = stop - stop % width
        if may_hold(start < whole):
            with self.loop(whole, start=start, step=width) as index:
                yield index, width
        if may_hold(rest > 0):
            with self.when(whole < stop):
                yield whole, rest

    def fail_if(self, condition: Value) -> None:
        """End the run, because an index is out of range."""
        with self.when(condition):
            self.ret(self.constant(1, int32))

    def _load(self, parameter: Parameter, place: int) -> Value:
        value = self._parameters[place]
        if isinstance(parameter, Number):
            return (self._parameters + place).view(parameter.dtype)[0]
        if isinstance(parameter, Address):
            value = self._bases[value] + self._parameters[place + 1]
            for step, (counter, _) in enumerate(parameter.steps, place + 2):
                value += self._bases[counter] * self._parameters[step]
        return value


def write_kernel(signature: Signature, target: Target) -> Function:
    k = Writer(signature, target)
    signature.kernel.emit(k)
    k.ret(k.constant(0, int32))
    return k
