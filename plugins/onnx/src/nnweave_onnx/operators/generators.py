"""Operators that make tensors from attributes, sizes or chance."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Shape, Value, ceil_div, maximum, require
from nnweave_onnx.context import Converter, NodeContext, Results, require_rank
from nnweave_onnx.elements import Element, Tensor, constant, held_as

_LITERALS: dict[str, tuple[Callable[[NodeContext, str], Any], type | None]] = {
    "value": (NodeContext.tensor, None),
    "sparse_value": (NodeContext.sparse_tensor, None),
    "value_float": (NodeContext.real, np.float32),
    "value_floats": (NodeContext.reals, np.float32),
    "value_int": (NodeContext.integer, np.int64),
    "value_ints": (NodeContext.integers, np.int64),
    "value_string": (NodeContext.text, object),
    "value_strings": (NodeContext.texts, object),
}


def literal(c: NodeContext) -> Tensor:
    names = c.attributes.keys() & _LITERALS.keys()
    require(len(names) == 1, f"a constant needs one of {', '.join(_LITERALS)}")
    (name,) = names
    read, dtype = _LITERALS[name]
    return constant(c.b, np.asarray(read(c, name), dtype))


def constant_of_shape(c: NodeContext, shape: Value) -> Tensor:
    fill = constant(c.b, c.tensor("value", np.zeros((), np.float32)))
    return Tensor(c.b.add(ops.Broadcast(c.b.dims(shape)), c.reshape(fill.value)), fill.element)


def range_(c: NodeContext, start: Value, limit: Value, delta: Value) -> Value:
    c.ignore("stash_type")  # narrow floats are always computed in float32
    start, limit, delta = (c.reshape(x) for x in (start, limit, delta))
    first, last, step = (compose.known_dims(x) for x in (start, limit, delta))
    if first is not None and last is not None and step is not None and delta.data is not None:
        require(step.item(), "the step must not be zero")
        sign = 1 if step.item() > 0 else -1
        count = ceil_div((last.item() - first.item()) * sign, abs(step.item()))
    else:
        span = c.div(c.cast(c.sub(limit, start), np.float64), c.cast(delta, np.float64))
        count = c.dim(c.cast(c.apply(ops.Ceil(), span), np.int64), "the length")
    steps = c.b.add(ops.Iota(maximum(count, 0), start.dtype))
    if delta.data != 1:
        steps = c.mul(steps, delta)
    return steps if start.data == 0 else c.add(steps, start)


def _typed(c: NodeContext, x: Value, default: Element) -> Tensor:
    """`x` in the type that the attribute `dtype` names."""
    element = c.element_attribute("dtype", default)
    return Tensor(c.cast(x, held_as(element)), element)


def eye_like(c: NodeContext, x: Value) -> Tensor:
    require_rank(x, 2, "the input")
    rows = c.add(c.positions(x.shape, 0), c.integer("k", 0))
    ones = c.apply(ops.Equal(), rows, c.positions(x.shape, 1))
    return _typed(c, ones, c.element(0))


def _seed(c: NodeContext) -> int | None:
    seed = c.real("seed", None)
    return None if seed is None else int(np.float32(seed).view(np.uint32))


def noise(
    c: NodeContext, shape: Shape, distribution: Literal["uniform", "normal"] = "uniform"
) -> Value:
    return c.b.add(ops.Random(shape, distribution, _seed(c)))


def uniform(c: NodeContext, shape: Shape, element: Element) -> Tensor:
    low, high = c.real("low", 0.0), c.real("high", 1.0)
    return _typed(c, c.add(c.mul(noise(c, shape), high - low), low), element)


def normal(c: NodeContext, shape: Shape, element: Element) -> Tensor:
    drawn = c.add(c.mul(noise(c, shape, "normal"), c.real("scale", 1.0)), c.real("mean", 0.0))
    return _typed(c, drawn, element)


def bernoulli(c: NodeContext, p: Value) -> Tensor:
    hits = c.less(c.cast(noise(c, p.shape), p.dtype), p)
    return _typed(c, hits, c.element(0))


def multinomial(c: NodeContext, logits: Value) -> Tensor:
    picks = compose.multinomial(c.b, logits, c.integer("sample_size", 1), _seed(c))
    return _typed(c, picks, "int32")


def dropout(
    c: NodeContext, x: Value, ratio: Value | None = None, training: Value | None = None
) -> Results:
    c.ignore("ratio")  # an attribute only in the opsets that cannot train
    seed = c.integer("seed", None)
    if training is None or not c.known(training, "training_mode").any():
        return x, compose.full(c.b, x.shape, 1, np.dtype(bool) if c.opset >= 10 else x.dtype)
    share = c.b.constant(0.5, np.float32) if ratio is None else c.cast(ratio, np.float32)
    drawn = c.b.add(ops.Random(x.shape, "uniform", None if seed is None else seed % 2**64))
    kept = c.apply(ops.LessEqual(), share, drawn)
    return c.where(kept, c.div(x, c.cast(c.sub(1, share), x.dtype)), 0), kept


OPERATORS: dict[str, Converter] = {
    "Bernoulli": bernoulli,
    "Constant": literal,
    "ConstantOfShape": constant_of_shape,
    "Dropout": dropout,
    "EyeLike": eye_like,
    "Multinomial": multinomial,
    "RandomNormal": lambda c: normal(c, c.integers("shape"), "float32"),
    "RandomNormalLike": lambda c, x: normal(c, x.shape, c.element(0)),
    "RandomUniform": lambda c: uniform(c, c.integers("shape"), "float32"),
    "RandomUniformLike": lambda c, x: uniform(c, x.shape, c.element(0)),
    "Range": range_,
    "Shape": lambda c, x: c.b.from_dims(x.shape[c.integer("start", 0) : c.integer("end", None)]),
    "Size": lambda c, x: c.b.from_dims(x.type.size),
}
