"""Recipes for operators that move elements, or make them from sizes."""

from typing import Any, get_args

from nnweave import compose, ops
from nnweave.ir import Dim, Value
from nnweave.ir.dims import product
from nnweave.ir.types import int32, int64
from nnweave.ops.movement import PadMode
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import FLOATS, INTEGERS, Recipes

recipes = Recipes()


@recipes.of(ops.Reshape)
def reshape(d: Draft, kind: Any, x: Value) -> Value:
    cut = d.axis(x)
    merged = (product(x.shape[:cut]), product(x.shape[cut:]))
    shape = d.pick(merged, x.shape[::-1], (*x.shape[:cut], 1, *x.shape[cut:]))
    return d.b.add(ops.Reshape(shape), x)


@recipes.of(ops.Transpose, ranks=(4, 2, 3, 5))
def transpose(d: Draft, kind: Any, x: Value) -> Value:
    shuffled = tuple(d.random.sample(range(x.rank), x.rank))
    return d.b.add(ops.Transpose(d.pick((*range(1, x.rank), 0), shuffled, shuffled)), x)


@recipes.of(ops.Slice)
def slice_(d: Draft, kind: Any, x: Value) -> Value:
    def some(dim: Dim) -> tuple[Dim | None, Dim | None, int]:
        latter, former = (dim // 2, None, 1), (None, (dim + 1) // 2, 1)
        return d.pick(latter, former, (None, None, 2), (None, None, -1), (None, None, -3))

    axes = d.axis(x), d.axis(x)
    return compose.strided_slice(d.b, x, {axis: some(x.shape[axis]) for axis in axes})


@recipes.of(ops.Concat)
def concat(d: Draft, kind: Any, x: Value) -> Value:
    axis = d.axis(x)
    shapes = [(*x.shape[:axis], d.size(17), *x.shape[axis + 1 :]) for _ in range(d.pick(1, 2, 4))]
    parts = [d.operand(x.type.with_shape(shape), special=True) for shape in shapes]
    parts.insert(d.pick(0, 1), x)
    return d.b.add(ops.Concat(axis), *parts)


@recipes.of(ops.Pad)
def pad(d: Draft, kind: Any, x: Value) -> Value:
    inner = range(1, x.rank - 1) if x.rank > 2 else range(x.rank)
    axes = d.pick(inner, inner, [d.axis(x), d.axis(x)])
    pads = [(d.pick(1, 0, 2), d.pick(1, 0, 3)) if i in axes else (0, 0) for i in range(x.rank)]
    mode: Any = d.pick("constant", "constant", *get_args(PadMode))
    return compose.pad(d.b, x, pads, mode, d.pick(None, None, 1))


@recipes.of(ops.Broadcast, ranks=(3, 0, 1, 2))
def broadcast(d: Draft, kind: Any, x: Value) -> Value:
    shape = (d.pick(3, 2), *(d.size(17) if dim == 1 else dim for dim in x.shape))
    return d.b.add(ops.Broadcast(shape), x)


@recipes.of(ops.Iota, elements=INTEGERS + FLOATS, ranks=(1,))
def iota(d: Draft, kind: Any, x: Value) -> Value:
    return d.b.add(ops.Add(), x, d.b.add(ops.Iota(x.shape[0], x.dtype)))


@recipes.of(ops.DimValues, elements=INTEGERS[:1], ranks=(2,))
def dim_values(d: Draft, kind: Any, x: Value) -> Value:
    return d.b.add(ops.DimValues((*x.shape, x.type.size // 3), (3,), d.pick(int64, int32)))


@recipes.of(ops.Random, elements=FLOATS[:1])
def random(d: Draft, kind: Any, x: Value) -> Value:
    """Backends may draw different numbers, so only their range is compared."""
    uniform = d.b.add(ops.Random(x.shape, "uniform", d.pick(None, 7)))
    return d.b.add(ops.Add(), x, d.b.add(ops.Floor(), uniform))
