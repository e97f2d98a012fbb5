"""Operators that read an image at positions that are data."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Dim, Value, index_dtype, maximum, product, require, require_equal
from nnweave.ops import NO_PADS, require_shape, span
from nnweave_onnx.context import Converter, NodeContext, require_rank, require_rank_within
from nnweave_onnx.operators.convolutions import filter_taps
from nnweave_onnx.operators.windows import declared_window

_Taps: TypeAlias = list[tuple[Value, Value]]
"""Along one axis: whole-number positions, held in floats, with their weights."""

_CUBIC_A = -0.75
_FEW_CHANNELS = (1, 2, 3, 4)
_REGION_SHIFTS = {"half_pixel": 0.5, "output_half_pixel": 0}
_SAMPLE_AXES = (2, 4)  # of RoiAlign's [regions, bins, samples, bins, samples]


def _number(c: NodeContext, dim: Dim, like: Value) -> Value:
    return c.cast(c.b.from_dims(dim), like.dtype)


def _clamped(c: NodeContext, x: Value, high: Value) -> Value:
    return c.apply(ops.Minimum(), c.apply(ops.Maximum(), x, 0), high)


def _nearest(c: NodeContext, position: Value) -> _Taps:
    return [(c.apply(ops.Round(), position), compose.scalar(c.b, 1, position))]


def _linear(c: NodeContext, position: Value) -> _Taps:
    low = c.apply(ops.Floor(), position)
    share = c.sub(position, low)
    return [(low, c.sub(1, share)), (c.add(low, 1), share)]


def _cubic(c: NodeContext, position: Value) -> _Taps:
    """Keys' kernel: one polynomial of the distance for the two near taps, another for the far."""
    a = _CUBIC_A
    near, far = (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a)
    low = c.apply(ops.Floor(), position)
    taps = []
    for offset, (first, *rest) in zip((-1, 0, 1, 2), (far, near, near, far), strict=True):
        index = c.add(low, offset)
        distance = c.apply(ops.Abs(), c.sub(position, index))
        weight = compose.scalar(c.b, first, position)
        for coefficient in rest:
            weight = c.add(c.mul(weight, distance), coefficient)
        taps.append((index, weight))
    return taps


def _zero_outside(c: NodeContext, taps: _Taps, last: Value) -> _Taps:
    return [
        (index, c.where(c.apply(ops.Equal(), index, _clamped(c, index, last)), weight, 0))
        for index, weight in taps
    ]


def _corners(
    c: NodeContext, x: Value, images: Value, axes: Sequence[_Taps], planar: bool = False
) -> Iterator[Value]:
    """Each weighted pixel of channels-first `x` that the samples read.

    Its channels are on the last axis or, if `planar`, the first.
    """
    count, channels = x.shape[0] * product(x.shape[2:]), x.shape[1]
    moved = compose.move_axis(c.b, x, 1, 0 if planar else -1)
    pixels = c.reshape(moved, *((channels, count) if planar else (count, channels)))
    for corner in itertools.product(*axes):
        flat = images
        for (index, _), size in zip(corner, x.shape[2:], strict=True):
            inside = _clamped(c, c.cast(index, flat.dtype), _number(c, size - 1, flat))
            flat = c.add(c.mul(flat, _number(c, size, flat)), inside)
        weight = reduce(c.mul, (weight for _, weight in corner))
        weight = weight if planar else compose.unsqueeze(c.b, weight, [-1])
        yield c.mul(c.apply(ops.Gather(int(planar)), pixels, flat), weight)


def _grid_taps(c: NodeContext, unit: Value, size: Dim) -> _Taps:
    kernel = c.choice("mode", _KERNELS, "linear")
    padding = c.keyword("padding_mode", "zeros", "border", "reflection")
    aligned = c.flag("align_corners")
    margin = 0 if aligned else 0.5
    extent = _number(c, size - 1 if aligned else size, unit)
    last = _number(c, size - 1, unit)

    def fold_in(position: Value) -> Value:
        if padding == "reflection":
            period = c.apply(ops.Maximum(), c.mul(extent, 2), 1)
            phase = c.apply(ops.Rem(), c.apply(ops.Abs(), c.add(position, margin)), period)
            position = c.sub(c.apply(ops.Minimum(), phase, c.sub(period, phase)), margin)
        return position if padding == "zeros" else _clamped(c, position, last)

    position = c.sub(c.mul(c.div(c.add(unit, 1), 2), extent), margin)
    if kernel is _cubic:
        taps = [(fold_in(index), weight) for index, weight in _cubic(c, position)]
    else:
        taps = kernel(c, fold_in(position))
    return _zero_outside(c, taps, last)


