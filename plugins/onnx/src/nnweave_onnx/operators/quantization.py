"""Passages between real numbers and integers.

The file's integer tensors carry no quantization. With constant parameters they are read as
quantized tensors here, so that the simplifier can form integer operators between the passages.
"""

import numpy as np

from nnweave import compose, ops
from nnweave.composites import DequantizeBlocks
from nnweave.ir import MAX_EXTENT, Quantization, Value, float32, require
from nnweave_onnx.context import Converter, Declined, NodeContext
from nnweave_onnx.elements import Element, Tensor, held_as, integer_range


def _constant_quantization(
    x: Value, scale: Value, zero: Value | None, axis: int
) -> Quantization | None:
    zeros = np.zeros((), int) if zero is None else zero.data
    if scale.data is None or zeros is None or scale.dtype != float32:
        return None
    if not np.all(np.isfinite(scale.data) & (scale.data > 0)):
        return None
    if scale.data.size == 1 and zeros.size == 1:
        return Quantization.of(scale.data, zeros)
    if scale.rank != 1:
        return None
    return Quantization.of(scale.data, zeros, compose.axis_index(axis, x.rank))


def _spread(c: NodeContext, parameter: Value, x: Value, axis: int, block: int) -> Value:
    """A scale or zero point, shaped to broadcast over `x`."""
    if parameter.type.size == 1:
        return c.reshape(parameter)
    if block:
        axis = compose.axis_index(axis, x.rank)
        blocks = c.div(c.positions((x.shape[axis],), 0), block)
        return c.apply(ops.Gather(axis), parameter, blocks)
    if parameter.rank == 1:
        return c.along(parameter, compose.axis_index(axis, x.rank), x.rank)
    return parameter


def _block_weights(
    c: NodeContext, x: Value, scale: Value, zero: Value | None, axis: int, block: int
) -> Value | None:
    """Constant integers with a constant scale for each block, which a backend may keep packed."""
    codes, scales = c.stored(x), c.stored(scale)
    zeros = np.zeros((), np.int8) if zero is None else c.stored(zero)
    if codes is None or scales is None or zeros is None:
        return None
    if x.dtype.kind not in "iu" or scale.dtype != float32 or not 0 < x.rank == scale.rank:
        return None
    op = DequantizeBlocks(x.shape, compose.axis_index(axis, x.rank), min(block, MAX_EXTENT))
    if scale.shape != op.blocks or (zero and zero.shape != op.blocks):
        return None
    c.decoder.reserve(c.node.input[0], "uint8", x.type.static_shape)
    return c.b.add(op, *map(c.b.constant, (codes, scales, zeros)))


def dequantize(
    c: NodeContext, x: Value, scale: Value, zero: Value | None, axis: int = 1, block: int = 0
) -> Value:
    require(zero is None or zero.dtype == x.dtype, f"the zero point {zero} does not suit {x}")
    may_stay_integer = x.dtype.kind in "iu" and not block
    if may_stay_integer and (quant := _constant_quantization(x, scale, zero, axis)):
        return c.apply(ops.Dequantize(), c.apply(ops.Reinterpret(x.dtype, quant), x))
    if block > 0 and (weights := _block_weights(c, x, scale, zero, axis, block)):
        return weights
    centred = c.cast(x, float32)
    if zero is not None:
        centred = c.sub(centred, _spread(c, c.cast(zero, float32), x, axis, block))
    return c.mul(centred, _spread(c, c.cast(scale, float32), x, axis, block))


def quantize(
    c: NodeContext,
    x: Value,
    scale: Value,
    zero: Value | None,
    element: Element | None = None,
    axis: int = 1,
    block: int = 0,
) -> Tensor:
    element = element or ("uint8" if zero is None else zero.dtype.name)
    if "int" not in element:
        raise Declined(f"quantizing to {element} is not compiled")
    x = c.cast(x, float32)
    dtype = held_as(element)
    low, high = integer_range(element)
    if not block and (quant := _constant_quantization(x, scale, zero, axis)):
        y = c.apply(ops.Reinterpret(dtype), c.apply(ops.Quantize(dtype, quant), x))
        return Tensor(y if dtype.name == element else c.apply(ops.Clip(low, high), y), element)
    steps = c.apply(ops.Round(), c.div(x, _spread(c, c.cast(scale, float32), x, axis, block)))
    if zero is not None:
        steps = c.add(steps, _spread(c, c.cast(zero, float32), x, axis, block))
    return Tensor(c.cast(c.apply(ops.Clip(low, high), steps), dtype), element)


def quantize_linear(c: NodeContext, x: Value, scale: Value, zero: Value | None = None) -> Tensor:
    c.ignore("saturate")  # it concerns only float8
    element = c.element_attribute("output_dtype", "uint8" if zero is None else c.element(2))
    if c.element_attribute("precision", "float32") != "float32":
        raise Declined("only a division in float32 is compiled")
    return quantize(c, x, scale, zero, element, c.integer("axis", 1), c.integer("block_size", 0))


def dequantize_linear(c: NodeContext, x: Value, scale: Value, zero: Value | None = None) -> Tensor:
    element = c.element_attribute("output_dtype", c.element(1))
    y = dequantize(c, x, scale, zero, c.integer("axis", 1), c.integer("block_size", 0))
    return Tensor(c.cast(y, held_as(element)), element)


def dynamic_quantize(c: NodeContext, x: Value) -> tuple[Value, Value, Value]:
    """uint8 numbers, with the scale and zero point that just cover `x` and zero."""
    low = c.apply(ops.Clip(high=0), compose.reduce(c.b, ops.ReduceMin, x, None, keepdims=False))
    high = c.apply(ops.Clip(low=0), compose.reduce(c.b, ops.ReduceMax, x, None, keepdims=False))
    width = c.sub(high, low)
    scale = c.where(c.apply(ops.Equal(), width, 0), 1, c.div(width, 255))
    zero = c.apply(ops.Round(), c.apply(ops.Clip(0, 255), c.div(c.apply(ops.Neg(), low), scale)))
    return quantize(c, x, scale, zero, "uint8").value, scale, c.cast(zero, np.uint8)


OPERATORS: dict[str, Converter] = {
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize,
    "QuantizeLinear": quantize_linear,
    "com.microsoft.DequantizeLinear": dequantize_linear,
    "com.microsoft.QuantizeLinear": quantize_linear,
}
