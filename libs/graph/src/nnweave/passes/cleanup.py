"""Drops operators that do nothing, and merges neighbours of one kind."""

import math

import numpy as np

from nnweave import compose, integer, ops
from nnweave.errors import ModelError
from nnweave.ir import Builder, Node, Operator, Value, rewrite, value_range
from nnweave.ir.dims import bounds
from nnweave.ops.window import NO_PADS
from nnweave.passes.matching import has_channel_scales, is_float, number


@rewrite(Operator)
def fold_constants(b: Builder, node: Node) -> tuple[Value, ...] | None:
    for value in node.inputs:  # a plain loop, as each sweep brings every node here
        if value.data is None and not isinstance(value.op, ops.DimValues):
            return None
    try:
        return b.fold(node)
    except ModelError:
        return None  # a bad index fails the run only if the node is reached


@rewrite(ops.Reshape, ops.Broadcast, ops.Pad, ops.Cast, ops.Reinterpret, ops.Reduce, ops.Quantize)
def drop_idle(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    drops_nan = isinstance(node.op, ops.ReduceExtreme) and node.op.skip_nan
    return x if x.type == node.output.type and not drops_nan else None


@rewrite(ops.Reshape, ops.Reinterpret, ops.Broadcast)
def keep_last(b: Builder, node: Node) -> Value | None:
    """Of two such operators in a row, only the second is needed."""
    (x,) = node.inputs
    if type(x.op) is not type(node.op):
        return None
    (source,) = x.operands
    if isinstance(x.op, ops.Reinterpret) and source.type == node.output.type:
        # ONNX has its name for a quantized tensor on the bare integers.
        source.labels += [label for label in x.labels if label not in source.labels]
    return b.add(node.op, source)


@rewrite(ops.Cast)
def merge_casts(b: Builder, node: Node) -> Value | None:
    """Two casts merge if the first is exact, and does not pass between integers and floats."""
    (x,) = node.inputs
    if not isinstance(x.op, ops.Cast):
        return None
    (source,) = x.operands
    alike = source.dtype.kind == "b" or is_float(source) == is_float(x)
    return b.add(node.op, source) if alike and np.can_cast(source.dtype, x.dtype) else None


@rewrite(ops.Clip)
def merge_clips(b: Builder, node: Node) -> Value | None:
    op, (x,) = node.op_as(ops.Clip), node.inputs
    if is_float(x):
        idle = (op.low, op.high) == (-math.inf, math.inf)
    else:
        idle = integer.clip_bounds(op, x.type) == value_range(x.dtype)
    if idle:
        return x
    if not isinstance(x.op, ops.Clip):
        return None
    low, high = (min(max(bound, op.low), op.high) for bound in (x.op.low, x.op.high))
    return b.add(ops.Clip(low, high), *x.operands)


@rewrite(ops.Maximum, ops.Minimum)
def bound_as_clip(b: Builder, node: Node) -> Value | None:
    for x, other in (node.inputs, node.inputs[::-1]):
        bound = number(other)
        if bound is not None and not math.isnan(bound) and x.shape == node.output.shape:
            is_floor = isinstance(node.op, ops.Maximum)
            return b.add(ops.Clip(low=bound) if is_floor else ops.Clip(high=bound), x)
    return None


@rewrite(ops.Where)
def settle_where(b: Builder, node: Node) -> Value | None:
    condition, then, otherwise = node.inputs
    if condition.data is None or condition.data.any() != condition.data.all():
        return None
    return compose.expand(b, then if condition.data.all() else otherwise, node.output.shape)


@rewrite(ops.Elementwise)
def sink_broadcast(b: Builder, node: Node) -> Value | None:
    """Compute on the small tensors, and repeat the result only if it still must be."""
    operands = [v.operands[0] if isinstance(v.op, ops.Broadcast) else v for v in node.inputs]
    if tuple(operands) == node.inputs or has_channel_scales(node):
        return None
    return b.add(ops.Broadcast(node.output.shape), b.add(node.op, *operands))


@rewrite(ops.ReduceExtreme)
def extreme_before_broadcast(b: Builder, node: Node) -> Value | None:
    op, (x,) = node.op_as(ops.ReduceExtreme), node.inputs
    if not isinstance(x.op, ops.Broadcast) or any(bounds(x.shape[i])[0] < 1 for i in op.axes):
        return None
    extremes = b.add(op, compose.with_rank(b, x.operands[0], x.rank))
    return b.add(ops.Broadcast(node.output.shape), extremes)


@rewrite(ops.Broadcast)
def broadcast_as_reshape(b: Builder, node: Node) -> Value | None:
    (x,), shape = node.inputs, node.output.shape
    repeats = (1,) * (len(shape) - x.rank) + x.shape != shape
    return None if repeats else compose.reshape_to(b, x, shape)


@rewrite(ops.AveragePool2D)
def global_pool_as_mean(b: Builder, node: Node) -> Value | None:
    op, (x,) = node.op_as(ops.AveragePool2D), node.inputs
    if op.window != x.shape[1:3] or op.dilations != (1, 1) or op.pads != NO_PADS:
        return None
    return b.add(ops.ReduceMean((1, 2), op.quant), x)


RULES = (
    fold_constants,
    drop_idle,
    keep_last,
    merge_casts,
    merge_clips,
    bound_as_clip,
    settle_where,
    sink_broadcast,
    extreme_before_broadcast,
    broadcast_as_reshape,
    global_pool_as_mean,
)