def grid_sample(c: NodeContext, x: Value, grid: Value) -> Value:
    require_rank_within(x, "the image", least=3, most=5)
    require_rank(grid, x.rank, "the grid")
    require_equal(grid.shape[0], x.shape[0], "the grid's batch")
    require_equal(grid.shape[-1], x.rank - 2, "the size of the grid's last axis")
    axes = [
        _grid_taps(c, compose.take(c.b, grid, -1, -1 - axis), size)
        for axis, size in enumerate(x.shape[2:])
    ]
    images = c.cast(c.positions(grid.shape[:-1], 0), index_dtype(x.type.size))
    planar = x.shape[1] in _FEW_CHANNELS
    y = reduce(c.add, _corners(c, c.cast(x, grid.dtype), images, axes, planar))
    return compose.move_axis(c.b, c.cast(y, x.dtype), 0 if planar else -1, 1)


def affine_grid(c: NodeContext, theta: Value, size: Value) -> Value:
    """The standard's own definition squeezes away a batch of 1."""
    shape = c.b.dims(size)
    require(len(shape) in (4, 5), f"the size must have 4 or 5 numbers, but is {size}")
    batch, _, *sizes = shape
    require_shape(theta.shape, (batch, len(sizes), len(sizes) + 1), "theta")
    grid = (batch, *sizes, len(sizes))
    columns = c.reshape(theta, batch, *[1] * len(sizes), *theta.shape[1:])
    *factors, result = compose.unstack(c.b, columns, -1)
    for axis, factor in enumerate(reversed(factors), 1):  # the first column is for the last axis
        last = grid[axis] - 1
        extent = maximum(last, 1) if c.flag("align_corners") else grid[axis]
        centred = c.sub(c.mul(c.positions(grid, axis), 2), c.b.from_dims(last))
        unit = c.div(c.cast(centred, theta.dtype), _number(c, extent, theta))
        result = c.add(result, c.mul(factor, unit))
    return result


def _region_taps(
    c: NodeContext, start: Value, end: Value, bins: int, size: Dim, axis: int
) -> tuple[_Taps, Value, Value]:
    """Taps on `axis` and the next of `[regions, bins, samples, bins, samples]`.

    Also which samples exist, and how many each region's bins have.
    """
    default = "output_half_pixel" if c.opset < 16 else "half_pixel"
    shift = c.choice("coordinate_transformation_mode", _REGION_SHIFTS, default)
    start, end = (c.sub(c.mul(x, c.real("spatial_scale", 1.0)), shift) for x in (start, end))
    length = c.sub(end, start)
    pitch = c.div(length if shift else c.apply(ops.Maximum(), length, 1), bins)
    most: Dim = c.integer("sampling_ratio", 0)
    count = _number(c, most, pitch)
    if most == 0:
        count = c.apply(ops.Ceil(), pitch)
        greatest = compose.reduce(c.b, ops.ReduceMax, c.cast(count, np.int64), None)
        most = maximum(c.dim(greatest, "the number of samples"), 1)
    bin_, sample = (
        c.cast(c.along(c.b.add(ops.Iota(n)), axis + i, 5), pitch.dtype)
        for i, n in enumerate((bins, most))
    )
    exists = c.less(sample, count)
    count = c.apply(ops.Maximum(), count, 1)
    within_bin = c.div(c.mul(c.add(sample, 0.5), pitch), count)
    position = c.add(c.add(start, c.mul(bin_, pitch)), within_bin)
    outside = c.apply(ops.Or(), c.less(position, -1), c.less(_number(c, size, pitch), position))
    taps = _linear(c, _clamped(c, position, _number(c, size - 1, pitch)))
    return [(index, c.where(outside, 0, weight)) for index, weight in taps], exists, count


