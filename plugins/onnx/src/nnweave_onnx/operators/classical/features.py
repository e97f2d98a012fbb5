"""The operators that scale, fill in, pick and join features."""

import math

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Value, float32, float64, int64, product, require
from nnweave_onnx.context import Converter, NodeContext, require_rank_within
from nnweave_onnx.operators.classical.scores import as_real


def _for_each_feature(c: NodeContext, numbers: Array, x: Value) -> Value:
    """One number may serve them all."""
    require(len(numbers), "it has no numbers for its features")
    if len(numbers) > 1:
        with c.b.guarding():
            ops.require_shape(x.shape[-1:], numbers.shape, "the last axis")
    return c.b.constant(numbers if len(numbers) > 1 else numbers[0], x.dtype)


def scaler(c: NodeContext, x: Value) -> Value:
    x = as_real(c, x)
    offset = _for_each_feature(c, np.array(c.reals("offset", (0,))), x)
    scale = _for_each_feature(c, np.array(c.reals("scale", (1,))), x)
    return c.cast(c.mul(c.sub(x, offset), scale), float32)


def normalizer(c: NodeContext, x: Value) -> Value:
    norm, x = c.keyword("norm", "MAX", "L1", "L2"), as_real(c, x)
    if norm == "L2":
        x = c.cast(x, float64)  # in which the squares cannot overflow
        length = c.apply(ops.Sqrt(), compose.reduce(c.b, ops.ReduceSum, c.mul(x, x), [-1]))
    else:
        kind = ops.ReduceMax if norm == "MAX" else ops.ReduceSum
        length = compose.reduce(c.b, kind, c.apply(ops.Abs(), x), [-1])
    return c.cast(c.div(x, c.where(c.apply(ops.Equal(), length, 0), 1, length)), float32)


def binarizer(c: NodeContext, x: Value) -> Value:
    return c.cast(c.less(c.real("threshold", 0), as_real(c, x)), x.dtype)


def imputer(c: NodeContext, x: Value) -> Value:
    reals = c.array("imputed_value_floats", float32), c.real("replaced_value_float", 0)
    integers = c.array("imputed_value_int64s", int64), c.integer("replaced_value_int64", 0)
    values, replaced = reals if len(reals[0]) else integers
    is_present = (
        c.apply(ops.Equal(), x, x) if math.isnan(replaced) else c.apply(ops.NotEqual(), x, replaced)
    )
    with np.errstate(all="ignore"):
        return c.where(is_present, x, _for_each_feature(c, values, x))


def array_feature_extractor(c: NodeContext, x: Value, positions: Value) -> Value:
    """A vector gives one row."""
    require_rank_within(x, "the features", least=1)
    x = compose.with_rank(c.b, x, max(x.rank, 2))
    return c.b.add(ops.Gather(x.rank - 1), x, c.reshape(positions, positions.type.size))


def feature_vectorizer(c: NodeContext, *inputs: Value) -> Value:
    def columns(x: Value, count: int) -> Value:
        """Cut or padded to `count`. A vector is one row."""
        x = compose.with_rank(c.b, c.cast(x, float32), max(x.rank, 2))
        rows = c.reshape(x, x.shape[0], product(x.shape[1:]))
        return compose.pad_axis(c.b, rows, 1, 0, count - rows.shape[1])

    counts = c.integers("inputdimensions")
    require(len(counts) == len(inputs) > 0, "each input needs an entry in inputdimensions")
    return compose.concat(c.b, list(map(columns, inputs, counts)), 1)


OPERATORS: dict[str, Converter] = {
    "ArrayFeatureExtractor": array_feature_extractor,
    "Binarizer": binarizer,
    "FeatureVectorizer": feature_vectorizer,
    "Imputer": imputer,
    "Normalizer": normalizer,
    "Scaler": scaler,
}
