"""The ways to quantize, and the scales and stored values that TFLite's rules give each."""

from typing import Literal, TypeAlias, get_args

import numpy as np

from nnweave.ir import Array, DType, Quantization, TensorType, Value, int8, int16, uint8

SchemeName: TypeAlias = Literal["int8", "uint8", "int16", "dynamic", "weights", "float16", "int4"]
SCHEMES: tuple[SchemeName, ...] = get_args(SchemeName)
Precision: TypeAlias = SchemeName | Literal["float"]
"""The scheme of one layer."""
ACTIVATIONS: dict[Precision, DType] = {"int8": int8, "uint8": uint8, "int16": int16}
"""The other precisions leave activations in float."""

LEAST_SCALES = {1: 1e-5, 2: 1e-8}
"""Of activations, by bytes an element, as in ONE's quantizer."""
LEAST_WEIGHT_SCALE = 1e-12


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
    return Quantization.of(scale, np.iinfo(dtype).min + rounded(np.array(-low / scale)))


def stored(data: Array, dtype: DType, quant: Quantization) -> Value:
    """Real numbers as a quantized constant."""
    scales, zero_points = quant.arrays(data.ndim)
    limits = np.iinfo(dtype)
    steps = np.clip(rounded(data / scales) + zero_points, limits.min, limits.max)
    return Value(TensorType(dtype, data.shape, quant), np.asarray(steps).astype(dtype))


def weight_quantization(rows: Array, dtype: DType, least_scales: Array | None) -> Quantization:
    """int8 is symmetric with a scale for each row; uint8 has one scale and a zero point."""
    least_scales = np.array(LEAST_WEIGHT_SCALE) if least_scales is None else least_scales
    if dtype == uint8:
        return covering(rows.min(), rows.max(), dtype, least_scales.max())
    peaks = np.abs(rows).max(axis=1)
    return Quantization.of(np.maximum(peaks / np.iinfo(dtype).max, least_scales), axis=0)


def rounded(numbers: Array) -> Array:
    """Half away from zero, as both formats' own quantizers round constants."""
    return np.asarray(np.trunc(numbers + np.copysign(0.5, numbers, dtype=numbers.dtype)))
