"""Adds operators to a graph that sum up its tensors, so that they are compiled with it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Value, float32


def summaries(
    b: Builder, values: Sequence[Value], summarize: Callable[[Value, Mapping[Value, Value]], Value]
) -> Value:
    """The vectors that `summarize(value, those so far)` builds, end to end.

    Each runs as soon as its tensor is written, while the cache still holds it. They leave as one
    tensor, as each that leaves a compiled part costs microseconds.
    """
    wanted = set(values)
    done: dict[Value, Value] = {}

    def follow(written: Sequence[Value]) -> None:
        for value in written:
            if value in wanted:
                done[value] = summarize(value, done)

    # The builder appends, so the nodes are put back one at a time, each before its summaries.
    nodes, b.graph.nodes = b.graph.nodes, []
    follow(b.graph.inputs)
    for node in nodes:
        b.graph.nodes.append(node)
        follow(node.outputs)
    return compose.concat(b, [done[value] for value in values] or [b.constant([], float32)], 0)


def extremes(b: Builder, values: Sequence[Value]) -> Value:
    """Each tensor's least and greatest element in turn, NaN aside; reversed if it has none."""

    def summarize(value: Value, done: Mapping[Value, Value]) -> Value:
        if value.op and _keeps_order(value) and not done.keys().isdisjoint(value.operands):
            operands = (done.get(v) or compose.reshape_to(b, v, ()) for v in value.operands)
            return b.add(value.op, *operands)
        while value not in done and isinstance(value.op, ops.Reshape | ops.Transpose):
            (value,) = value.operands
        if value in done:
            return done[value]
        axes = tuple(range(value.rank))
        ends = (b.add(kind(axes, skip_nan=True), value) for kind in (ops.ReduceMin, ops.ReduceMax))
        pair = compose.concat(b, [compose.reshape_to(b, end, (1,)) for end in ends], 0)
        return compose.cast(b, pair, float32)

    return summaries(b, values, summarize)


def _keeps_order(value: Value) -> bool:
    """Whether its extremes are those of its one varying operand, put through its operator."""
    if value.dtype != float32:
        return False
    if isinstance(value.op, ops.Add | ops.Sub | ops.Mul | ops.Div):
        commutes = isinstance(value.op, ops.Add | ops.Mul)
        candidates = value.operands if commutes else value.operands[1:]
        least = 0 if isinstance(value.op, ops.Mul | ops.Div) else -np.inf
        numbers = (v.data.item() for v in candidates if v.data is not None and v.data.size == 1)
        return any(least < number < np.inf for number in numbers)
    return isinstance(value.op, ops.Clip | ops.Sigmoid | ops.Tanh)
