"""The ways to quantize, and the scales and stored values that TFLite's rules give each."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from nnweave.ir import Array, DType, Quantization, TensorType, Value, int8, int16, uint8

SchemeName: TypeAlias = Literal["int8", "uint8", "int16", "weights", "dynamic"]

LEAST_SCALES = {1: 1e-5, 2: 1e-8}
"""Of activations, by bytes an element, as in ONE's quantizer."""


@dataclass(frozen=True)
class Scheme:
    activations: DType | None
    weights: DType = int8
    """int8 is symmetric with a scale for each output channel; uint8 has one scale and an offset."""
    dequantizes_weights: bool = False


SCHEMES: dict[SchemeName, Scheme] = {
    "int8": Scheme(int8),
    "uint8": Scheme(uint8, weights=uint8),
    "int16": Scheme(int16),
    "weights": Scheme(None, dequantizes_weights=True),
    "dynamic": Scheme(None),
}


def is_symmetric(dtype: DType) -> bool:
    return dtype == int16


def steps_of(dtype: DType) -> int:
    """How many steps lie between the ends of an activation's range."""
    return (1 << 8 * dtype.itemsize) - 1 - is_symmetric(dtype)


def covering(low: float, high: float, dtype: DType, least_scale: float = 0) -> Quantization:
    """One scale for a range, which is widened to hold zero exactly."""
    low, high = min(low, 0), max(high, 0)
    least_scale = least_scale or LEAST_SCALES[dtype.itemsize]
    if is_symmetric(dtype):
        return Quantization.of(max(2 * max(-low, high) / steps_of(dtype), least_scale))
    scale = max((high - low) / steps_of(dtype), least_scale)
    return Quantization.of(scale, np.iinfo(dtype).min + _rounded(np.array(-low / scale)))


def stored(data: Array, dtype: DType, quant: Quantization) -> Value:
    """Real numbers as a quantized constant."""
    scales, zero_points = quant.arrays(data.ndim)
    limits = np.iinfo(dtype)
    steps = np.clip(_rounded(data / scales) + zero_points, limits.min, limits.max)
    return Value(TensorType(dtype, data.shape, quant), np.asarray(steps).astype(dtype))


def stored_weights(weights: Array, dtype: DType, least_scales: Array) -> Value:
    """The first axis counts output channels, and `least_scales` has an entry for each."""
    if dtype == uint8:
        quant = covering(weights.min(), weights.max(), dtype, least_scales.max())
    else:
        peaks = np.abs(weights).reshape(len(weights), -1).max(axis=1)
        quant = Quantization.of(np.maximum(peaks / np.iinfo(dtype).max, least_scales), axis=0)
    return stored(weights, dtype, quant)


def _rounded(numbers: Array) -> Array:
    """Half away from zero, as both formats' own quantizers round constants."""
    return np.asarray(np.trunc(numbers + np.copysign(0.5, numbers, dtype=numbers.dtype)))
