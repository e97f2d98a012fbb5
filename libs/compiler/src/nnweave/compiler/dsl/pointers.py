"""Typed pointers. A store touches only the elements that it names, and a load none beyond them."""

from __future__ import annotations

from nnweave.compiler.dsl.emitter import Handle
from nnweave.compiler.dsl.registers import Function, Index, Register
from nnweave.ir import DType
from nnweave.ir.types import bool_, int64, uint8


class Pointer:
    """The address of elements of one type; adding to it counts elements.

    Vectors take `count` elements, `stride` apart. The other lanes load as zero and are not stored.
    """

    def __init__(self, k: Function, base: Handle, dtype: DType, offset: int = 0) -> None:
        self.k, self.dtype = k, dtype
        self._base, self._offset = base, offset  # a constant offset waits for the access
        self._stored = uint8 if dtype == bool_ else dtype

    @property
    def handle(self) -> Handle:
        return self._step(self.k.constant(self._offset)) if self._offset else self._base

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, Register):
            return Pointer(self.k, self._step(elements), self.dtype, self._offset)
        return Pointer(self.k, self._base, self.dtype, self._offset + elements)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.handle, dtype)

    def __getitem__(self, index: Index) -> Register:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Register | int | float) -> None:
        (self + index).store(
            value if isinstance(value, Register) else self.k.constant(value, self.dtype)
        )

    def load(self, lanes: int = 1, count: Index | None = None, stride: Index = 1) -> Register:
        k, dtype = self.k, self._stored
        count = lanes if count is None else count
        if lanes > 1 and _is_known_as(stride, 2) and _is_known_as(count, lanes):
            picks = [n + (n >= lanes) for n in range(0, 2 * lanes, 2)]
            return self.load(lanes).shuffle(picks, (self + (lanes - 1)).load(lanes))
        if lanes > 1 and not _is_known_as(stride, 1):
            last = count - 1
            value = k.vector([self[k.minimum(lane, last) * stride] for lane in range(lanes)])
            if _is_known_as(count, lanes):
                return value
            return k.select(k.first_lanes(count, lanes), value, 0)
        if isinstance(count, Register) and lanes > 1:
            mask = k.first_lanes(count, lanes)
            value = Register(k, k.emitter.load_masked(self.handle, dtype, mask), dtype, lanes)
        else:
            count = 1 if isinstance(count, Register) else count
            loaded = k.emitter.load(self.handle, dtype, count)
            value = Register(k, loaded, dtype, count).resized(lanes)
        return value.astype(self.dtype)

    def store(self, value: Register, count: Index | None = None, stride: Index = 1) -> None:
        assert value.dtype == self.dtype, f"cannot store {value.dtype} as {self.dtype}"
        k, lanes = self.k, value.lanes
        count = lanes if count is None or lanes == 1 else count
        if lanes > 1 and not _is_known_as(stride, 1):
            # Lanes past the count fall on the last element, whose own lane is written after them.
            for lane in reversed(range(lanes if isinstance(count, Register) else count)):
                self[k.minimum(lane, count - 1) * stride] = value[lane]
        elif isinstance(count, Register):
            value = value.astype(self._stored)
            mask = k.first_lanes(count, lanes)
            k.emitter.store_masked(self.handle, value, mask)
        else:
            value = value.astype(self._stored).resized(count)
            k.emitter.store(self.handle, value)

    def gather(self, indices: Register) -> Register:
        """The element at each lane's index."""
        lanes = range(indices.lanes)
        return self.k.vector([self[indices[lane].astype(int64)] for lane in lanes])

    def _step(self, elements: Register) -> Handle:
        return self.k.emitter.offset(self._base, self._stored, elements)


def _is_known_as(index: Index, number: int) -> bool:
    return isinstance(index, int) and index == number
