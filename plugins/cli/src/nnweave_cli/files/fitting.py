"""Fits numbers to the type and shape of a model's input."""

import math
from collections.abc import Iterable
from dataclasses import replace

from nnweave.errors import InputError
from nnweave.formats import TensorSpec
from nnweave.integer import dequantize, quantize
from nnweave.ir import Array, TensorType


def from_real(values: Array, spec: TensorSpec) -> Array:
    """Real numbers in the input's type."""
    if spec.quantization:
        return quantize(values, TensorType(spec.dtype, values.shape, spec.quantization))
    if spec.dtype.kind != "f":
        raise InputError(f"it gives real numbers, but {spec} takes plain integers")
    return values.astype(spec.dtype)


def to_real(values: Array, spec: TensorSpec) -> Array:
    """The numbers that a quantized input or output stands for. Others stay as they are."""
    if not spec.quantization:
        return values
    return dequantize(values, TensorType(spec.dtype, values.shape, spec.quantization))


def at_rate(specs: Iterable[TensorSpec], rate: int | None) -> list[TensorSpec]:
    """With the user's sample rate, if any, in place of the model's."""
    return [replace(spec, sample_rate=rate or spec.sample_rate) for spec in specs]


def shape_of_sequence(count: int, spec: TensorSpec) -> tuple[int, ...] | None:
    """The input's shape when it holds `count` elements, which stretch its last free axis."""
    shape = [size if isinstance(size, int) else 1 for size in spec.shape]
    if free := [axis for axis, size in enumerate(spec.shape) if isinstance(size, str)]:
        shape[free[-1]] = count // max(math.prod(shape), 1)
    return tuple(shape) if math.prod(shape) == count else None
