"""Recipes for operators whose indices are data."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from nnweave import ops
from nnweave.ir import Array, Bindings, Dim, Shape, TensorType, Value, fresh_symbol, require
from nnweave.ir.types import float32, int32, int64
from nnweave.ops.indexing import Combine
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import BOOLEANS, FLOATS, NUMBERS, Recipes

recipes = Recipes()
_RANKS = (3, 1, 2, 4)


def indices_below(d: Draft, shape: Shape, limits: Sequence[Dim]) -> Value:
    """Negative and repeated indices, below one limit or one for each place on the last axis."""
    require(0 not in limits, "an empty axis has no index")
    dtype = d.pick(int32, int64)

    def draw(sizes: Bindings) -> Array:
        ends = np.squeeze(sizes.shape(limits))
        return np.asarray(d.numbers.integers(-ends, ends, sizes.shape(shape)), dtype)

    return d.fed(TensorType(dtype, shape), draw)


def _scatter(
    d: Draft, kind: Any, x: Value, indices: Value, shape: Shape, **attributes: Any
) -> Value:
    combine = "replace" if x.quant else d.pick(*get_args(Combine))
    updates = d.operand(x.type.with_shape(shape))
    return d.b.add(kind(combine=combine, **attributes), x, indices, updates)


@recipes.of(ops.Gather, ranks=_RANKS)
def gather(d: Draft, kind: Any, x: Value) -> Value:
    axis = d.pick(0, d.axis(x))
    batch_axes = d.pick(0, 0, d.random.randint(0, axis))
    shape = x.shape[:batch_axes] + d.pick((5,), (), (2, 3), (17,))
    return d.b.add(ops.Gather(axis, batch_axes), x, indices_below(d, shape, [x.shape[axis]]))


@recipes.of(ops.GatherElements, ranks=_RANKS)
@recipes.of(ops.ScatterElements, elements=NUMBERS, ranks=_RANKS, special=False)
def by_element(d: Draft, kind: Any, x: Value) -> Value:
    along = d.axis(x)
    shape = tuple(
        d.size(9) if axis == along else d.pick(dim, (dim + 1) // 2)
        for axis, dim in enumerate(x.shape)
    )
    indices = indices_below(d, shape, [x.shape[along]])
    if kind is ops.GatherElements:
        return d.b.add(ops.GatherElements(along), x, indices)
    return _scatter(d, kind, x, indices, shape, axis=along)


@recipes.of(ops.GatherND, ranks=_RANKS)
@recipes.of(ops.ScatterND, elements=NUMBERS, ranks=_RANKS, special=False)
def by_slice(d: Draft, kind: Any, x: Value) -> Value:
    batch_axes = d.pick(0, 0, min(x.rank - 1, 1)) if kind is ops.GatherND else 0
    end = d.pick(*range(batch_axes + 1, x.rank + 1))
    rows = x.shape[:batch_axes] + d.pick((5,), (), (2, 3))
    indices = indices_below(d, (*rows, end - batch_axes), x.shape[batch_axes:end])
    if kind is ops.GatherND:
        return d.b.add(ops.GatherND(batch_axes), x, indices)
    return _scatter(d, kind, x, indices, rows + x.shape[end:])


@recipes.of(ops.NonZero, elements=BOOLEANS, ranks=_RANKS)
def nonzero(d: Draft, kind: Any, x: Value) -> Value:
    return d.b.add(ops.NonZero(fresh_symbol()), x)


@recipes.of(ops.NonMaxSuppression, elements=FLOATS[:1], ranks=(1,), special=False)
def non_max_suppression(d: Draft, kind: Any, x: Value) -> Value:
    batch, classes = d.pick(1, 2), d.pick(1, 3)
    boxes = d.input(TensorType(float32, (batch, *x.shape, 4)))
    scores = d.input(TensorType(float32, (batch, classes, *x.shape)))
    limit = d.b.constant(d.pick(10, 0, 1, 1000), int64)
    thresholds = (d.b.constant(d.pick(*pair), float32) for pair in ((0.3, 0.05), (0, -9)))
    return d.b.add(ops.NonMaxSuppression(fresh_symbol()), boxes, scores, limit, *thresholds)


@recipes.of(ops.TreeEnsemble, elements=FLOATS, ranks=(2,), channels=True)
def tree_ensemble(d: Draft, kind: Any, x: Value) -> Value:
    """Branches lead to any later node, so the trees are deep and share their parts."""
    draw, (_, columns) = d.numbers, x.shape
    require(isinstance(columns, int) and columns, "trees need features")
    assert isinstance(columns, int)
    branches, leaves, width = d.pick(60, 0, 3), 20, d.pick(1, 3, 19)
    targets = width + d.pick(0, 2)
    later = np.arange(branches)[:, None] + draw.integers(1, 8, (branches, 2))
    bounds = draw.choice([-np.inf, -1, -0.3, -0.0, 0.2, 1, np.inf, np.nan], (branches, 2))
    forest = ops.Forest(
        roots=draw.integers(-1, branches, d.pick(11, 1, 8)),
        features=draw.choice(columns, branches),
        bounds=bounds.astype(x.dtype),
        children=np.where(later < branches, later, ~draw.integers(0, leaves, later.shape)),
        weights=draw.standard_normal((leaves, width)).astype(x.dtype),
        first_targets=draw.integers(0, targets - width + 1, leaves),
        targets=targets,
    )
    return d.b.add(ops.TreeEnsemble(forest, d.pick(*get_args(ops.Aggregate))), x)
