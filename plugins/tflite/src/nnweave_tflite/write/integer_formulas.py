"""Arithmetic on quantized tensors, for activations whose kernels take 8 bits only."""

import math

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Builder, Quantization, TensorType, Value, int16

_MOST = np.iinfo(int16).max
_GELU_REACH = 5.0
"""Past it the gate is 0 or 1, to 16 bits."""
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_SIGMOID_REACH = 12.0


def in_int16(b: Builder, x: Value) -> Value:
    """The same numbers, from 8 bits with a zero point."""
    return b.add(ops.Quantize(int16, Quantization.of(integer.quantization(x.type).scale / 128)), x)


def hard_swish(b: Builder, x: Value, y: TensorType) -> Value:
    raised = b.add(ops.Add(quant=_up_to(6)), x, number_like(b, 3, x))  # it saturates at 6
    gate = times(b, b.add(ops.Clip(0), raised), 1 / 6)
    return b.add(ops.Mul(quant=y.quant), x, gate)


def gelu(b: Builder, x: Value, y: TensorType) -> Value:
    """The usual tanh form, as `x * sigmoid(...)`. It is within 0.0005 of the exact one."""
    near = b.add(ops.Quantize(int16, _up_to(_GELU_REACH)), x)
    square = b.add(ops.Mul(quant=_up_to(_GELU_REACH**2)), near, near)
    add = ops.Add(quant=_up_to(1 + _GELU_CUBIC * _GELU_REACH**2))
    factor = b.add(add, times(b, square, _GELU_CUBIC), number_like(b, 1, x))
    logit = b.add(ops.Mul(quant=_up_to(_SIGMOID_REACH)), near, times(b, factor, _GELU_SLOPE))
    gate = b.add(ops.Sigmoid(quant=Quantization.of(2.0**-15)), logit)
    return b.add(ops.Mul(quant=y.quant), x, gate)


def _up_to(magnitude: float) -> Quantization:
    return Quantization.of(magnitude / _MOST)


def number_like(b: Builder, number: float, x: Value) -> Value:
    """A positive number, exactly, as a constant of `x`'s element type."""
    most = np.iinfo(x.dtype).max
    return b.constant(most, x.dtype, Quantization.of(number / most))


def times(b: Builder, x: Value, factor: float) -> Value:
    """The same stored values on another scale. An NPU would not take that as a RESHAPE."""
    quant = integer.quantization(x.type)
    scaled = Quantization.of(quant.scale * factor, quant.zero_point)
    return b.add(ops.Mul(quant=scaled), x, number_like(b, factor, x))


IN_INT16 = {ops.HardSwish: hard_swish, ops.Gelu: gelu}
