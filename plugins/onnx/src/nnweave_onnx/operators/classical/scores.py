"""What the predictors share: rows of features in, labels and scores out."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, TensorType, Value, float32, float64, int64, require
from nnweave_onnx import python_values
from nnweave_onnx.context import NodeContext, require_rank_within

Transform: TypeAlias = Callable[[NodeContext, Value], Value]

_NEARLY_ZERO = 1e-7


def as_real(c: NodeContext, x: Value) -> Value:
    """float64 stays, and every other type is computed in float32."""
    return x if x.dtype == float64 else c.cast(x, float32)


def as_rows(c: NodeContext, x: Value) -> Value:
    """A vector is one sample."""
    require_rank_within(x, "the features", least=1, most=2)
    return compose.with_rank(c.b, x, 2)


def class_labels(c: NodeContext, numbers: str) -> Array:
    """The strings, or else the attribute of this name."""
    names, others = c.texts("classlabels_strings", ()), c.array(numbers, int64)
    require(len(names) or len(others), "it has no class labels")
    return np.array(names, object) if names else others


def pick(c: NodeContext, table: Array, positions: Value) -> Value:
    """`positions` is a vector, and may hold booleans."""
    positions = c.cast(positions, int64)
    if table.dtype == int64 and np.array_equal(table, np.arange(len(table))):
        return positions
    if table.dtype.hasobject:
        names, type_ = partial(python_values.names, table), TensorType(table.dtype, positions.shape)
        return c.in_python(names, type_, positions, presents=True)
    return c.b.add(ops.Gather(0), c.b.constant(table), positions)


def best_label(c: NodeContext, labels: Array, scores: Value) -> Value:
    return pick(c, labels, compose.squeeze(c.b, c.b.add(ops.ArgMax(1), scores), [1]))


def either_label(c: NodeContext, labels: Array, score: Value, threshold: float) -> Value:
    return pick(c, labels, c.less(threshold, compose.squeeze(c.b, score, [1])))


def both_classes(c: NodeContext, score: Value, is_chance: bool) -> Value:
    """Two columns from one, which is the second class's probability or its margin."""
    return compose.concat(c.b, [c.sub(int(is_chance), score), score], 1)


def _softmax_of_nonzero(c: NodeContext, scores: Value) -> Value:
    counts = c.less(_NEARLY_ZERO, c.apply(ops.Abs(), scores))
    return c.apply(ops.Softmax(1), c.where(counts, scores, -np.inf))


TRANSFORMS: dict[str, Transform] = {
    "NONE": lambda _, scores: scores,
    "SOFTMAX": lambda c, scores: c.apply(ops.Softmax(1), scores),
    "LOGISTIC": lambda c, scores: c.apply(ops.Sigmoid(), scores),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": lambda c, scores: c.in_python(python_values.normal_quantiles, scores.type, scores),
}
"""The values of `post_transform`, in the order of `TreeEnsemble`'s codes for them."""


def transformed(c: NodeContext, scores: Value) -> Value:
    return c.choice("post_transform", TRANSFORMS, "NONE")(c, c.cast(scores, float32))


def may_be_chance(c: NodeContext) -> bool:
    """Whether the transform leaves room for a raw score to be a probability."""
    return c.text("post_transform", "NONE") in ("NONE", "PROBIT")
