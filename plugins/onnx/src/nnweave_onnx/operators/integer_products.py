"""Products of 8-bit integers that give their int32 sums, as dynamic quantization uses them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Quantization, Value, float32, int32, require
from nnweave_onnx.context import Converter, NodeContext
from nnweave_onnx.operators.convolutions import filter_taps
from nnweave_onnx.operators.matrices import matmul
from nnweave_onnx.operators.quantization import dynamic_quantize
from nnweave_onnx.operators.windows import read_window


def _require_bytes(*operands: Value) -> None:
    for x in operands:
        require(x.dtype.kind in "iu" and x.dtype.itemsize == 1, f"{x} must hold 8-bit integers")


def _in_steps(c: NodeContext, x: Value, zero: Value | None = None) -> Value:
    """`x` as a quantized tensor of scale 1, with one zero point or one for each first index."""
    zeros = 0 if zero is None else c.known(zero, "the zero point")
    quant = Quantization.of(np.ones(np.size(zeros)), zeros, axis=0)
    return c.apply(ops.Reinterpret(x.dtype, quant), x)


def _centred(c: NodeContext, x: Value, zero: Value | None, axis: int) -> Value:
    """In int32. A vector of zero points lies along `axis`."""
    if zero is None:
        return c.cast(x, int32)
    if zero.rank == 1:
        zero = c.along(zero, axis % x.rank, x.rank)
    return c.sub(c.cast(x, int32), c.cast(zero, int32))


def _weighted(
    c: NodeContext,
    product: Callable[[Value, Value], Value],
    x: Value,
    x_zero: Value | None,
    w: Value,
    w_zero: Value | None,
) -> Value:
    """Apply `product` to centred operands. `w` has output channels first, the result last."""
    centred = _centred(c, w, w_zero, 0)
    if w_zero is None or w_zero.data is not None:
        w = _in_steps(c, w, w_zero)
    else:
        w = _in_steps(c, c.cast(centred, np.int16))
    if x_zero is None or x_zero.data is not None:
        return product(_in_steps(c, x, x_zero and c.reshape(x_zero)), w)
    # A zero point known only at run time is taken out of the sums afterwards.
    sums = compose.reduce(c.b, ops.ReduceSum, centred, range(1, w.rank), keepdims=False)
    return c.sub(product(_in_steps(c, x), w), c.mul(c.cast(c.reshape(x_zero), int32), sums))


def matmul_integer(
    c: NodeContext, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    _require_bytes(a, b)
    if b.rank == 2 and b.data is not None and (a_zero is None or a_zero.type.size == 1):
        w = c.transpose(b, 1, 0)
        w_zero = b_zero and c.reshape(b_zero, -1)
        return _weighted(c, partial(compose.fully_connected, c.b), a, a_zero, w, w_zero)
    return matmul(c, _centred(c, a, a_zero, -2), _centred(c, b, b_zero, -1))


def conv_integer(
    c: NodeContext, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    _require_bytes(x, w)
    taps = filter_taps(c, x, w)
    x, w = compose.channels_last(c.b, x), compose.channels_last(c.b, w)
    window = read_window(c, x, taps)
    groups = c.integer("group", 1)
    if x_zero is not None and x_zero.data is None and any(p != (0, 0) for p in window.pads):
        x = compose.pad_with(c.b, x, ((0, 0), *window.pads, (0, 0)), x_zero)
        window = replace(window, pads=[(0, 0)] * len(taps))

    def product(x: Value, w: Value) -> Value:
        return compose.conv(c.b, x, w, None, window, groups)

    return compose.channels_first(c.b, _weighted(c, product, x, x_zero, w, w_zero))


def matmul_integer_to_float(
    c: NodeContext,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = c.cast(matmul_integer(c, a, b, a_zero, b_zero), float32)
    return c.add_optional(c.mul(sums, c.mul(a_scale, b_scale)), bias)


def dynamic_quantize_matmul(
    c: NodeContext,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    steps, scale, zero = dynamic_quantize(c, a)
    return matmul_integer_to_float(c, steps, b, scale, b_scale, zero, b_zero, bias)


OPERATORS: dict[str, Converter] = {
    "ConvInteger": conv_integer,
    "MatMulInteger": matmul_integer,
    "com.microsoft.DynamicQuantizeMatMul": dynamic_quantize_matmul,
    "com.microsoft.MatMulIntegerToFloat": matmul_integer_to_float,
}
