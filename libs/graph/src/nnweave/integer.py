"""The one integer arithmetic that all backends share, so that placement never changes a result.

Operators' docstrings are written in these steps. Each is float32, rounded after every operation
and evaluated left to right; none is fused.

- `centred(x)`: the stored integer less its zero point, converted to float32.
- `store(v)`: `v` rounded half to even, plus the zero point, saturated. NaN gives the least value.
- `ratio` and `product_ratio`: constants computed in float64 and rounded once.
"""

from collections.abc import Callable

import numpy as np

from nnweave.ir.types import Array, Quantization, TensorType, float32, float64, int32, int64
from nnweave.ops import Clip

__all__ = [
    "centred",
    "clip_bounds",
    "dequantize",
    "lookup_table",
    "magnitude",
    "product_ratio",
    "quantization",
    "quantize",
    "ratio",
    "softmax_table",
    "store",
    "stored_values",
]

SOFTMAX_ONE = 1 << 23
"""The entry of `softmax_table` for the greatest element."""


def quantization(x: TensorType) -> Quantization:
    assert x.quant, f"{x} is not quantized"
    return x.quant


def magnitude(x: TensorType) -> int:
    """The greatest distance of a stored number from the zero point."""
    limits, zero = np.iinfo(x.dtype), quantization(x).zero_point
    return int(max(limits.max - zero, zero - limits.min))


def centred(data: Array, x: TensorType) -> Array:
    return np.asarray(data.astype(int64) - quantization(x).arrays(data.ndim)[1], float32)


def store(steps: Array, y: TensorType) -> Array:
    limits = np.iinfo(y.dtype)
    shifted = np.rint(steps).astype(float64) + quantization(y).arrays(np.ndim(steps))[1]
    return np.asarray(np.fmin(np.fmax(shifted, limits.min), limits.max)).astype(y.dtype)


def dequantize(data: Array, x: TensorType) -> Array:
    return np.asarray(centred(data, x) * quantization(x).arrays(data.ndim)[0])


def quantize(real: Array, y: TensorType) -> Array:
    with np.errstate(over="ignore"):
        return store(np.asarray(real, float32) / quantization(y).arrays(np.ndim(real))[0], y)


def ratio(x: TensorType, y: TensorType) -> np.float32:
    """What one step of `x` is in steps of `y`."""
    return np.float32(_narrow(np.array(quantization(x).scale / quantization(y).scale)))


def product_ratio(a: TensorType, b: TensorType, y: TensorType) -> Array:
    """What one step of `a * b` is in steps of `y`, for each scale of `b`."""
    return _narrow(quantization(a).scale * np.array(quantization(b).scales) / quantization(y).scale)


def clip_bounds(op: Clip, x: TensorType) -> tuple[int, int]:
    """The bounds of a `Clip` as stored values of an integer tensor, quantized or not."""
    if x.quant:
        low, high = quantize(np.array([op.low, op.high]), x).tolist()
        return low, high
    limits = np.iinfo(x.dtype)
    low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (op.low, op.high))
    return low, high


def stored_values(x: TensorType) -> Array:
    """Every value of an 8- or 16-bit type, from the least. A node run on them gives its table."""
    limits = np.iinfo(x.dtype)
    return np.arange(limits.min, limits.max + 1).astype(x.dtype)


def lookup_table(function: Callable[[Array], Array], x: TensorType, y: TensorType) -> Array:
    """The result for every stored value of `x`, from the least.

    `function` works in float64 on the float32 numbers of `Dequantize`: ten steps of 0.7 are 7.
    """
    with np.errstate(all="ignore"):
        reals = dequantize(stored_values(x), x).astype(float64)
        return store(function(reals) / quantization(y).scale, y)


def softmax_table(x: TensorType, beta: float) -> Array:
    """`exp(-beta * scale * d)` in units of `1 / SOFTMAX_ONE`, for each distance `d` in steps."""
    distances = np.arange(1 << 8 * x.dtype.itemsize)
    return np.asarray(
        np.rint(np.exp(-beta * quantization(x).scale * distances) * SOFTMAX_ONE), int32
    )


def _narrow(ratios: Array) -> Array:
    """Round to float32, staying finite so that a ratio times zero is zero."""
    return np.asarray(np.minimum(ratios, np.finfo(float32).max), float32)
