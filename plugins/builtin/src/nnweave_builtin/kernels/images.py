"""Pools and resampling, each done one axis at a time."""

from typing import Any

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Array, static, value_range
from nnweave_builtin.kernels.table import KernelCall, KernelTable, widened
from nnweave_builtin.kernels.window import overlaps, positions

kernels = KernelTable()


def _pool(op: ops.MaxPool2D | ops.AveragePool2D, x: Array, combine: np.ufunc, start: Any) -> Array:
    for axis, taps in enumerate(op.window):
        lines = x.swapaxes(0, 1 + axis)
        places = positions(op, axis, len(lines), taps)
        pooled = np.full((places, *lines.shape[1:]), start, x.dtype)
        for _, target, source in overlaps(op, axis, len(lines), taps, places):
            pooled[target] = combine(pooled[target], lines[source])
        x = pooled.swapaxes(0, 1 + axis)
    return x


@kernels.of(ops.MaxPool2D)
def max_pool(op: ops.MaxPool2D, call: KernelCall, x: Array) -> Array:
    return _pool(op, x, np.maximum, value_range(x.dtype)[0])


def _counted_taps(op: ops.AveragePool2D, axis: int, pixels: int) -> Array:
    before, after = static(op.counted_pads[axis])
    places = np.arange(positions(op, axis, pixels, op.window[axis]))
    starts = places * op.strides[axis] - static(op.pads[axis])[0]
    first = np.maximum(-((starts + before) // op.dilations[axis]), 0)
    last = np.minimum((pixels + after - 1 - starts) // op.dilations[axis], op.window[axis] - 1)
    return np.asarray(np.maximum(last - first + 1, 0))


@kernels.of(ops.AveragePool2D)
def average_pool(op: ops.AveragePool2D, call: KernelCall, x: Array) -> Any:
    taps = np.outer(_counted_taps(op, 0, x.shape[1]), _counted_taps(op, 1, x.shape[2]))
    counts = np.maximum(taps, 1).astype(np.float32)[..., None]
    (x_type,), y = call.inputs, call.output
    if not x_type.quant:
        return _pool(op, widened(x), np.add, 0) / counts
    sums = _pool(op, x.astype(np.int64) - x_type.quant.zero_point, np.add, 0)
    return integer.store(sums.astype(np.float32) * integer.ratio(x_type, y) / counts, y)


def _interpolate(x: Array, axis: int, indices: Array, weights: Array) -> Any:
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    total = x.take(indices[:, 0], axis) * weights[:, 0]
    for tap in range(1, indices.shape[1]):
        total += x.take(indices[:, tap], axis) * weights[:, tap]
    return total


@kernels.of(ops.Resize2D)
def resize(op: ops.Resize2D, call: KernelCall, x: Array) -> Array:
    new_height, new_width = static(op.size)
    height = 0, x.shape[1], new_height  # the axis, its old size and its new size
    width = 1, x.shape[2], new_width
    rows, row_weights = op.taps(*height)
    columns, column_weights = op.taps(*width)
    type_ = call.output
    if op.mode == "nearest":
        y = x.take(columns[:, 0], axis=2).take(rows[:, 0], axis=1)
    else:
        y = integer.centred(x, type_) if type_.quant else widened(x)
        y = _interpolate(y, 2, columns, column_weights)
        y = _interpolate(y, 1, rows, row_weights)
        y = integer.store(y, type_) if type_.quant else y
    if op.crop:
        y[:, op.outside(*height)] = y[:, :, op.outside(*width)] = op.fill
    return y
