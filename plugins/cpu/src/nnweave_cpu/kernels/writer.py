"""The function of one kernel: its frame, its parameters and its loop over work items.

A kernel is `int32 kernel(int64 *parameters, int64 *bases, int64 begin, int64 end, void *local)`.
It computes its work items from `begin` to `end`, which are independent, and returns 0, or 1 if an
index in its data is out of range. `bases` holds the addresses of the memory regions and the loop
counters, and `local` is working memory of the calling thread, aligned to 64 bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnweave.compiler import Access, Address, Local
from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.compiler.kernels import Kernel, KernelSignature, KernelWriter, Number, Parameter
from nnweave.ir import Expr, int32, int64
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction


def lanes_in_use(count: int, lanes: int) -> list[Index]:
    """How many of `count` elements fall in each vector."""
    return [min(lanes, count - start) for start in range(0, count, lanes)]


class Writer(LlvmFunction, KernelWriter):
    """Loads all parameters at the start of the function."""

    def __init__(self, signature: KernelSignature, target: Target) -> None:
        super().__init__(signature.symbol, [Pointer, Pointer, int64, int64, Pointer], int32, target)
        parameters, bases, begin, end, self.local = self.arguments
        self.item_range: tuple[Index, Index] = begin, end
        self._parameters: Pointer = parameters.view(int64)
        self._bases: Pointer = bases.view(int64)
        self.places: dict[Local, Pointer] = {}
        self._loaded = {
            parameter: self._load(parameter, place) for parameter, place in signature.places.items()
        }

    def parameter(self, parameter: Expr | Number) -> Register:
        return self._loaded[parameter]

    def base(self, access: Access) -> Pointer:
        if isinstance(access.address, Local):
            return self.places[access.address].view(access.dtype)
        return self.pointer(self._loaded[access.address], access.dtype)

    def run_items(self, kernel: Kernel, begin: Index, end: Index) -> None:
        """Write another kernel's code here, for some of its items."""
        outer, self.item_range = self.item_range, (begin, end)
        kernel.emit(self)
        self.item_range = outer

    @contextmanager
    def each_item(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """Loop over this call's items, giving each as a position in row-major `extents`."""
        begin, end = self.item_range
        with self.loop(end, start=begin) as item:
            yield self.position(item, extents)

    @contextmanager
    def each_run(self, extents: Sequence[Index], most: int) -> Iterator[tuple[Index, ...]]:
        """`each_item` for several at once: the leading position, and a range on the last axis."""
        begin, end = self.item_range
        item = self.variable(begin)
        with self.loop_while(lambda: item.value < end):
            *leading, first = self.position(item.value, extents)
            count = self.minimum(self.minimum(end - item.value, extents[-1] - first), most)
            yield *leading, first, first + count
            item.value += count

    def fail_if(self, condition: Register) -> None:
        with self.when(condition):
            self.ret(self.constant(1, int32))

    def _load(self, parameter: Parameter, place: int) -> Register:
        value = self._parameters[place]
        if isinstance(parameter, Number):
            return (self._parameters + place).view(parameter.dtype)[0]
        if isinstance(parameter, Address):
            value = self._bases[value] + self._parameters[place + 1]
            for step, (counter, _) in enumerate(parameter.steps, place + 2):
                value += self._bases[counter] * self._parameters[step]
        return value


def write_kernel(signature: KernelSignature, target: Target) -> LlvmFunction:
    k = Writer(signature, target)
    signature.kernel.emit(k)
    k.ret(k.constant(0, int32))
    return k
