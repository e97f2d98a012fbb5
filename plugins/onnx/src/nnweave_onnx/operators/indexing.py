"""Gathers, scatters and selections."""

import math

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Operator, Value, float32, fresh_symbol, int64
from nnweave_onnx.context import Converter, NodeContext, require_rank


def _scatter(
    c: NodeContext, kind: type[Operator], operands: list[Value], **attributes: int
) -> Value:
    x, indices, updates = operands
    reduction = c.keyword("reduction", "none", "add", "mul", "min", "max", "mean")

    def combine(how: str, target: Value, source: Value) -> Value:
        return c.b.add(kind(**attributes, combine=how), target, indices, source)  # type: ignore[call-arg]

    if reduction != "mean":
        return combine("replace" if reduction == "none" else reduction, x, updates)
    ones = (compose.full(c.b, like.shape, 1, x.dtype) for like in (x, updates))
    divide = ops.Div() if x.dtype.kind == "f" else ops.FloorDiv()
    return c.apply(divide, combine("add", x, updates), combine("add", *ones))


def scatter_elements(c: NodeContext, x: Value, indices: Value, updates: Value) -> Value:
    return _scatter(c, ops.ScatterElements, [x, indices, updates], axis=c.axis(x, 0))


def scatter_nd(c: NodeContext, x: Value, indices: Value, updates: Value) -> Value:
    return _scatter(c, ops.ScatterND, [x, indices, updates])


def tensor_scatter(
    c: NodeContext, cache: Value, update: Value, starts: Value | None = None
) -> Value:
    axis = c.axis(cache, -2)
    require_rank(update, cache.rank, "the update")
    rows = c.positions(update.shape, axis)
    if starts is not None:
        rows = c.add(rows, c.along(starts, 0, cache.rank))
    if c.keyword("mode", "linear", "circular") == "circular":
        rows = c.apply(ops.FloorMod(), rows, c.b.from_dims(cache.shape[axis]))
    places = compose.expand(c.b, rows, update.shape)
    return c.b.add(ops.ScatterElements(axis), cache, places, update)


def _true_positions(c: NodeContext, x: Value) -> Value:
    """The coordinates of the nonzero elements, as `[count, rank]`."""
    if x.data is not None:
        return c.b.constant(np.argwhere(x.data), np.int64)
    return c.b.add(ops.NonZero(fresh_symbol()), c.cast(x, bool))


def compress(c: NodeContext, x: Value, condition: Value) -> Value:
    require_rank(condition, 1, "the condition")
    picks = compose.squeeze(c.b, _true_positions(c, condition), [1])
    if "axis" not in c.attributes:
        x = c.reshape(x, x.type.size)
    return c.b.add(ops.Gather(c.axis(x, 0)), x, picks)


def one_hot(c: NodeContext, indices: Value, depth: Value, values: Value) -> Value:
    count = c.dim(c.cast(depth, np.int64), "the depth")
    indices = c.cast(indices, np.int64)
    if c.opset >= 11:
        indices = c.where(c.less(indices, 0), c.add(indices, c.b.from_dims(count)), indices)
    off, on = compose.unstack(c.b, c.reshape(values, 2), 0)
    return compose.one_hot(c.b, indices, count, on, off, c.integer("axis", -1))


def reverse_sequence(c: NodeContext, x: Value, lengths: Value) -> Value:
    time, batch = c.integer("time_axis", 0), c.integer("batch_axis", 1)
    return compose.reverse_sequence(c.b, x, lengths, time, batch)


def non_max_suppression(
    c: NodeContext,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
) -> Value:
    if c.flag("center_point_box"):
        centres, sizes = compose.split(c.b, boxes, -1, 2)
        half = c.mul(sizes, 0.5)
        boxes = compose.concat(c.b, [c.sub(centres, half), c.add(centres, half)], -1)
    limit = c.reshape(limit or c.b.constant(0, int64))
    overlap = c.reshape(overlap or c.b.constant(0, float32))
    threshold = c.reshape(threshold or c.b.constant(-math.inf, float32))
    return c.b.add(ops.NonMaxSuppression(fresh_symbol()), boxes, scores, limit, overlap, threshold)


OPERATORS: dict[str, Converter] = {
    "Compress": compress,
    "Gather": lambda c, x, indices: c.b.add(ops.Gather(c.axis(x, 0)), x, indices),
    "GatherElements": lambda c, x, indices: c.b.add(ops.GatherElements(c.axis(x, 0)), x, indices),
    "GatherND": lambda c, x, indices: c.b.add(ops.GatherND(c.integer("batch_dims", 0)), x, indices),
    "NonMaxSuppression": non_max_suppression,
    "NonZero": lambda c, x: c.transpose(_true_positions(c, x), 1, 0),
    "OneHot": one_hot,
    "ReverseSequence": reverse_sequence,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "TensorScatter": tensor_scatter,
}
