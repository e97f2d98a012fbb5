"""Recipes for composite operators."""

from typing import Any

import numpy as np

from nnweave.composites import Attention
from nnweave.ir import Array, Bindings, Dim, Shape, TensorType, Value
from nnweave.ir.types import bool_, int64
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import FLOATS, Recipes

recipes = Recipes()


@recipes.of(Attention, elements=FLOATS, ranks=(4,), channels=True, special=False)
def attention(d: Draft, kind: Any, query: Value) -> Value:
    batch, heads, queries, width = query.shape
    groups = d.pick(heads, 1, heads // 2 if isinstance(heads, int) and heads % 2 == 0 else heads)
    keys: Dim = queries + d.pick(0, d.size(65))
    key = d.input(d.like(query, (batch, groups, keys, width)))
    value = d.input(d.like(query, (batch, groups, keys, d.pick(width, d.size(33)))))
    op = Attention(
        scale=Bindings()(width) ** -0.5,
        softcap=d.pick(0.0, 0.0, 2.0),
        before=d.pick(None, None, 0, d.size(17)),
        after=d.pick(None, 0, 0, 2),
        zero_if_masked=d.flag(),
    )
    masks = []
    if op.has_window:
        masks.append(_positions(d, (d.pick(1, batch), 1, queries, 1), keys, op.zero_if_masked))
    for _ in range(d.pick(0, 1, 2)):
        shape = tuple(d.pick(dim, 1) for dim in (batch, heads, queries, keys))
        # A query may be left without a key only where its result is then specified.
        dtype = d.pick(query.dtype, bool_) if op.zero_if_masked else query.dtype
        masks.append(_mask(d, TensorType(dtype, shape), op.zero_if_masked))
    return d.b.add(op, query, key, value, *masks)


def _positions(d: Draft, shape: Shape, keys: Dim, may_stray: bool) -> Value:
    def draw(sizes: Bindings) -> Array:
        margin = 4 * may_stray
        return d.numbers.integers(-margin, sizes(keys) + margin, sizes.shape(shape))

    return d.fed(TensorType(int64, shape), draw)


def _mask(d: Draft, type_: TensorType, may_hide: bool) -> Value:
    def draw(sizes: Bindings) -> Array:
        data = d.data(type_, sizes.shape(type_.shape))
        return np.where(data < -0.5, -np.inf, data) if may_hide and type_.dtype != bool_ else data

    return d.fed(type_, draw)
