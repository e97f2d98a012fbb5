"""Convolutions. The file's images and filters are channels-first, and the IR's channels-last."""

import math

from nnweave import compose, ops
from nnweave.ir import Dim, Shape, Value, ceil_div, maximum, require, require_equal
from nnweave.ops import require_shape, span
from nnweave_onnx.context import Converter, NodeContext, require_rank, require_rank_within
from nnweave_onnx.operators.activations import named_activation
from nnweave_onnx.operators.windows import auto_pad, declared_window, per_axis, read_window

FEW_PIECES = 4
"""An overlap-add whose windows have up to so many pieces adds them one by one."""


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
    require_rank(columns, 3, "the input")
    sizes = c.b.dims(image_shape)
    taps = c.known_integers(block_shape, "block_shape")
    require_equal(len(sizes), len(taps), "the length of image_shape")
    require(min(taps, default=0) > 0, f"block_shape must be positive, but is {taps}")
    window, rank = declared_window(c, len(taps)), len(taps)
    counts = [
        (size + sum(window.pads[a]) - span(taps[a], window.dilations[a])) // window.strides[a] + 1
        for a, size in enumerate(sizes)
    ]
    batch, channels = columns.shape[0], columns.shape[1] // math.prod(taps)
    x = c.reshape(columns, batch * channels, *taps, *counts)
    x = c.transpose(x, 0, *(1 + axis + side * rank for axis in range(rank) for side in (0, 1)))
    for axis, size in enumerate(sizes):
        x = _overlap_add(c, x, window.strides[axis], window.dilations[axis])
        before, _ = window.pads[axis]
        x = compose.pad_axis(c.b, x, 1, -before, before + size - x.shape[1])
        x = c.reshape(x, x.shape[0] * size, *x.shape[2:])
    return c.reshape(x, batch, channels, *sizes)


def _overlap_add(c: NodeContext, x: Value, stride: int, dilation: int) -> Value:
    """From `[lines, taps, windows, ...]` to `[lines, positions, ...]`.

    Windows are cut into pieces of one stride. Read with rows that are one shorter than they were
    written, each piece moves on by its own number, and those that overlap lie in one column.
    """
    lines, taps, count, *rest = x.shape
    pieces = ceil_div(taps * dilation, stride)
    x = compose.pad_axis(c.b, c.reshape(x, lines, taps, 1, count, *rest), 2, 0, dilation - 1)
    x = c.reshape(x, lines, taps * dilation, count, *rest)
    x = compose.pad_axis(c.b, x, 1, 0, pieces * stride - taps * dilation)
    x = compose.move_axis(c.b, c.reshape(x, lines, pieces, stride, count, *rest), 2, 3)
    length = (count + pieces - 1) * stride
    if isinstance(pieces, int) and pieces <= FEW_PIECES:
        return c.reshape(_add_in_turn(c, x), lines, length, *rest)
    x = c.reshape(
        compose.pad_axis(c.b, x, 2, 0, pieces), lines, pieces * (count + pieces) * stride, *rest
    )
    x = c.reshape(compose.narrow(c.b, x, 1, 0, pieces * length), lines, pieces, length, *rest)
    return compose.reduce(c.b, ops.ReduceSum, x, [1], keepdims=False)


def _add_in_turn(c: NodeContext, x: Value) -> Value:
    """Adds each piece where it belongs, which spares the padded copy that skewing needs."""
    _, pieces, count, *_ = x.shape
    assert isinstance(pieces, int)
    total = compose.narrow(c.b, x, 1, 0, 1)
    for number in range(1, pieces):
        piece = compose.narrow(c.b, x, 1, number, 1)
        done, growing = (
            compose.narrow(c.b, total, 2, *run) for run in ((0, number), (number, count - 1))
        )
        over, beyond = (
            compose.narrow(c.b, piece, 2, *run) for run in ((0, count - 1), (count - 1, 1))
        )
        total = compose.concat(c.b, [done, c.b.add(ops.Add(), growing, over), beyond], 2)
    return total


OPERATORS: dict[str, Converter] = {
    "Col2Im": columns_to_image,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "com.microsoft.FusedConv": fused_conv,
}
