"""Recipes for composite operators."""

from typing import Any

import numpy as np

from nnweave import compose
from nnweave.composites import Attention, DequantizeBlocks, Widen
from nnweave.ir import (
    NARROW_TYPES,
    Array,
    Bindings,
    Dim,
    DType,
    ElementType,
    Quantization,
    Shape,
    TensorType,
    Value,
)
from nnweave.ir.dims import ceil_div, static
from nnweave.ir.types import bool_, float16, float32, int8, int64, uint8
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import FLOATS, Recipes

recipes = Recipes()


@recipes.of(Attention, elements=FLOATS, ranks=(4,), channels=True, special=False)
def attention(d: Draft, kind: Any, query: Value) -> Value:
    batch, heads, queries, width = query.shape
    groups = d.pick(heads, 1, heads // 2 if isinstance(heads, int) and heads % 2 == 0 else heads)
    keys: Dim = queries + d.pick(0, d.size(65))
    cache = d.pick(query.dtype, query.dtype, float16) if query.dtype == float32 else query.dtype
    key = d.input(TensorType(cache, (batch, groups, keys, width)))
    value = d.input(TensorType(cache, (batch, groups, keys, d.pick(width, d.size(33)))))
    op = Attention(
        scale=static([width])[0] ** -0.5,
        softcap=d.pick(0.0, 0.0, 2.0),
        before=d.pick(None, None, 0, d.size(17)),
        after=d.pick(None, 0, 0, 2),
        zero_if_masked=d.flag(),
        has_sinks=d.pick(False, False, True),
    )
    masks = []
    if op.has_window:
        masks.append(_positions(d, (d.pick(1, batch), 1, queries, 1), keys, op.zero_if_masked))
    if op.has_sinks:
        masks.append(d.input(d.like(query, (1, heads, 1, 1))))
    for _ in range(d.pick(0, 1, 2)):
        shape = tuple(d.pick(dim, 1) for dim in (batch, heads, queries, keys))
        # A query may be left without a key only where its result is then a number.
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


@recipes.of(Widen, elements=FLOATS[:1], ranks=(2, 1, 3), channels=True, special=False)
def widen(d: Draft, kind: Any, x: Value) -> Value:
    """A product with the weights, which are quantized per channel if they are integers."""
    (depth,), channels = static(x.shape[-1:]), d.size()
    element = d.pick(*(e for e in NARROW_TYPES.values() if depth % e.per_item == 0))
    spread, quant = depth**-0.5, None
    if element.widened != float32:
        quant = Quantization.of(spread / 2**element.bits * d.numbers.uniform(1, 2, channels), 0, 0)
    stored = _stored(d, element.dtype, (channels, depth), spread)
    return compose.fully_connected(d.b, x, d.b.add(Widen(quant), stored))


@recipes.of(DequantizeBlocks, elements=FLOATS[:1], ranks=(2, 1, 3), channels=True, special=False)
def dequantize_blocks(d: Draft, kind: Any, x: Value) -> Value:
    """A product with the weights."""
    (depth,), channels = static(x.shape[-1:]), d.size()
    op = DequantizeBlocks((channels, depth), d.pick(1, 1, 0), d.pick(32, 16, 128, 3))
    packed = (NARROW_TYPES[name].dtype for name in ("uint4", "int4", "uint2", "int2"))
    element = ElementType.of(d.pick(*packed, int8, uint8))
    codes = _stored(d, element.dtype, (channels, depth))
    real = d.pick(float32, float16, NARROW_TYPES["bfloat16"].dtype)
    scales = _stored(d, real, static(op.blocks), depth**-0.5 / 2**element.bits)
    if d.flag():
        zeros = _stored(d, d.pick(element.dtype, float32), static(op.blocks))
    else:
        zeros = d.b.constant(2 ** (element.bits - 1) * (element.widened == uint8), element.widened)
    return compose.fully_connected(d.b, x, d.b.add(op, codes, scales, zeros))


def _stored(d: Draft, dtype: DType, shape: tuple[int, ...], spread: float = 1) -> Value:
    """A constant of at least this many elements: any integers, or floats of about `spread`."""
    element = ElementType.of(dtype)
    if element.widened != float32:
        items = (*shape[:-1], *static([ceil_div(shape[-1], element.per_item)]))
        return d.b.constant(d.numbers.integers(0, 256, items, uint8).view(dtype))
    reals = d.numbers.normal(0, spread, shape).astype(float32)
    if element.name == "bfloat16":
        return d.b.constant((reals.view(np.uint32) >> 16).astype(np.uint16).view(dtype))
    return d.b.constant(reals, dtype)
