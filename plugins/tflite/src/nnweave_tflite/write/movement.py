"""Rules for operators that move or make elements."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Dim, Expr, Operator, TensorType, Value, int32, product
from nnweave_tflite.write.kernels import least_version
from nnweave_tflite.write.lowering import (
    Lowering,
    Native,
    Rule,
    demand,
    is_dequantized_constant,
    numbers,
)

# The most axes that the kernels take.
_SLICE_RANK = 5
_TRANSPOSE_RANK = 6
_BROADCAST_RANK = 8

_MICRO_PARTS = 10  # the most that TFLite Micro joins at once
_FOLDED_ELEMENTS = 1 << 16  # a larger fill stays an operator, to keep the file small


def _demand_rank(name: str, x: Value | TensorType, most: int) -> None:
    demand(x.rank <= most, f"{name} takes up to {most} axes, not {x.rank}")


def reshape(w: Lowering, op: ops.Reshape, y: TensorType, x: Value) -> Value:
    return w.reshaped(x, y) if x.data is None else Value(y, x.data.reshape(y.static_shape))


def transpose(w: Lowering, op: ops.Transpose, y: TensorType, x: Value) -> Value:
    if x.data is not None:
        return Value(y, x.data.transpose(op.perm))
    if is_dequantized_constant(x):
        assert isinstance(x.op, Native)
        return w.add(replace(x.op, results=(y,)), w.add(op, *x.operands))
    _demand_rank("TRANSPOSE", x, _TRANSPOSE_RANK)
    version = least_version({4: x.rank == 5, 6: x.rank == 6})
    return w.native("TRANSPOSE", y, x, w.ints(op.perm), version=version)


def slice_(w: Lowering, op: ops.Slice, y: TensorType, x: Value) -> Value:
    if x.rank > _SLICE_RANK:
        for axis, span in enumerate(zip(op.starts, op.sizes, op.steps, strict=True)):
            if span != (0, x.shape[axis], 1):
                x = _on_axis(w, x, axis, partial(compose.cut, w, spans={1: span}))
        return x
    spans = list(zip(x.shape, op.starts, op.sizes, op.steps, strict=True))
    # Where a size is free, only a slice that runs to the end can be stated.
    to_end = [isinstance(dim, Expr) and start + size == dim for dim, start, size, _ in spans]
    if set(op.steps) <= {1} or 0 in op.sizes:
        starts = [0] * x.rank if 0 in op.sizes else op.starts
        sizes = [-1 if whole else size for whole, size in zip(to_end, op.sizes, strict=True)]
        version = 5 if x.rank > 4 else 1
        return w.native("SLICE", y, x, w.ints(starts), w.ints(sizes), version=version)
    stops: list[Dim] = []
    for whole, (_, start, size, step) in zip(to_end, spans, strict=True):
        past_last = start + (size - 1) * step + (1 if step > 0 else -1)
        stops.append(-1 if whole else past_last)
    open_ends = sum(1 << axis for axis, stop in enumerate(stops) if stop == -1)
    bounds = map(w.ints, (op.starts, stops, op.steps))
    version = 4 if x.rank > 4 else 1
    return w.native("STRIDED_SLICE", y, x, *bounds, version=version, end_mask=open_ends)


def _on_axis(w: Lowering, x: Value, axis: int, change: Callable[[Value], Value]) -> Value:
    """Work on one axis of a tensor of high rank, as the middle one of three."""
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    rows = change(compose.reshape(w, x, (product(outer), x.shape[axis], product(inner))))
    return compose.reshape(w, rows, (*outer, rows.shape[1], *inner))


def concat(w: Lowering, op: ops.Concat, y: TensorType, *inputs: Value) -> Value:
    if y.quant and len(inputs) > _MICRO_PARTS:
        groups = (inputs[at : at + _MICRO_PARTS] for at in range(0, len(inputs), _MICRO_PARTS))
        return w.add(op, *(compose.concat(w, group, op.axis) for group in groups))
    return w.native("CONCATENATION", y, *inputs, axis=op.axis)


def pad(w: Lowering, op: ops.Pad, y: TensorType, x: Value) -> Value:
    pairs = np.reshape(numbers(sum(op.pads, ())), (-1, 2))
    if x.rank > _SLICE_RANK:
        for axis in np.flatnonzero(pairs.any(axis=1)).tolist():
            middle = replace(op, pads=((0, 0), op.pads[axis], (0, 0)))
            x = _on_axis(w, x, axis, partial(w.add, middle))
        return x
    if op.mode == "constant":
        pads = w.constant(pairs, int32)
        version = 4 if x.rank > 4 else 1
        if op.value == (x.quant.zero_point if x.quant else 0):
            return w.native("PAD", y, x, pads, version=version)
        fill = w.constant(op.value, x.dtype, x.quant)
        return w.native("PADV2", y, x, pads, fill, version=version)
    padded = {axis: numbers([x.shape[axis]])[0] for axis, pair in enumerate(pairs) if pair.any()}
    mirrors_once = all(pairs[axis].max() < size for axis, size in padded.items())
    if op.mode in ("reflect", "symmetric") and mirrors_once:
        return w.native("MIRROR_PAD", y, x, w.constant(pairs, int32), mode=op.mode.upper())
    for axis, size in padded.items():
        sources = np.pad(np.arange(size, dtype=int32), pairs[axis], op.mode)
        x = w.add(ops.Gather(axis), x, w.constant(sources))
    return x


def broadcast(w: Lowering, op: ops.Broadcast, y: TensorType, x: Value) -> Value:
    shape = numbers(y.shape)
    if x.data is not None and np.prod(shape) <= _FOLDED_ELEMENTS:
        return Value(y, np.broadcast_to(x.data, shape))
    _demand_rank("BROADCAST_TO", y, _BROADCAST_RANK)
    return w.native("BROADCAST_TO", y, x, w.ints(shape))


def non_zero(w: Lowering, op: ops.NonZero, y: TensorType, x: Value) -> Value:
    demand(x.rank, "WHERE cannot take a scalar")
    return w.native("WHERE", y, x)


def random(w: Lowering, op: ops.Random, y: TensorType) -> Value:
    name = "RANDOM_UNIFORM" if op.distribution == "uniform" else "RANDOM_STANDARD_NORMAL"
    seeds = {} if op.seed is None else {"seed": op.seed % 2**63, "seed2": 1}
    return w.native_all(name, [y], [w.ints(op.shape)], y, seeds)[0]


RULES: dict[type[Operator], Rule] = {
    ops.Broadcast: broadcast,
    ops.Concat: concat,
    ops.Iota: lambda w, op, y: w.constant(np.arange(*numbers(y.shape)), y.dtype),
    ops.NonZero: non_zero,
    ops.Pad: pad,
    ops.Random: random,
    ops.Reshape: reshape,
    ops.Slice: slice_,
    ops.Transpose: transpose,
}
