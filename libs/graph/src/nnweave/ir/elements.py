"""The IR's element types: NumPy's, and the narrow ones that weights are stored in."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nnweave.lazy import dataclass

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class ElementType:
    """What the elements of a tensor are, and how an array holds them.

    A type that NumPy lacks has a structured `dtype` of its own, which equals no other and on which
    NumPy does no arithmetic. Elements narrower than a byte fill each byte from its low end, and the
    last axis of a shape then counts bytes.
    """

    name: str
    bits: int
    dtype: np.dtype[Any]
    """The type of the arrays that hold it."""
    widened: np.dtype[Any]
    """The type to compute in, which holds every element exactly."""

    @staticmethod
    @lru_cache(maxsize=256)
    def of(dtype: np.dtype[Any]) -> ElementType:
        for element in NARROW_TYPES.values():
            if element.dtype == dtype:
                return element
        return ElementType(str(dtype), 8 * dtype.itemsize, dtype, dtype)

    @property
    def kind(self) -> str:
        """NumPy's letter for the kind of number, or "V" if arithmetic cannot take the type.

        That includes the types of `ml_dtypes`, of which some call themselves floats.
        """
        return self.dtype.kind if self.dtype.type.__module__ == "numpy" else "V"

    @property
    def per_item(self) -> int:
        """How many elements each item of an array holds."""
        return 8 * self.dtype.itemsize // self.bits if self.bits else 1

    def widen(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The elements of an array of `dtype`, each in an item of the `widened` type."""
        if not self.dtype.names:
            return stored.astype(self.widened, copy=False)
        items = stored[self.name]
        if self.name == "bfloat16":  # the upper half of a float32
            return np.asarray(np.left_shift(items, 16, dtype=np.uint32)).view(np.float32)
        fields = np.empty((*items.shape, self.per_item), self.widened)
        for index in range(self.per_item):
            to_top = 8 - self.bits * (index + 1)
            np.left_shift(items.view(self.widened), to_top, out=fields[..., index])
        fields >>= 8 - self.bits  # this extends the sign of a signed type
        return fields.reshape(*items.shape[:-1], items.shape[-1] * self.per_item)

    def __repr__(self) -> str:
        return f"{self.name}x{self.per_item}" if self.per_item > 1 else self.name


def _narrow(name: str, bits: int, widened: str) -> ElementType:
    dtype = np.dtype([(name, "u2" if bits == 16 else "u1")])
    return ElementType(name, bits, dtype, np.dtype(widened))


NARROW_TYPES = {
    element.name: element
    for element in (
        ElementType("float16", 16, np.dtype("float16"), np.dtype("float32")),
        _narrow("bfloat16", 16, "float32"),
        *(_narrow(f"int{bits}", bits, "int8") for bits in (4, 2)),
        *(_narrow(f"uint{bits}", bits, "uint8") for bits in (4, 2)),
    )
}
"""The types that weights may be stored in and must be widened from, by name."""
