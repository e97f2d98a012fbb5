"""Operators that combine elements along axes."""

import math
from collections.abc import Callable
from typing import TypeAlias

from nnweave import compose, ops
from nnweave.composites import LogSoftmax
from nnweave.ir import Builder, Value, product, require
from nnweave_onnx.context import Converter, NodeContext, Results
from nnweave_onnx.operators.elementwise import as_float

Axes: TypeAlias = tuple[int, ...]
Reducer: TypeAlias = Callable[[NodeContext, Value, Axes], Value]
"""Combines over axes, which stay in the result with size 1."""


def reduction(reducer: Reducer) -> Converter:
    def converter(c: NodeContext, x: Value, axes: Value | None = None) -> Value:
        everything = () if c.flag("noop_with_empty_axes") else range(x.rank)
        unique = {compose.axis_index(axis, x.rank) for axis in c.axes(axes) or everything}
        chosen = tuple(sorted(unique))
        result = c.cast(reducer(c, x, chosen), x.dtype)
        return result if c.flag("keepdims", True) else compose.squeeze(c.b, result, chosen)

    return converter


def plain(kind: type[ops.Reduce]) -> Reducer:
    return lambda c, x, axes: compose.reduce(c.b, kind, x, axes)


total, greatest = plain(ops.ReduceSum), plain(ops.ReduceMax)


def average(c: NodeContext, x: Value, axes: Axes) -> Value:
    return compose.reduce(c.b, ops.ReduceMean, as_float(c, x), axes)


def norm(c: NodeContext, x: Value, axes: Axes, p: int) -> Value:
    return lp_norm(c, x, p, lambda powers: total(c, powers, axes))


def lp_norm(c: NodeContext, x: Value, p: int, add_up: Callable[[Value], Value]) -> Value:
    require(p > 0, f"p must be positive, but is {p}")
    if p == 1:
        return add_up(c.apply(ops.Abs(), x))
    x = as_float(c, x)
    if p == 2:
        return c.apply(ops.Sqrt(), add_up(c.mul(x, x)))
    return c.apply(ops.Pow(), add_up(c.apply(ops.Pow(), c.apply(ops.Abs(), x), p)), 1 / p)


def log_sum(c: NodeContext, x: Value, axes: Axes) -> Value:
    return c.apply(ops.Log(), as_float(c, total(c, x, axes)))


def log_sum_exp(c: NodeContext, x: Value, axes: Axes) -> Value:
    x = as_float(c, x)
    peak = greatest(c, x, axes)
    shift = c.where(c.less(c.apply(ops.Abs(), peak), math.inf), peak, 0)
    return c.add(c.apply(ops.Log(), total(c, c.apply(ops.Exp(), c.sub(x, shift)), axes)), shift)


def arg_extreme(kind: type[ops.ArgMax | ops.ArgMin]) -> Converter:
    def converter(c: NodeContext, x: Value) -> Value:
        axis = c.axis(x, 0)
        result = c.apply(kind(axis, c.flag("select_last_index")), x)
        return result if c.flag("keepdims", True) else compose.squeeze(c.b, result, [axis])

    return converter


def top_k(c: NodeContext, x: Value, k: Value | None = None) -> Results:
    c.ignore("sorted")  # sorted is one of the orders allowed otherwise
    count = c.integer("k") if k is None else c.dim(k, "k")
    return c.b.add_all(ops.TopK(c.axis(x, -1), count, c.flag("largest", True)), x)


def _running(c: NodeContext, x: Value, axis: Value) -> tuple[int, bool, bool]:
    """The axis of a running total, and whether it is exclusive and reversed."""
    chosen = compose.axis_index(c.known_integer(axis, "the axis"), x.rank)
    return chosen, c.flag("exclusive"), c.flag("reverse")


def cumulative_product(c: NodeContext, x: Value, axis: Value) -> Value:
    chosen, exclusive, reverse = _running(c, x, axis)
    rows = compose.move_axis(c.b, x, chosen, 0)

    def step(s: Builder, carried: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        updated = [s.add(ops.Mul(), *carried, *row)]
        return updated, carried if exclusive else updated

    ones = compose.full(c.b, rows.shape[1:], 1, x.dtype)
    _, (products,) = compose.scan(c.b, step, [ones], [rows], reverse=reverse)
    return compose.move_axis(c.b, products, 0, chosen)


def along_axis(function: Callable[[NodeContext, Value, int], Value]) -> Converter:
    """Before opset 13, these work on all axes from `axis` on, as if they were one."""

    def converter(c: NodeContext, x: Value) -> Value:
        flattened = c.opset < 13
        return over_lines(c, x, function, c.axis(x, 1 if flattened else -1), flattened)

    return converter


def over_lines(
    c: NodeContext,
    x: Value,
    function: Callable[[NodeContext, Value, int], Value],
    axis: int,
    flattened: bool,
) -> Value:
    if not flattened or axis == x.rank - 1:
        return function(c, x, axis)
    lines = c.reshape(x, *x.shape[:axis], product(x.shape[axis:]))
    return c.reshape(function(c, lines, axis), *x.shape)


def softmax(c: NodeContext, x: Value, axis: int) -> Value:
    return c.apply(ops.Softmax(axis), x)


def log_softmax(c: NodeContext, x: Value, axis: int) -> Value:
    return c.apply(LogSoftmax(axis), x)


def hardmax(c: NodeContext, x: Value, axis: int) -> Value:
    winners = c.apply(ops.Equal(), c.apply(ops.ArgMax(axis), x), c.positions(x.shape, axis))
    return c.cast(winners, x.dtype)


OPERATORS: dict[str, Converter] = {
    "ArgMax": arg_extreme(ops.ArgMax),
    "ArgMin": arg_extreme(ops.ArgMin),
    "CumProd": cumulative_product,
    "CumSum": lambda c, x, axis: c.apply(ops.CumSum(*_running(c, x, axis)), x),
    "Hardmax": along_axis(hardmax),
    "LogSoftmax": along_axis(log_softmax),
    "ReduceL1": reduction(lambda c, x, axes: norm(c, x, axes, p=1)),
    "ReduceL2": reduction(lambda c, x, axes: norm(c, x, axes, p=2)),
    "ReduceLogSum": reduction(log_sum),
    "ReduceLogSumExp": reduction(log_sum_exp),
    "ReduceMax": reduction(greatest),
    "ReduceMean": reduction(average),
    "ReduceMin": reduction(plain(ops.ReduceMin)),
    "ReduceProd": reduction(plain(ops.ReduceProd)),
    "ReduceSum": reduction(total),
    "ReduceSumSquare": reduction(lambda c, x, axes: total(c, c.mul(x, x), axes)),
    "Softmax": along_axis(softmax),
    "TopK": top_k,
}
