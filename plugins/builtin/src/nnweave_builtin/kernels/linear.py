"""Convolutions and matrix products."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Array, TensorType, static
from nnweave.ops import accumulator_dtype
from nnweave_builtin.kernels.table import KernelCall, KernelTable, widened
from nnweave_builtin.kernels.window import overlaps, positions

kernels = KernelTable()


def _centred_exactly(data: Array, type_: TensorType) -> Array:
    """In float64, where BLAS sums millions of 16-bit products without rounding."""
    return np.subtract(data, integer.quantization(type_).arrays(data.ndim)[1], dtype=np.float64)


def _factors(call: KernelCall, x: Array, w: Array) -> tuple[Array, Array]:
    x_type, w_type = call.inputs[:2]
    if x_type.quant:
        return _centred_exactly(x, x_type), _centred_exactly(w, w_type)
    return widened(x), integer.dequantize(w, w_type) if w_type.quant else widened(w)


def _result(call: KernelCall, sums: Array, bias: Array | int = 0) -> Any:
    (x_type, w_type), y = call.inputs[:2], call.output
    if not x_type.quant:
        return sums + bias
    accumulator = (sums.astype(np.int64) + bias).astype(accumulator_dtype(x_type))
    if not y.quant:
        return accumulator
    ratios = integer.product_ratio(x_type, w_type, y)
    return integer.store(accumulator.astype(np.float32) * ratios, y)


def _mix_channels(x: Array, w: Array, groups: int = 1) -> Any:
    """`x @ w.T` within each group of channels."""
    pixels = math.prod(x.shape[:-1])
    channels, depth = w.shape
    shape = (*x.shape[:-1], channels)
    w = w.reshape(groups, channels // groups, depth)
    if depth == 1:
        return (x[..., None] * w[..., 0]).reshape(shape)
    grouped = x.reshape(pixels, groups, depth).swapaxes(0, 1) @ np.ascontiguousarray(w).mT
    return grouped.swapaxes(0, 1).reshape(shape)


@kernels.of(ops.FullyConnected)
def fully_connected(
    op: ops.FullyConnected, call: KernelCall, x: Array, w: Array, bias: Array
) -> Any:
    return _result(call, _mix_channels(*_factors(call, x, w)), bias)


@kernels.of(ops.MatMul)
def matmul(op: ops.MatMul, call: KernelCall, a: Array, b: Array) -> Any:
    return _result(call, np.matmul(*_factors(call, a, b)))


def _taps(op: ops.Convolution, image: Array, w: Array, places: Array) -> Iterable[Any]:
    """The `overlaps` of each tap on both axes. An empty filter may have any number of taps."""
    if not (image.size and places.size):
        return ()
    sizes = zip((0, 1), image.shape[1:3], w.shape[1:3], places.shape[1:3], strict=True)
    return itertools.product(*(overlaps(op, *along) for along in sizes))


@kernels.of(ops.Conv2D)
def conv(op: ops.Conv2D, call: KernelCall, x: Array, w: Array, bias: Array) -> Any:
    x, w = _factors(call, x, w)
    size = [positions(op, axis, x.shape[1 + axis], w.shape[1 + axis]) for axis in (0, 1)]
    sums = np.zeros((len(x), *size, len(w)), x.dtype)
    for (i, to_rows, rows), (j, to_columns, columns) in _taps(op, x, w, sums):
        sums[:, to_rows, to_columns] += _mix_channels(x[:, rows, columns], w[:, i, j], op.groups)
    return _result(call, sums, bias)


@kernels.of(ops.ConvTranspose2D)
def conv_transpose(
    op: ops.ConvTranspose2D, call: KernelCall, x: Array, w: Array, bias: Array
) -> Any:
    x, w = _factors(call, x, w)
    size = static(op.spread_size(x.shape[1:3], w.shape[1:3]))
    sums = np.zeros((len(x), *size, len(w)), x.dtype)
    for (i, rows, to_rows), (j, columns, to_columns) in _taps(op, sums, w, x):
        sums[:, to_rows, to_columns] += _mix_channels(x[:, rows, columns], w[:, i, j], op.groups)
    return _result(call, sums, bias)
