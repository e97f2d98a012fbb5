"""Operators on quantized tensors whose inputs each come with a scale and a zero point.

Each is written as its float operator between `dequantize` and `quantize`, which the simplifier
folds into one integer operator.
"""

from collections.abc import Callable
from functools import partial

from nnweave import compose, ops
from nnweave.ir import Operator, Value, require
from nnweave_onnx.context import Converter, NodeContext, Results
from nnweave_onnx.operators import elementwise, reductions
from nnweave_onnx.operators.convolutions import conv
from nnweave_onnx.operators.matrices import gemm, matmul
from nnweave_onnx.operators.pools import average_pool, in_channels_first, over_image
from nnweave_onnx.operators.quantization import dequantize, quantize


def _bias(c: NodeContext, bias: Value | None, x_scale: Value, w_scale: Value) -> Value | None:
    return bias and dequantize(c, bias, c.mul(x_scale, w_scale), None, axis=-1)


def qlinear_conv(
    c: NodeContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
) -> Results:
    x = dequantize(c, x, x_scale, x_zero)
    w = dequantize(c, w, w_scale, w_zero, axis=0)
    return quantize(c, conv(c, x, w, _bias(c, bias, x_scale, w_scale)), scale, zero)


def qlinear_matmul(
    c: NodeContext,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Results:
    a = dequantize(c, a, a_scale, a_zero, axis=-2)
    b = dequantize(c, b, b_scale, b_zero, axis=-1)
    return quantize(c, matmul(c, a, b), scale, zero, axis=-2)


def qgemm(
    c: NodeContext,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Results:
    columns = 0 if c.flag("transB") else 1
    a = dequantize(c, a, a_scale, a_zero)
    b = dequantize(c, b, b_scale, b_zero, columns)
    y = gemm(c, a, b, _bias(c, bias, c.mul(a_scale, c.real("alpha", 1.0)), b_scale))
    return y if scale is None else quantize(c, y, scale, zero)


def unary(function: Callable[[NodeContext, Value], Results]) -> Converter:
    def converter(
        c: NodeContext,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Results:
        y = function(c, dequantize(c, x, x_scale, x_zero))
        assert isinstance(y, Value)
        return quantize(c, y, scale, zero, x.dtype.name)

    return converter


def binary(op: Operator) -> Converter:
    def converter(
        c: NodeContext,
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Results:
        y = c.apply(op, dequantize(c, a, a_scale, a_zero), dequantize(c, b, b_scale, b_zero))
        return quantize(c, y, scale, zero, a.dtype.name)

    return converter


def qlinear_concat(c: NodeContext, scale: Value, zero: Value, *inputs: Value) -> Results:
    require(len(inputs) % 3 == 0, "each tensor needs a scale and a zero point")
    parts = map(partial(dequantize, c), inputs[::3], inputs[1::3], inputs[2::3])
    return quantize(c, compose.concat(c.b, list(parts), c.integer("axis")), scale, zero)


def qlinear_where(c: NodeContext, condition: Value, *inputs: Value) -> Results:
    require(len(inputs) == 8, "both tensors and the result need a scale and a zero point")
    a, b = (dequantize(c, inputs[i], inputs[i + 1], inputs[i + 2]) for i in (0, 3))
    return quantize(c, c.where(condition, a, b), inputs[6], inputs[7])


def pool(function: Callable[[NodeContext, Value], Value]) -> Converter:
    """`function` takes a channels-last image, and the file may have either layout."""

    def pooled(c: NodeContext, x: Value) -> Value:
        return function(c, x) if c.flag("channels_last") else in_channels_first(function)(c, x)

    return unary(pooled)


def _softmax(c: NodeContext, x: Value) -> Value:
    flattened = c.integer("opset") < 13
    return reductions.over_lines(c, x, reductions.softmax, c.axis(x, -1), flattened)


OPERATORS: dict[str, Converter] = {
    "QLinearConv": qlinear_conv,
    "QLinearMatMul": qlinear_matmul,
    "com.microsoft.QGemm": qgemm,
    "com.microsoft.QLinearAdd": binary(ops.Add()),
    "com.microsoft.QLinearAveragePool": pool(average_pool),
    "com.microsoft.QLinearConcat": qlinear_concat,
    "com.microsoft.QLinearGlobalAveragePool": pool(over_image(reductions.average)),
    "com.microsoft.QLinearLeakyRelu": unary(elementwise.activation("LeakyRelu")),
    "com.microsoft.QLinearMul": binary(ops.Mul()),
    "com.microsoft.QLinearSigmoid": unary(elementwise.direct(ops.Sigmoid)),
    "com.microsoft.QLinearSoftmax": unary(_softmax),
    "com.microsoft.QLinearWhere": qlinear_where,
}
