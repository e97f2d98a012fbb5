"""Operators that combine the elements along axes."""

import math
from dataclasses import field
from typing import ClassVar

from nnweave.ir.dims import Dim, Shape
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import DType, Quantization, TensorType, int64
from nnweave.ops.checks import (
    FLOAT,
    NUMBER,
    ORDERED,
    arithmetic_type,
    require_axis,
    require_one_scale,
    require_plain,
)


def _collapsed(x: TensorType, axes: tuple[int, ...], size: Dim = 1) -> Shape:
    for axis in axes:
        require_axis(x, axis)
    return tuple(size if axis in axes else dim for axis, dim in enumerate(x.shape))


@operator
class Reduce(Operator):
    """Combines over `axes`, which are ascending and stay in the result with size 1."""

    axes: tuple[int, ...]

    def shape(self, x: TensorType) -> Shape:
        require(list(self.axes) == sorted(set(self.axes)), f"the axes {self.axes} must ascend")
        return _collapsed(x, self.axes)


@operator
class ReduceSum(Reduce):
    """The sum. Quantized: `store(float32(sum(x - zx)) * ratio(x, y))`."""

    quant: Quantization | None = None

    def infer(self, x: TensorType) -> TensorType:
        return arithmetic_type([x], NUMBER, self.shape(x), self.quant)


@operator
class ReduceMean(Reduce):
    """The mean. Quantized: `store(float32(sum(x - zx)) * ratio(x, y) / count)`."""

    quant: Quantization | None = None

    def infer(self, x: TensorType) -> TensorType:
        return arithmetic_type([x], FLOAT, self.shape(x), self.quant)


@operator
class ReduceProd(Reduce):
    """The product."""

    def infer(self, x: TensorType) -> TensorType:
        return arithmetic_type([x], NUMBER, self.shape(x), None)


@operator
class ReduceExtreme(Reduce):
    """NaN if any element is. With no elements, the other end of the type's range."""

    skip_nan: bool = field(default=False, kw_only=True)
    """Leave NaN elements out."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.element.kind in ORDERED, f"the input must hold numbers or booleans, but is {x}")
        require_one_scale(x)
        return x.with_shape(self.shape(x))


@operator
class ReduceMax(ReduceExtreme):
    """The greatest element; on booleans, whether any holds."""


@operator
class ReduceMin(ReduceExtreme):
    """The least element; on booleans, whether all hold."""


@operator
class AlongAxis(Operator):
    """Works on each line of elements along `axis` by itself."""

    kinds: ClassVar[str] = ORDERED
    axis: int

    def check_input(self, x: TensorType) -> None:
        require_axis(x, self.axis)
        require(x.element.kind in self.kinds, f"{self.kind} cannot take {x}")
        require_one_scale(x)


@operator
class ArgExtreme(AlongAxis):
    """An int64 position, on an axis of size 1. Ties go to the first or the `last`; NaN wins."""

    last: bool = False

    def infer(self, x: TensorType) -> TensorType:
        self.check_input(x)
        require_at_least(x.shape[self.axis], 1, f"the size of axis {self.axis}")
        return TensorType(int64, _collapsed(x, (self.axis,)))


@operator
class ArgMax(ArgExtreme):
    """The position of the greatest element."""


@operator
class ArgMin(ArgExtreme):
    """The position of the least element."""


@operator
class TopK(AlongAxis):
    """The `k` largest (or smallest) elements in order, and their int64 positions.

    Ties go to the earlier position, and NaN counts as the greatest number.
    """

    kinds = NUMBER
    k: Dim
    largest: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        self.check_input(x)
        require_at_least(x.shape[self.axis], self.k, f"the size of axis {self.axis}")
        shape = _collapsed(x, (self.axis,), self.k)
        return x.with_shape(shape), TensorType(int64, shape)


@operator
class CumSum(AlongAxis):
    """Running sums, from the end if `reverse`, without the element itself if `exclusive`."""

    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        self.check_input(x)
        require_plain(x, NUMBER)
        return x


@operator
class Softmax(AlongAxis):
    """`exp(beta * x)` over its sum, for a positive `beta`.

    Quantized: with `e = softmax_table(x, beta)[max(x) - x]`, summed exactly, the result is
    `store(float32(e) * (float32(1 / scale) / float32(sum(e))))`.
    """

    beta: float = 1.0
    quant: Quantization | None = field(default=None, kw_only=True)
    dtype: DType | None = field(default=None, kw_only=True)

    def infer(self, x: TensorType) -> TensorType:
        self.check_input(x)
        require(0 < self.beta < math.inf, f"beta must be positive, but is {self.beta}")
        result = arithmetic_type([x], FLOAT, x.shape, self.quant)
        if self.dtype is None:
            return result
        require(self.quant and self.dtype.itemsize <= 2, f"the result cannot be {self.dtype}")
        return TensorType(self.dtype, x.shape, self.quant)


@operator
class Normalize(Operator):
    """`d / sqrt(mean(d * d) + epsilon)` on the last axis, with `d = x - mean(x)` if `centre`.

    Otherwise `d = x`. With a `Mul` and an `Add` after it, it is layer or RMS normalisation.
    """

    epsilon: float
    centre: bool = True

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank, "the input must not be a scalar")
        require_plain(x, FLOAT)
        return x
