"""Recipes for operators that hold graphs."""

from typing import Any

from nnweave import compose, ops
from nnweave.ir import Builder, TensorType, Value
from nnweave.ir.dims import static
from nnweave.ir.types import int32
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import FLOATS, Recipes

recipes = Recipes()


@recipes.of(ops.Scan, elements=FLOATS[:1], ranks=(3,), channels=True, special=False)
def recurrent_layer(d: Draft, kind: Any, x: Value) -> tuple[Value, ...]:
    layer: Any
    layer, count, states = d.pick((compose.lstm, 4, 2), (compose.gru, 3, 1), (compose.rnn, 1, 1))
    (depth,), hidden = static(x.shape[2:]), d.size(33)

    def weights(*shape: int) -> Value:
        # Small recurrent weights damp rounding errors from step to step.
        return d.b.constant(d.numbers.normal(0, 0.5 / shape[-1] ** 0.5, shape), x.dtype)

    rows = count * hidden
    gates = compose.Gates(weights(rows, depth), weights(rows, hidden), weights(rows))
    initial = [d.operand(x.type.with_shape((x.shape[1], hidden))) for _ in range(states)]
    lengths = d.input(TensorType(int32, x.shape[1:2])) if d.pick(False, False, True) else None
    return tuple(layer(d.b, x, gates, *initial, reverse=d.flag(), lengths=lengths))


@recipes.of(ops.If, elements=FLOATS[:1], ranks=(2,), special=False)
def branch(d: Draft, kind: Any, x: Value) -> list[Value]:
    condition = compose.apply(d.b, ops.Less(), d.input(x.type.with_shape(())), 0)
    copies = d.pick(1, 2)
    return compose.if_(
        d.b,
        condition,
        lambda b: [b.add(ops.Neg(), x)],
        lambda b: [compose.concat(b, [b.add(ops.Abs(), x)] * copies, 0)],
    )


@recipes.of(ops.While, elements=FLOATS[:1], ranks=(2,), special=False)
def loop(d: Draft, kind: Any, x: Value) -> list[Value]:
    grows, limit = d.flag(), d.input(TensorType(int32, ()))

    def body(b: Builder, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        count, total = compose.apply(b, ops.Add(), carried[0], 7), carried[1]
        total = b.add(ops.Concat(0) if grows else ops.Add(), total, x)
        return b.add(ops.Less(), count, limit), [count, total], [count]

    start = d.b.constant(-10, int32)
    last, stacked = compose.while_(d.b, d.b.add(ops.Less(), start, limit), body, [start, x])
    return last + stacked
