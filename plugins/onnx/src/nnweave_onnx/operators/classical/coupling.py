"""Probabilities of classes from the odds of each pair, by the second method of Wu, Lin and Weng.

It minimises `p Q p` one class at a time. A row stops where LIBSVM does, which is early enough to
show in the third digit. Rows lie along the last axis, so that each has a lane.
"""

from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.compose import Values, apply
from nnweave.ir import Builder, Value, float32

_TOLERANCE = 0.005
_MAX_SWEEPS = 100


def _sum(b: Builder, x: Value, axis: int = 0) -> Value:
    return compose.reduce(b, ops.ReduceSum, x, [axis], keepdims=False)


def coupled(b: Builder, odds: Value, count: int) -> Value:
    """From `[class, other, row]`, with a diagonal of 0, to `[class, row]`."""
    units = b.constant(np.eye(count)[..., None], float32)
    diagonal = _sum(b, b.add(ops.Mul(), odds, odds))
    products = b.add(ops.Mul(), odds, compose.transpose(b, odds, (1, 0, 2)))
    q = b.add(ops.Sub(), b.add(ops.Mul(), units, diagonal), products)

    def state(b: Builder, p: Value, qp: Value) -> Values:
        """With the rows that are still moving, and whether there are any."""
        errors = b.add(ops.Abs(), b.add(ops.Sub(), qp, _sum(b, b.add(ops.Mul(), p, qp))))
        worst = compose.reduce(b, ops.ReduceMax, errors, [0], keepdims=False)
        moving = compose.cast(b, apply(b, ops.LessEqual(), _TOLERANCE / count, worst), float32)
        return p, qp, moving, apply(b, ops.Less(), 0, _sum(b, moving))

    def update(moving: Value, b: Builder, before: Values, own: Values) -> tuple[Values, Values]:
        (p, qp), (unit, row, square) = before, own
        slope = _sum(b, b.add(ops.Mul(), b.add(ops.Sub(), p, unit), qp))
        step = b.add(ops.Mul(), b.add(ops.Div(), slope, square), moving)
        total = apply(b, ops.Add(), step, 1)
        moved = (b.add(ops.Add(), x, b.add(ops.Mul(), step, y)) for x, y in ((p, unit), (qp, row)))
        return [b.add(ops.Div(), x, total) for x in moved], []

    def sweep(b: Builder, before: Values, _: Values) -> tuple[Values, Values]:
        p, qp, moving, goes_on = before

        def improve(b: Builder) -> Values:
            after, _ = compose.scan(b, partial(update, moving), [p, qp], [units, q, diagonal])
            return state(b, *after)

        return compose.if_(b, goes_on, improve, lambda _: before), []

    p = compose.full(b, diagonal.shape, 1 / count, float32)
    start = state(b, p, apply(b, ops.Div(), _sum(b, q), count))
    return compose.scan(b, sweep, start, [], _MAX_SWEEPS)[0][0]
