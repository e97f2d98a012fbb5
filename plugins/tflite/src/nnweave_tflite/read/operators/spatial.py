"""Convolutions, pools and resizing."""

from collections.abc import Sequence
from typing import Any, Literal

from nnweave import compose, ops
from nnweave.ir import Dim, Value, require
from nnweave.ops import same_pads, span
from nnweave_tflite.read.call import OperatorCall, Reader, fixed, in_float, require_rank
from nnweave_tflite.read.operators.products import bias_for, result_type, signed_weights
from nnweave_tflite.rows import resize_operator


def _steps(options: dict[str, Any], axes: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    strides = tuple(options[f"stride_{axis}"] for axis in axes)
    dilations = tuple(options.get(f"dilation_{axis}", 1) for axis in axes)
    require(
        min(*strides, *dilations) > 0,
        f"strides and dilations must be positive, but are {strides} and {dilations}",
    )
    return strides, dilations


def _window(call: OperatorCall, x: Value, taps: Sequence[Dim]) -> compose.Window:
    require_rank(x, len(taps) + 2, "the image")
    strides, dilations = _steps(call.operation.options, "dhw"[-len(taps) :])
    pads = tuple(
        same_pads(*axis) if call["padding"] == "SAME" else (0, 0)
        for axis in zip(x.shape[1:-1], taps, strides, dilations, strict=True)
    )
    return compose.Window(strides, dilations, pads)


def _convolve(call: OperatorCall, x: Value, w: Value, bias: Value | None) -> Value:
    """`w` is `[output channels, *taps, input channels of a group]`."""
    window = _window(call, x, w.shape[1:-1])
    require(w.shape[-1] != 0, f"the filter {w} has no input channels")
    groups = 1 if x.shape[-1] == w.shape[-1] else max(fixed(x.shape[-1] // w.shape[-1]), 1)
    w = signed_weights(call, x, w)
    bias = bias_for(call, x, bias)
    return call.activated(compose.conv(call.b, x, w, bias, window, groups, **result_type(call, x)))


def conv_2d(call: OperatorCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    require_rank(w, 4, "the filter")
    return _convolve(call, x, w, bias)


def depthwise_conv_2d(call: OperatorCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    require(w.rank == 4 and w.shape[0] == 1, f"the filter must be [1, h, w, channels], not {w}")
    return _convolve(call, x, call.apply(ops.Transpose((3, 1, 2, 0)), w), bias)


def conv_3d(call: OperatorCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    return _convolve(call, x, call.apply(ops.Transpose((4, 0, 1, 2, 3)), w), bias)


def convolve_transposed(
    call: OperatorCall,
    options: dict[str, Any],
    sizes: Sequence[Dim],
    x: Value,
    w: Value,
    bias: Value | None,
) -> Value:
    """The transpose of the convolution that would take an image of `sizes` to `x`."""
    strides, dilations = _steps(options, "dhw"[-len(sizes) :])
    pads = []
    for old, new, taps, stride, dilation in zip(
        x.shape[1:-1], sizes, w.shape[1:-1], strides, dilations, strict=True
    ):
        before = same_pads(new, taps, stride, dilation)[0] if options["padding"] == "SAME" else 0
        pads.append((before, (old - 1) * stride + span(taps, dilation) - before - new))
    window = compose.Window(strides, dilations, tuple(pads))
    w = signed_weights(call, x, w)
    bias = bias_for(call, x, bias)
    y = compose.conv_transpose(call.b, x, w, bias, window, **result_type(call, x))
    return call.activated(y)


def transpose_conv(
    call: OperatorCall, shape: Value, w: Value, x: Value, bias: Value | None = None
) -> Value:
    require_rank(x, 4, "the image")
    require_rank(w, 4, "the filter")
    sizes = call.dims(shape, 4, "the output's shape")[1:-1]
    return convolve_transposed(call, call.operation.options, sizes, x, w, bias)


def conv_3d_transpose(
    call: OperatorCall, shape: Value, w: Value, x: Value, bias: Value | None = None
) -> Value:
    require_rank(x, 5, "the image")
    sizes = call.dims(shape, 5, "the output's shape")[1:-1]
    w = call.apply(ops.Transpose((3, 0, 1, 2, 4)), w)
    return convolve_transposed(call, call.operation.options, sizes, x, w, bias)


def max_pool(call: OperatorCall, x: Value) -> Value:
    taps = call["filter_height"], call["filter_width"]
    return call.activated(compose.max_pool(call.b, x, taps, _window(call, x, taps)))


def _average(call: OperatorCall, x: Value) -> Value:
    taps = call["filter_height"], call["filter_width"]
    quant = call.quant if x.quant else None
    return compose.average_pool(call.b, x, taps, _window(call, x, taps), quant=quant)


def average_pool(call: OperatorCall, x: Value) -> Value:
    return call.activated(_average(call, x))


def l2_pool(call: OperatorCall, x: Value) -> Value:
    return call.activated(call.apply(ops.Sqrt(), _average(call, call.apply(ops.Mul(), x, x))))


def resize(mode: Literal["nearest", "linear"]) -> Reader:
    def read(call: OperatorCall, x: Value, size: Value) -> Value:
        height, width = call.dims(size, 2, "the size")
        corners, centres = call["align_corners"], call["half_pixel_centers"]
        require(not (corners and centres), "align_corners and half_pixel_centers are both set")
        return call.apply(resize_operator((height, width), mode, corners, centres), x)

    return read


READERS: dict[str, Reader] = {
    "AVERAGE_POOL_2D": average_pool,
    "CONV_2D": conv_2d,
    "CONV_3D": conv_3d,
    "CONV_3D_TRANSPOSE": conv_3d_transpose,
    "DEPTHWISE_CONV_2D": depthwise_conv_2d,
    "L2_POOL_2D": in_float(l2_pool),
    "MAX_POOL_2D": max_pool,
    "RESIZE_BILINEAR": resize("linear"),
    "RESIZE_NEAREST_NEIGHBOR": resize("nearest"),
    "TRANSPOSE_CONV": transpose_conv,
}
