"""Typed pointers. No load or store touches a byte outside the elements that it names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llvmlite import ir

from nnweave.ir import DType
from nnweave.ir.types import bool_, int32, int64, uint8
from nnweave_cpu.dsl.values import Index, Value, llvm_constant, llvm_type

if TYPE_CHECKING:
    from nnweave_cpu.dsl.function import Function

POINTER = ir.PointerType()


class Pointer:
    """The address of elements of one type; adding to it counts elements.

    Vectors take `count` elements, `stride` apart. The other lanes load as zero and are not stored.
    """

    def __init__(self, k: Function, base: Any, dtype: DType, offset: int = 0) -> None:
        self.k, self.dtype = k, dtype
        self._base, self._offset = base, offset  # a constant offset waits for the access
        self._stored = uint8 if dtype == bool_ else dtype

    @property
    def llvm(self) -> Any:
        return self._step(llvm_constant(self._offset, int64)) if self._offset else self._base

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, Value):
            return Pointer(self.k, self._step(elements.llvm), self.dtype, self._offset)
        return Pointer(self.k, self._base, self.dtype, self._offset + elements)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.llvm, dtype)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Value | int | float) -> None:
        (self + index).store(
            value if isinstance(value, Value) else self.k.constant(value, self.dtype)
        )

    def load(self, lanes: int = 1, count: Index | None = None, stride: Index = 1) -> Value:
        k, dtype = self.k, self._stored
        count = lanes if count is None else count
        if lanes > 1 and not _is_known_as(stride, 1):
            last = count - 1
            value = k.vector([self[k.minimum(lane, last) * stride] for lane in range(lanes)])
            if _is_known_as(count, lanes):
                return value
            return k.select(k.first_lanes(count, lanes), value, 0)
        if isinstance(count, Value) and lanes > 1:
            zeros = k.constant(0, dtype, lanes)
            operands = (self, k.first_lanes(count, lanes), zeros)
            value = k.intrinsic("masked.load", zeros, *operands, overloads=(zeros, self))
        else:
            count = 1 if isinstance(count, Value) else count
            loaded = k.builder.load(self.llvm, typ=llvm_type(dtype, count), align=1)
            value = Value(k, loaded, dtype, count).resized(lanes)
        return value.astype(self.dtype)

    def store(self, value: Value, count: Index | None = None, stride: Index = 1) -> None:
        assert value.dtype == self.dtype, f"cannot store {value.dtype} as {self.dtype}"
        k, lanes = self.k, value.lanes
        count = lanes if count is None or lanes == 1 else count
        if lanes > 1 and not _is_known_as(stride, 1):
            # Lanes past the count fall on the last element, whose own lane is written after them.
            for lane in reversed(range(lanes if isinstance(count, Value) else count)):
                self[k.minimum(lane, count - 1) * stride] = value[lane]
        elif isinstance(count, Value):
            value = value.astype(self._stored)
            mask = k.first_lanes(count, lanes)
            k.intrinsic("masked.store", None, value, self, mask, overloads=(value, self))
        else:
            k.builder.store(value.astype(self._stored).resized(count).llvm, self.llvm, align=1)

    def gather(self, indices: Value) -> Value:
        """The element at each lane's index."""
        lanes = range(indices.lanes)
        return self.k.vector([self[indices[lane].astype(int64)] for lane in lanes])

    def prefetch(self) -> None:
        """Start bringing this line into the second-level cache. Any address is safe."""
        read, keep, data = (self.k.constant(flag, int32) for flag in (0, 2, 1))
        self.k.intrinsic("prefetch", None, self, read, keep, data, overloads=(self,))

    def _step(self, elements: Any) -> Any:
        return self.k.builder.gep(self._base, [elements], source_etype=llvm_type(self._stored))


def _is_known_as(index: Index, number: int) -> bool:
    return isinstance(index, int) and index == number
