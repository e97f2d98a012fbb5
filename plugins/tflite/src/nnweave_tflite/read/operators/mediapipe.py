"""MediaPipe's custom operators, whose options are the C structs of the builtins they resemble."""

import struct

from nnweave import compose, ops
from nnweave.ir import Value, float32, maximum, require
from nnweave_tflite.format.flat import Record
from nnweave_tflite.read.call import OperatorCall, Reader, require_rank
from nnweave_tflite.read.operators.spatial import convolve_transposed

_SAME = 1
_STRIDES = ("stride_w", "stride_h")


def _options(call: OperatorCall, *names: str) -> Record:
    """The padding, and the positive numbers that follow it."""
    raw = call.operation.custom_options
    layout = struct.Struct(f"<{1 + len(names)}i")
    require(raw.size >= layout.size, f"its options must have {layout.size} bytes, not {raw.size}")
    padding, *numbers = layout.unpack_from(raw.data)
    options = dict(zip(names, numbers, strict=True))
    require(min(numbers) > 0, f"its options must be positive, but are {options}")
    return options | {"padding": "SAME" if padding == _SAME else "VALID"}


def transpose_conv_bias(call: OperatorCall, x: Value, w: Value, bias: Value) -> Value:
    require_rank(x, 4, "the image")
    require_rank(w, 4, "the filter")
    options = _options(call, *_STRIDES)
    strides = (options["stride_h"], options["stride_w"])
    sizes = []
    for old, taps, stride in zip(x.shape[1:3], w.shape[1:3], strides, strict=True):
        cropped = maximum(taps - (old - 1) % stride - 1, 0) if options["padding"] == "SAME" else 0
        sizes.append((old - 1) * stride + taps - cropped)
    return convolve_transposed(call, options, sizes, x, w, bias)


def _tile(call: OperatorCall, x: Value) -> tuple[int, int]:
    """The window of a pool whose windows neither overlap nor leave gaps."""
    require(x.rank == 4 and x.dtype == float32, f"the input must be a float32 image, but is {x}")
    options = _options(call, *_STRIDES, "width", "height")
    tile = options["height"], options["width"]
    require(tile == (options["stride_h"], options["stride_w"]), "its window must be its strides")
    return tile


def max_pool_with_positions(call: OperatorCall, x: Value) -> list[Value]:
    """Positions count within each window, row by row, and are held as floats."""
    b = call.b
    height, width = _tile(call, x)
    batch, channels = x.shape[0], x.shape[3]
    rows, columns = x.shape[1] // height, x.shape[2] // width
    tiles = b.add(ops.Reshape((batch, rows, height, columns, width, channels)), x)
    windows = b.add(ops.Transpose((0, 1, 3, 2, 4, 5)), tiles)
    windows = b.add(ops.Reshape((batch, rows, columns, height * width, channels)), windows)
    positions = compose.cast(b, b.add(ops.ArgMax(3), windows), float32)
    maxima = b.add(ops.MaxPool2D((height, width), strides=(height, width)), x)
    return [maxima, compose.squeeze(b, positions, [3])]


def max_unpool(call: OperatorCall, x: Value, positions: Value) -> Value:
    b = call.b
    height, width = _tile(call, x)
    require(positions.type == x.type, f"the positions {positions} do not fit {x}")
    batch, rows, columns, channels = x.shape
    x, positions = (compose.unsqueeze(b, value, [2, 4]) for value in (x, positions))
    places = b.add(ops.Reshape((height, 1, width, 1)), b.add(ops.Iota(height * width, float32)))
    is_place = b.add(ops.Equal(), b.add(ops.Floor(), positions), places)
    tiles = call.apply(ops.Where(), is_place, x, 0)
    return b.add(ops.Reshape((batch, rows * height, columns * width, channels)), tiles)


READERS: dict[str, Reader] = {
    "Convolution2DTransposeBias": transpose_conv_bias,
    "MaxPoolingWithArgmax2D": max_pool_with_positions,
    "MaxUnpooling2D": max_unpool,
}
