"""Convolutions. The file's images and filters are channels-first, and the IR's channels-last."""

import math
from dataclasses import replace

from nnweave import compose, ops
from nnweave.ir import Dim, Shape, Value, maximum, require, require_equal
from nnweave.ops import require_shape, span
from nnweave_onnx.context import Converter, NodeContext, require_rank, require_rank_within
from nnweave_onnx.operators.activations import named_activation
from nnweave_onnx.operators.windows import auto_pad, declared_window, per_axis, read_window


def filter_taps(c: NodeContext, x: Value, w: Value) -> Shape:
    require_rank_within(x, "the image", least=3)
    require_rank(w, x.rank, "the filter")
    return require_shape(w.shape[2:], c.integers("kernel_shape", ()) or w.shape[2:], "the window")


def conv(c: NodeContext, x: Value, w: Value, bias: Value | None = None) -> Value:
    taps = filter_taps(c, x, w)
    x, w = compose.channels_last(c.b, x), compose.channels_last(c.b, w)
    y = compose.conv(c.b, x, w, bias, read_window(c, x, taps), c.integer("group", 1))
    return compose.channels_first(c.b, y)


def fused_conv(
    c: NodeContext, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    y = c.add_optional(conv(c, x, w, bias), residual)
    name = c.text("activation", "")
    parameters = c.reals("activation_params", ())
    return named_activation(name, parameters)(c.b, y) if name else y


def conv_transpose(c: NodeContext, x: Value, w: Value, bias: Value | None = None) -> Value:
    taps = filter_taps(c, x, w)
    groups = c.integer("group", 1)
    require(groups > 0, f"group must be positive, but is {groups}")
    inputs = w.shape[0] // groups
    outputs = w.shape[1]
    grouped = compose.move_axis(c.b, c.reshape(w, groups, inputs, outputs, *taps), 1, -1)
    w = c.reshape(grouped, groups * outputs, *taps, inputs)
    window = _transposed_window(c, x.shape[2:], taps)
    y = compose.conv_transpose(c.b, compose.channels_last(c.b, x), w, bias, window, groups)
    return compose.channels_first(c.b, y)


def _transposed_window(c: NodeContext, sizes: Shape, taps: Shape) -> compose.Window:
    count = len(taps)
    window = declared_window(c, count)
    mode = auto_pad(c)
    extras = per_axis(c, "output_padding", count, default=0, least=0)
    wanted: Shape = c.integers("output_shape", ())[-count:]
    if not wanted and mode.startswith("SAME"):
        wanted = tuple(size * stride for size, stride in zip(sizes, window.strides, strict=True))
    require(len(wanted) in (0, count), f"output_shape must have {count} sizes")
    pads: list[tuple[Dim, Dim]] = []
    for axis, extra in enumerate(extras):
        before, after = window.pads[axis] if mode == "NOTSET" else (0, 0)
        if wanted:
            reach = span(taps[axis], window.dilations[axis])
            total = (sizes[axis] - 1) * window.strides[axis] + reach + extra - wanted[axis]
            # An output longer than the full result grows at its end.
            excess = maximum(total, 0)
            before = excess // 2 if mode == "SAME_UPPER" else (excess + 1) // 2
            after = total - before
        pads.append((before, after - extra))
    return compose.Window(window.strides, window.dilations, pads)


def columns_to_image(
    c: NodeContext, columns: Value, image_shape: Value, block_shape: Value
) -> Value:
    """A transposed convolution in which each of a channel's columns feeds one tap."""
    require_rank(columns, 3, "the input")
    sizes = c.b.dims(image_shape)
    taps = c.known_integers(block_shape, "block_shape")
    require_equal(len(sizes), len(taps), "the length of image_shape")
    window = declared_window(c, len(taps))
    area = math.prod(taps)
    counts, pads = [], []
    for axis, (before, after) in enumerate(window.pads):
        room = sizes[axis] + before + after - span(taps[axis], window.dilations[axis])
        counts.append(room // window.strides[axis] + 1)
        pads.append((before, after - room % window.strides[axis]))
    batch = columns.shape[0]
    channels = columns.shape[1] // area
    blocks = compose.channels_last(c.b, c.reshape(columns, batch * channels, area, *counts))
    identity = c.apply(ops.Equal(), c.positions((area, area), 0), c.positions((area, area), 1))
    w = c.reshape(c.cast(identity, columns.dtype), 1, *taps, area)
    image = compose.conv_transpose(c.b, blocks, w, None, replace(window, pads=pads))
    return c.reshape(image, batch, channels, *sizes)


OPERATORS: dict[str, Converter] = {
    "Col2Im": columns_to_image,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "com.microsoft.FusedConv": fused_conv,
}