def roi_align(c: NodeContext, x: Value, regions: Value, images: Value) -> Value:
    require_rank(x, 4, "the image")
    require_rank(regions, 2, "the regions")
    require(c.integer("sampling_ratio", 0) >= 0, "sampling_ratio must not be negative")
    height, width = c.integer("output_height", 1), c.integer("output_width", 1)
    require(min(height, width) > 0, f"the output's size must be positive, but is {height}x{width}")
    left, top, right, bottom = (
        c.reshape(e, e.shape[0], 1, 1, 1, 1) for e in compose.split(c.b, regions, 1, 4)
    )
    rows, has_row, row_count = _region_taps(c, top, bottom, height, x.shape[2], axis=1)
    columns, has_column, column_count = _region_taps(c, left, right, width, x.shape[3], axis=3)
    exists = compose.with_rank(c.b, c.apply(ops.And(), has_row, has_column), 5)
    exists = compose.unsqueeze(c.b, exists, [-1])
    corners = _corners(c, x, c.along(c.cast(images, np.int64), 0, 5), [rows, columns])
    if c.keyword("mode", "avg", "max") == "max":  # of the weighted corners, as the standard has it
        greatest = reduce(partial(c.apply, ops.Maximum()), corners)
        peaks = compose.reduce(c.b, ops.ReduceMax, c.where(exists, greatest, -np.inf), _SAMPLE_AXES)
        pooled = c.where(compose.reduce(c.b, ops.ReduceMax, exists, _SAMPLE_AXES), peaks, 0)
    else:
        samples = c.where(exists, reduce(c.add, corners), 0)
        sums = compose.reduce(c.b, ops.ReduceSum, samples, _SAMPLE_AXES)
        pooled = c.div(sums, compose.unsqueeze(c.b, c.mul(row_count, column_count), [-1]))
    return compose.channels_first(c.b, compose.squeeze(c.b, pooled, _SAMPLE_AXES))


def deform_conv(
    c: NodeContext,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """Samples each tap into a channel of its own, and convolves those with a filter of one tap."""
    require_rank(x, 4, "the image")
    taps = filter_taps(c, x, w)
    window = declared_window(c, 2)
    batch, channels = x.shape[:2]
    parts = c.integer("offset_group", 1)
    sizes = [
        (x.shape[2 + i] + sum(window.pads[i]) - span(taps[i], window.dilations[i])) // stride + 1
        for i, stride in enumerate(window.strides)
    ]
    grid = (batch * parts, *taps, *sizes)
    offsets = c.reshape(offsets, *grid[:3], 2, *sizes)
    axes = []
    for i, size in enumerate(x.shape[2:]):
        tap = c.mul(c.positions(grid, 1 + i), window.dilations[i])
        start = c.mul(c.positions(grid, 3 + i), window.strides[i])
        corner = c.sub(start, c.b.from_dims(window.pads[i][0]))
        position = c.add(compose.take(c.b, offsets, 3, i), c.cast(c.add(tap, corner), x.dtype))
        axes.append(_zero_outside(c, _linear(c, position), _number(c, size - 1, x)))
    images = c.reshape(x, grid[0], channels // parts, *x.shape[2:])
    samples = reduce(c.add, _corners(c, images, c.positions(grid, 0), axes))
    if mask is not None:
        samples = c.mul(samples, c.reshape(mask, *grid, 1))
    samples = c.reshape(samples, batch, parts, product(taps), *sizes, channels // parts)
    samples = c.transpose(samples, 0, 3, 4, 1, 5, 2)  # [batch, *sizes, parts, channels, taps]
    columns = c.reshape(samples, batch, *sizes, channels * product(taps))
    w = c.reshape(w, w.shape[0], 1, 1, product(w.shape[1:]))
    one_tap = compose.Window([1, 1], [1, 1], NO_PADS)
    y = compose.conv(c.b, columns, w, bias, one_tap, c.integer("group", 1))
    return compose.channels_first(c.b, y)


_KERNELS = {
    "nearest": _nearest,
    **dict.fromkeys(("linear", "bilinear"), _linear),
    **dict.fromkeys(("cubic", "bicubic"), _cubic),
}

OPERATORS: dict[str, Converter] = {
    "AffineGrid": affine_grid,
    "DeformConv": deform_conv,
    "GridSample": grid_sample,
    "RoiAlign": roi_align,
    "com.microsoft.GridSample": grid_sample,
}
