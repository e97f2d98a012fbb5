"""Recipes for composite operators."""

from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnweave import compose
from nnweave.composites import (
    GGML_FORMATS,
    Attention,
    DecodeBlocks,
    DequantizeBlocks,
    LogSoftmax,
    PackedFullyConnected,
    PackedGather,
    PackedWeights,
    Widen,
)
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
from nnweave.testing.recipes.indexing import indices_below
from nnweave.testing.recipes.table import FLOATS, Recipes

recipes = Recipes()


@recipes.of(LogSoftmax, elements=FLOATS)
def log_softmax(d: Draft, kind: Any, x: Value) -> Value:
    return d.b.add(LogSoftmax(d.pick(x.rank - 1, d.axis(x))), x)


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


_of_products = partial(
    recipes.of, elements=FLOATS[:1], ranks=(2, 1, 3), channels=True, special=False
)
_Weights: TypeAlias = tuple[PackedWeights, tuple[Value, ...]]


@_of_products(Widen, DequantizeBlocks, DecodeBlocks)
def packed_weights(d: Draft, kind: Any, x: Value) -> Value:
    """A product with the weights."""
    x = _in_whole_blocks(d, x) if kind is DecodeBlocks else x
    op, stored = _WEIGHTS[kind](d, d.size(), *static(x.shape[-1:]))
    return compose.fully_connected(d.b, x, d.b.add(op, *stored))


@_of_products(PackedFullyConnected)
def packed_fully_connected(d: Draft, kind: Any, x: Value) -> Value:
    source = d.pick(DecodeBlocks, DequantizeBlocks, Widen)
    x = _in_whole_blocks(d, x) if source is DecodeBlocks else x
    (depth,), channels = static(x.shape[-1:]), d.size()
    transposed = source is DequantizeBlocks and d.flag()
    op, stored = _WEIGHTS[source](d, *((depth, channels) if transposed else (channels, depth)))
    op = replace(op, int8_activations=d.flag())
    bias = d.operand(TensorType(float32, (channels,)))
    return d.b.add(PackedFullyConnected(op, transposed), x, bias, *stored)


@_of_products(PackedGather)
def packed_gather(d: Draft, kind: Any, x: Value) -> Value:
    source, rows = d.pick(DecodeBlocks, DequantizeBlocks), d.size()
    op, stored = _WEIGHTS[source](d, rows, 256 if source is DecodeBlocks else d.size())
    return d.b.add(PackedGather(op), indices_below(d, x.shape[:-1], [rows]), *stored)


def _in_whole_blocks(d: Draft, x: Value) -> Value:
    return d.input(x.type.with_shape((*x.shape[:-1], d.pick(256, 32, 96, 512))))


def _widen(d: Draft, channels: int, depth: int) -> _Weights:
    """Integers are quantized per channel."""
    element = d.pick(*(e for e in NARROW_TYPES.values() if depth % e.per_item == 0))
    spread, quant = depth**-0.5, None
    if element.widened != float32:
        quant = Quantization.of(spread / 2**element.bits * d.numbers.uniform(1, 2, channels), 0, 0)
    return Widen(quant), (_stored(d, element.dtype, (channels, depth), spread),)


def _dequantize_blocks(d: Draft, channels: int, depth: int) -> _Weights:
    op = DequantizeBlocks((channels, depth), d.pick(1, 1, 0), d.pick(32, 16, 128, 3))
    packed = (NARROW_TYPES[name].dtype for name in ("uint4", "int4", "uint2", "int2"))
    element = ElementType.of(d.pick(*packed, int8, uint8))
    codes = _stored(d, element.dtype, (channels, depth))
    real = d.pick(float32, float16, NARROW_TYPES["bfloat16"].dtype)
    spread = max(channels, depth) ** -0.5 / 2**element.bits
    scales = _stored(d, real, static(op.blocks), spread)
    if d.flag():
        zeros = _stored(d, d.pick(element.dtype, float32), static(op.blocks))
    else:
        zeros = d.b.constant(2 ** (element.bits - 1) * (element.widened == uint8), element.widened)
    return op, (codes, scales, zeros)


def _decode_blocks(d: Draft, channels: int, depth: int) -> _Weights:
    """Any bytes, but for the scales and offsets, which keep the sums near 1."""
    form = d.pick(*(form for form in GGML_FORMATS.values() if depth % form.size == 0))
    raw = d.numbers.integers(0, 256, (channels, depth // form.size, form.nbytes), uint8)
    spread = depth**-0.5 / 2**form.codes.bits / (64 if form.scale_factors else 1)
    for start in {form.scale, form.offset} - {None}:
        raw[..., start:][..., :2].view(float16)[...] = d.numbers.normal(
            0, spread, raw[..., :1].shape
        )
    return DecodeBlocks(form), (d.b.constant(raw.reshape(channels, -1)),)


_WEIGHTS = {Widen: _widen, DequantizeBlocks: _dequantize_blocks, DecodeBlocks: _decode_blocks}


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
