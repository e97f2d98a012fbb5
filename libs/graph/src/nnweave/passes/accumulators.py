"""Keeps an integer layer's sums, and its bias, within the accumulator."""

import numpy as np

from nnweave import integer
from nnweave.ir import Array, Builder, Quantization, TensorType, Value, require_at_least
from nnweave.ir.dims import bounds, depends_on_data, product
from nnweave.ops.linear import accumulator_dtype

MAX_ERROR = 1 / 16
"""In steps of the result: how far fitting the bias may move it."""


def integer_operands(
    b: Builder, x: TensorType, w: Value, bias: Array, result_scale: float
) -> tuple[Value, Value] | None:
    """The weights and the integer bias, unless the sums could overflow or lose too much."""
    if integer.quantization(w.type).axis not in (None, 0):
        return None
    error: Array | float = 0
    if (crowded := _may_overflow(x, w, bias)).any() and w.data is not None:
        # Quantizers push the bias of a nearly dead channel to the accumulator's very end.
        error = crowded * _step(x, w) * _levels(x) * _depth(w)
        w = _halved(b, w.data, w.type, crowded)
        crowded = _may_overflow(x, w, bias)
    if crowded.any():
        return None
    steps = np.rint(bias / _step(x, w))
    if (error + np.abs(steps * _step(x, w) - bias) > MAX_ERROR * result_scale).any():
        return None
    return w, b.constant(steps, accumulator_dtype(x))


def presume_sums_fit(b: Builder, left: TensorType, right: TensorType) -> bool:
    """Whether no product of such matrices can overflow. A dynamic depth gets a guard."""
    depth = left.shape[-1]
    most = np.iinfo(accumulator_dtype(left)).max // (
        integer.magnitude(left) * integer.magnitude(right)
    )
    least_depth, greatest_depth = bounds(depth)
    if (greatest_depth if depends_on_data(depth) else least_depth) > most:
        return False
    with b.guarding():
        require_at_least(most, depth, "the depth that an accumulator holds")
    return True


def _levels(x: TensorType) -> float:
    """How many values the type has."""
    return float(1 << 8 * x.dtype.itemsize)


def _depth(w: Value) -> float:
    """The most products that one sum can have."""
    return float(bounds(product(w.shape[1:]))[1])


def _step(x: TensorType, w: Value) -> Array:
    """The real size of one unit in each channel's accumulator."""
    return np.multiply(integer.quantization(w.type).scales, integer.quantization(x).scale)


def _may_overflow(x: TensorType, w: Value, bias: Array) -> Array:
    """A flag for each output channel."""
    if w.data is None:
        magnitude = _levels(w.type) * _depth(w)
    else:
        magnitude = np.abs(integer.centred(w.data, w.type)).sum(tuple(range(1, w.rank)), float)
    greatest = np.abs(bias / _step(x, w)) + _levels(x) * magnitude
    return np.logical_not(greatest < np.iinfo(accumulator_dtype(x)).max)


def _halved(b: Builder, data: Array, w: TensorType, channels: Array) -> Value:
    """The same weights with steps twice as large in these channels."""
    old = integer.quantization(w)
    coarse = Quantization.of(np.array(old.scales) * (1 + channels), old.zero_points, 0)
    halves = integer.centred(data, w) / (1 + channels).reshape(-1, *[1] * (w.rank - 1))
    return b.constant(integer.store(halves, TensorType(w.dtype, w.shape, coarse)), quant=coarse)
