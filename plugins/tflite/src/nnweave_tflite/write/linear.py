"""Rules for convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Operator, Quantization, TensorType, Value, int8, int16, int64, uint8
from nnweave.ops import NO_PADS, same_pads, span
from nnweave_tflite.write.kernels import least_version
from nnweave_tflite.write.lowering import (
    Lowering,
    Rule,
    demand,
    is_dequantized_constant,
    is_native,
    numbers,
)
from nnweave_tflite.write.widening import bias_scales
from nnweave_tflite.write.windows import padding_of, window_options

_MATMUL_RANK = 5
_MAX_STEPS = 1e20
"""A bias that is counted in steps of its weights must stay far within float32."""


def _demand_integer_kernel(x: Value, weights: Value, y: TensorType) -> None:
    """uint8 goes with uint8 weights of one scale; all else with symmetric int8 weights."""
    if not (quant := weights.quant):
        return
    demand(not x.quant or (y.quant and y.dtype == x.dtype), f"{x.type} cannot give {y}")
    if x.dtype == uint8:
        fits = weights.dtype == uint8 and quant.axis is None
    else:
        fits = weights.dtype == int8 and not any(quant.zero_points)
    demand(fits and weights.data is not None, f"{x.type} cannot go with the weights {weights.type}")
    # The dynamic-range kernels negate weights, which overflows at -128.
    demand(x.quant or not np.any(weights.data == -128), "the weights must be over -128")


def _quantized_bias(w: Lowering, x: Value, weights: Value, bias: Value) -> Value:
    if not x.quant:
        return bias
    scales = np.maximum(bias_scales(x, weights), np.finfo(np.float32).tiny)
    return w.add(ops.Reinterpret(bias.dtype, Quantization.of(scales, 0, 0)), bias)


def _by_channel(w: Lowering, weights: Value) -> Value:
    """The int8 convolution kernels want a scale for each output channel."""
    if not weights.quant or weights.dtype != int8:
        return weights
    scales = np.broadcast_to(weights.quant.scales, numbers(weights.shape[:1]))
    return Value(replace(weights.type, quant=Quantization.of(scales, 0, 0)), weights.data)


def fully_connected(
    w: Lowering, op: ops.FullyConnected, y: TensorType, x: Value, weights: Value, bias: Value
) -> Value:
    _demand_integer_kernel(x, weights, y)
    is_dynamic = bool(weights.quant and not x.quant)
    by_channel = bool(weights.quant and weights.quant.axis is not None)
    version = least_version({5: x.rank != 2, 9: is_dynamic, 12: is_dynamic and by_channel})
    return w.native(
        "FULLY_CONNECTED",
        y,
        x,
        weights,
        _quantized_bias(w, x, weights, bias),
        version=version,
        keep_num_dims=x.rank != 2,
        asymmetric_quantize_inputs=is_dynamic,
    )


def conv(
    w: Lowering, op: ops.Conv2D, y: TensorType, x: Value, weights: Value, bias: Value
) -> Value:
    _demand_integer_kernel(x, weights, y)
    x, padding = padding_of(w, op, x, weights.shape[1:3])
    weights = _by_channel(w, weights)
    bias = _quantized_bias(w, x, weights, bias)
    is_dynamic = bool(weights.quant and not x.quant)
    options: dict[str, Any] = window_options(op, padding)
    options["dilation_h"], options["dilation_w"] = op.dilations
    if op.groups > 1 and weights.shape[3] == 1:
        options["depth_multiplier"] = weights.shape[0] // op.groups
        weights = w.add(ops.Transpose((3, 1, 2, 0)), weights)
        version = least_version({2: op.dilations != (1, 1), 6: is_dynamic})
        return w.native("DEPTHWISE_CONV_2D", y, x, weights, bias, version=version, **options)
    demand(op.groups == 1 or x.dtype != uint8, "uint8 convolutions have no groups")
    version = least_version({5: is_dynamic, 6: op.groups > 1})
    return w.native("CONV_2D", y, x, weights, bias, version=version, **options)


def conv_transpose(
    w: Lowering, op: ops.ConvTranspose2D, y: TensorType, x: Value, weights: Value, bias: Value
) -> Value:
    _demand_integer_kernel(x, weights, y)
    demand(x.quant or not weights.quant, "TRANSPOSE_CONV has no dynamic-range form")
    if op.groups > 1 or op.dilations != (1, 1) or min(numbers(sum(op.pads, ()))) < 0:
        return _as_convolution(w, op, x, weights, bias)
    is_same = all(
        new == old * stride and pads == same_pads(new, taps, stride)
        for old, new, taps, stride, pads in zip(
            x.shape[1:3], y.shape[1:3], weights.shape[1:3], op.strides, op.pads, strict=True
        )
    )
    crops = NO_PADS if is_same else op.pads
    sizes = (
        size + before + after for size, (before, after) in zip(y.shape[1:3], crops, strict=True)
    )
    whole = y.with_shape((y.shape[0], *sizes, y.shape[3]))
    weights = _by_channel(w, weights)
    inputs = w.ints(whole.shape), weights, x, _quantized_bias(w, x, weights, bias)
    options = window_options(op, "SAME" if is_same else "VALID")
    (result,) = w.native_all("TRANSPOSE_CONV", [whole], inputs, x.type, options)
    return compose.pad(w, result, [(0, 0), *((-a, -b) for a, b in crops), (0, 0)])


def _as_convolution(
    w: Lowering, op: ops.ConvTranspose2D, x: Value, weights: Value, bias: Value
) -> Value:
    """Put zeros between the pixels, and correlate with the filter turned round."""
    pads = []
    for axis, stride, dilation, (before, after) in zip(
        (1, 2), op.strides, op.dilations, op.pads, strict=True
    ):
        gaps = [(0, stride - 1 if other == axis + 1 else 0) for other in range(5)]
        shape = [dim * stride if other == axis else dim for other, dim in enumerate(x.shape)]
        x = compose.reshape(w, compose.pad(w, compose.unsqueeze(w, x, [axis + 1]), gaps), shape)
        reach = span(weights.shape[axis], dilation)
        pads.append((reach - 1 - before, reach - stride - after))
    if weights.data is None:
        weights = compose.flip(w, weights, (1, 2))
    else:
        weights = Value(weights.type, weights.data[:, ::-1, ::-1])
    plain = ops.Conv2D(dilations=op.dilations, groups=op.groups, quant=op.quant, dtype=op.dtype)
    return w.add(plain, compose.pad(w, x, [(0, 0), *pads, (0, 0)]), weights, bias)


def _in_one_width(
    w: Lowering, op: ops.Weighted, y: TensorType, x: Value, *operands: Value
) -> Value:
    """No kernel changes between 8 and 16 bits, so the layer computes in 16."""
    weights, bias = operands
    assert x.quant and y.quant
    if x.dtype == int8:
        x = w.add(ops.Quantize(int16, Quantization.of(x.quant.scale)), x)
        return w.add(replace(op, dtype=None), x, weights, compose.cast(w, bias, int64))
    fine = Quantization.of(y.quant.scale / 128)
    result = w.add(replace(op, quant=fine, dtype=None), x, weights, bias)
    return w.add(ops.Quantize(y.dtype, y.quant), result)


def _scaling_results(
    rule: Rule, w: Lowering, op: ops.Weighted, y: TensorType, x: Value, weights: Value, bias: Value
) -> Value | Sequence[Value]:
    """Move the scales of per-channel dequantized weights to the result's channels.

    LiteRT packs the DEQUANTIZE of a constant once, but would compute a product of it in each run.
    """
    if y.quant and {x.dtype, y.dtype} == {int8, int16}:
        return _in_one_width(w, op, y, x, weights, bias)
    if is_native(weights, "MUL") and is_dequantized_constant(weights.operands[0]):
        steps, scales = weights.operands
        if scales.data is not None and scales.shape == (steps.shape[0], *[1] * (steps.rank - 1)):
            factors = scales.data.ravel()
            if bias.data is not None and np.all(np.abs(bias.data) < _MAX_STEPS * factors):
                sums = w.add(op, x, steps, w.constant(bias.data / factors, bias.dtype))
                return w.add(ops.Mul(), sums, w.constant(factors))
            sums = w.add(op, x, steps, w.constant(np.zeros(factors.size), bias.dtype))
            return w.add(ops.Add(), w.add(ops.Mul(), sums, w.constant(factors)), bias)
    return rule(w, op, y, x, weights, bias)


def matmul(w: Lowering, op: ops.MatMul, y: TensorType, a: Value, b: Value) -> Value:
    demand(a.dtype == b.dtype == y.dtype, f"BATCH_MATMUL cannot give {y} from {a.type}")
    if y.rank <= _MATMUL_RANK:
        return w.native("BATCH_MATMUL", y, a, b)
    whole = (compose.expand(w, x, y.shape[:-2] + x.shape[-2:]) for x in (a, b))
    stacks = (compose.reshape(w, x, (-1, *x.shape[-2:])) for x in whole)
    return compose.reshape(w, w.add(op, *stacks), y.shape)


RULES: dict[type[Operator], Rule] = {
    ops.Conv2D: partial(_scaling_results, conv),
    ops.ConvTranspose2D: partial(_scaling_results, conv_transpose),
    ops.FullyConnected: partial(_scaling_results, fully_connected),
    ops.MatMul: matmul,
}
