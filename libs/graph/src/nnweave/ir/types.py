"""The type of a tensor: element type, shape and quantization."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from nnweave.errors import ModelError
from nnweave.ir.dims import MAX_EXTENT, Dim, Expr, Shape, bounds, product
from nnweave.ir.elements import ElementType
from nnweave.ir.guards import require
from nnweave.lazy import dataclass

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)


def value_range(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of a type: for floats, the infinities."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def index_dtype(size: Dim) -> DType:
    """The narrower type that is sure to hold every position on an axis of this size."""
    return int32 if bounds(size)[1] <= MAX_EXTENT else int64


@dataclass(frozen=True)
class Quantization:
    """`real = (stored - zero_point) * scale`: one pair, or one for each index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @staticmethod
    def of(scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> Quantization:
        """Build from scalars or arrays. Scales are rounded to float32, as files hold them."""
        with np.errstate(over="ignore"):
            scales = np.ravel(scale).astype(float32)
        zeros = np.ravel(zero_point).astype(int64)
        require(
            scales.size and zeros.size in (1, scales.size),
            f"quantization has {scales.size} scales but {zeros.size} zero points",
        )
        if (bad := scales[~(np.isfinite(scales) & (scales > 0))]).size:
            require(False, f"a quantization scale must be positive and finite, but is {bad[0]}")
        require(scales.size == 1 or axis is not None, "several scales need an axis")
        zeros = np.broadcast_to(zeros, scales.shape)
        return Quantization(
            tuple(scales.tolist()), tuple(zeros.tolist()), axis if scales.size > 1 else None
        )

    @property
    def scale(self) -> float:
        """The scale of a tensor that has only one."""
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        """The zero point of a tensor that has only one."""
        (zero_point,) = self.zero_points
        return zero_point

    def arrays(self, rank: int) -> tuple[Array, Array]:
        """Scales (float32) and zero points (int32), shaped to broadcast over the tensor."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        scales, zeros = np.array(self.scales, float32), np.array(self.zero_points, int32)
        return scales.reshape(shape), zeros.reshape(shape)

    def __repr__(self) -> str:
        if self.axis is None:
            return f"q({self.scale:.6g}, {self.zero_point})"
        return f"q({len(self.scales)} scales on axis {self.axis})"


@dataclass(frozen=True)
class TensorType:
    """Rank is always known. Values that are no tensors travel in scalars of dtype `object`."""

    dtype: DType
    shape: Shape
    quant: Quantization | None = None

    @property
    def element(self) -> ElementType:
        return ElementType.of(self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return not any(isinstance(dim, Expr) for dim in self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        if Expr in map(type, self.shape):
            raise ModelError(f"the shape of {self} must be fixed")
        return cast("tuple[int, ...]", tuple(self.shape))

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape), self.quant)

    def may_equal(self, other: TensorType) -> bool:
        """Whether the two are the same, taking symbolic sizes to agree."""
        if (self.dtype, self.quant, self.rank) != (other.dtype, other.quant, other.rank):
            return False
        return all(
            a == b or isinstance(a, Expr) or isinstance(b, Expr)
            for a, b in zip(self.shape, other.shape, strict=True)
        )

    def __repr__(self) -> str:
        text = f"{self.element}{list(self.shape)}"
        return f"{text} {self.quant}" if self.quant else text
