"""Kernels that move elements without changing them."""

from typing import Any

import numpy as np

from nnweave import ops
from nnweave.ir import Array, static
from nnweave_builtin.kernels.table import KernelCall, KernelTable

kernels = KernelTable()


@kernels.of(ops.Reshape)
def reshape(op: ops.Reshape, call: KernelCall, x: Array) -> Array:
    return x.reshape(static(op.shape))


@kernels.of(ops.Transpose)
def transpose(op: ops.Transpose, call: KernelCall, x: Array) -> Array:
    return x.transpose(op.perm)


@kernels.of(ops.Slice)
def slice_(op: ops.Slice, call: KernelCall, x: Array) -> Array:
    starts = zip(static(op.starts), op.steps, strict=True)
    from_starts = x[tuple(slice(start, None, step) for start, step in starts)]
    return from_starts[tuple(slice(size) for size in static(op.sizes))] if x.ndim else x


@kernels.of(ops.Concat)
def concat(op: ops.Concat, call: KernelCall, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis)


@kernels.of(ops.Pad)
def pad(op: ops.Pad, call: KernelCall, x: Array) -> Any:
    pads = [static(pair) for pair in op.pads]
    if op.mode == "constant":
        shape = [before + size + after for size, (before, after) in zip(x.shape, pads, strict=True)]
        y = np.full(shape, op.value, x.dtype)
        y[*(slice(pair[0], pair[0] + size) for size, pair in zip(x.shape, pads, strict=True))] = x
        return y
    for axis, pair in enumerate(pads):
        if any(pair):
            x = x.take(np.pad(np.arange(x.shape[axis]), pair, op.mode), axis)
    return x


@kernels.of(ops.Broadcast)
def broadcast(op: ops.Broadcast, call: KernelCall, x: Array) -> Array:
    return np.broadcast_to(x, static(op.shape))


@kernels.of(ops.Overwrite)
def overwrite(op: ops.Overwrite, call: KernelCall, buffer: Array, x: Array) -> Array:
    buffer[*map(slice, x.shape)] = x
    return buffer
