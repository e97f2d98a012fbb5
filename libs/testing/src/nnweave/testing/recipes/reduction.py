"""Recipes for operators that combine the elements along axes."""

from typing import Any

from nnweave import compose, ops
from nnweave.ir import Quantization, Value
from nnweave.ir.dims import bounds
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import FLOATS, INTEGERS, NUMBERS, REALS, Recipes

recipes = Recipes()


@recipes.of(ops.ReduceSum, elements=NUMBERS, special=False)
@recipes.of(ops.ReduceMean, elements=REALS, special=False)
@recipes.of(ops.ReduceMax, ops.ReduceMin)
def reduce(d: Draft, kind: Any, x: Value) -> Value:
    axes = d.pick([x.rank - 1], range(1, x.rank - 1) or [0], [d.axis(x), d.axis(x)], None)
    if issubclass(kind, ops.ReduceExtreme):
        return compose.reduce(d.b, kind, x, axes, skip_nan=d.flag())
    quant = d.result_quant(x, reach=30 if kind is ops.ReduceSum else 2)
    return compose.reduce(d.b, kind, x, axes, quant=quant)


@recipes.of(ops.ReduceProd, elements=FLOATS + INTEGERS, special=False)
def reduce_product(d: Draft, kind: Any, x: Value) -> Value:
    return compose.reduce(d.b, kind, x, [d.axis(x)])


@recipes.of(ops.ArgMax, ops.ArgMin, elements=NUMBERS)
def arg_extreme(d: Draft, kind: Any, x: Value) -> Value:
    return d.b.add(kind(d.axis(x), last=d.flag()), x)


@recipes.of(ops.TopK, elements=NUMBERS)
def top_k(d: Draft, kind: Any, x: Value) -> tuple[Value, ...]:
    size = x.shape[axis := d.axis(x)]
    k = d.pick(min(int(bounds(size)[0]), 3), 1, size)
    return d.b.add_all(ops.TopK(axis, k, largest=not d.flag()), x)


@recipes.of(ops.CumSum, elements=FLOATS + INTEGERS, special=False)
def cumulative_sum(d: Draft, kind: Any, x: Value) -> Value:
    return d.b.add(ops.CumSum(d.axis(x), d.flag(), d.flag()), x)


@recipes.of(ops.Softmax, elements=REALS)
def softmax(d: Draft, kind: Any, x: Value) -> Value:
    steps = 1 << 8 * x.dtype.itemsize
    usual = Quantization.of(1 / steps, 0 if x.dtype.kind == "u" else -steps // 2)
    quant = d.pick(usual, usual, d.quant(x.dtype, 1)) if x.quant else None
    return d.b.add(ops.Softmax(d.pick(x.rank - 1, d.axis(x)), d.pick(1.0, 0.4), quant=quant), x)


@recipes.of(ops.Normalize, elements=FLOATS, special=False)
def normalize(d: Draft, kind: Any, x: Value) -> Value:
    """The epsilon is large because two nearly equal elements magnify rounding by its root."""
    return d.b.add(ops.Normalize(d.pick(1e-3, 0.1), centre=not d.flag()), x)


@recipes.of(ops.Fft, elements=FLOATS, ranks=(2, 1, 3), special=False)
def fft(d: Draft, kind: Any, x: Value) -> Value:
    signal = d.input(x.type.with_shape((*x.shape, 2)))
    return d.b.add(ops.Fft(d.axis(x), inverse=d.flag()), signal)
