"""The standard's `Attention`, and ONNX Runtime's fused forms of it.

Heads are `[batch, heads, positions, width]`.
"""

import math

import numpy as np

from nnweave import compose, ops
from nnweave.composites import Attention
from nnweave.errors import ModelError
from nnweave.ir import MAX_EXTENT, Dim, Shape, Value, maximum, require, require_equal
from nnweave_onnx.attributes import REQUIRED
from nnweave_onnx.context import (
    Converter,
    Declined,
    LeftToFunction,
    NodeContext,
    Results,
    require_rank,
    require_rank_within,
)
from nnweave_onnx.operators.integer_products import matmul_integer_to_float
from nnweave_onnx.operators.matrices import matmul

_FIRST_OPSET, _PADDING_OPSET, _WINDOW_OPSET = 23, 24, 25
"""In which `Attention` came, began to pad short masks, and gained windows."""


def _heads(c: NodeContext, x: Value, count: Dim) -> Value:
    require_rank_within(x, "a query, key or value", least=3, most=4)
    if x.rank == 4:
        return x
    return c.transpose(c.reshape(x, *x.shape[:2], count, x.shape[2] // count), 0, 2, 1, 3)


def _merged(c: NodeContext, heads: Value) -> Value:
    batch, count, length, width = heads.shape
    return c.reshape(c.transpose(heads, 0, 2, 1, 3), batch, length, count * width)


def _only_default(c: NodeContext, **defaults: object) -> None:
    """ONNX Runtime's optimiser writes out attributes that it leaves at their defaults."""
    for name, default in defaults.items():
        value = c.text(name, default) if isinstance(default, str) else c.integer(name, default)
        if value != default:
            raise Declined(f"{name} must be {default}, but is {value}")


def _scale(c: NodeContext, query: Value) -> float:
    return c.real("scale", 0.0) or 1 / math.sqrt(c.fixed(query.shape[-1], "the heads' width"))


def _counted_from(c: NodeContext, first: Value, length: Dim) -> Value:
    """The positions of `length` queries, given the first's for all rows or for each."""
    return c.add(c.reshape(first, first.type.size, 1, 1, 1), c.positions((1, 1, length, 1), 2))


def _reach(keys: int) -> int | None:
    """How far a window reaches to one side. A negative number leaves that side open."""
    return keys if 0 <= keys <= MAX_EXTENT else None


def standard_attention(
    c: NodeContext,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> Results:
    """`lengths` counts the keys that are in use in each row."""
    precision = c.element_attribute("softmax_precision", "float32")
    is_mixed = value.dtype != query.dtype or precision == "float64" != query.dtype.name
    if c.opset < _FIRST_OPSET or c.wants(3) or is_mixed:
        raise LeftToFunction
    c.ignore("qk_matmul_output_mode")  # it concerns output 3
    require(query.rank == key.rank == value.rank, "the query, key and value must have one rank")
    is_flat = query.rank == 3
    query = _heads(c, query, c.integer("q_num_heads", REQUIRED if is_flat else 0))
    groups = c.integer("kv_num_heads", REQUIRED if is_flat else 0)
    key, value = _heads(c, key, groups), _heads(c, value, groups)
    scale, width = c.real("scale", None), query.shape[3]
    if scale is None:
        if not isinstance(width, int):
            raise LeftToFunction
        scale = 1 / math.sqrt(width)
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    first = c.b.from_dims(0)
    if past_key is not None and past_value is not None:
        key = compose.concat(c.b, [past_key, key], 2)
        value = compose.concat(c.b, [past_value, value], 2)
        first = c.b.from_dims(past_key.shape[2])
    elif lengths is not None:
        first = c.sub(lengths, c.b.from_dims(query.shape[2]))
    masks = [] if mask is None else [_standard_mask(c, mask, key)]
    if lengths is not None:
        ends = c.reshape(lengths, lengths.type.size, 1, 1, 1)
        masks.append(c.less(c.positions(key.shape[2:3], 0), ends))
    before = after = None
    if c.opset >= _WINDOW_OPSET:
        before, after = (_reach(c.integer(f"{side}_window_size", -1)) for side in ("left", "right"))
    after = 0 if c.flag("is_causal") else after
    softcap = max(c.real("softcap", 0.0), 0.0)
    op = Attention(scale, softcap, before, after, zero_if_masked=bool(masks) or before is not None)
    if op.has_window:
        masks.insert(0, _counted_from(c, first, query.shape[2]))
    y = c.b.add(op, query, key, value, *masks)
    return _merged(c, y) if is_flat else y, key, value


def _standard_mask(c: NodeContext, mask: Value, key: Value) -> Value:
    """A mask that is too short hides the keys that it does not reach."""
    require_rank_within(mask, "attn_mask", least=0, most=4)
    is_boolean = mask.dtype == bool
    mask = compose.with_rank(c.b, mask if is_boolean else c.cast(mask, key.dtype), 4)
    if c.opset < _PADDING_OPSET:
        return mask
    pads = [(0, 0)] * 3 + [(0, key.shape[2] - mask.shape[3])]
    return compose.pad(c.b, mask, pads, value=0 if is_boolean else -math.inf)


def _padding(c: NodeContext, mask: Value, scores: Shape) -> Value:
    """Which keys a mask hides. It holds flags, or each row's end and perhaps its start."""
    require_rank_within(mask, "the mask", least=1, most=3)
    if mask.rank > 1:
        return c.less(compose.unsqueeze(c.b, mask, range(1, 5 - mask.rank)), 1)
    batch = scores[0]
    keys = c.cast(c.positions(scores, 3), mask.dtype)
    has_starts = mask.shape[0] != batch and c.fixed(mask.shape[0] - batch, "the mask's length")
    if has_starts:
        ends, starts = (c.along(x, 0, 4) for x in compose.split(c.b, mask, 0, [batch, batch]))
        return c.apply(ops.Or(), c.less(keys, starts), c.apply(ops.LessEqual(), ends, keys))
    return c.apply(ops.LessEqual(), c.along(mask, 0, 4), keys)


def _attend(
    c: NodeContext, heads: list[Value], past_length: Dim, mask: Value | None, bias: Value | None
) -> Value:
    query, key, _ = heads
    length, total = query.shape[2], key.shape[2]
    masks = [] if bias is None else [compose.with_rank(c.b, bias, 4)]
    penalty = c.real("mask_filter_value", -1e4)
    if mask is not None:
        hidden = _padding(c, mask, (*query.shape[:3], total))
        masks.append(c.where(hidden, penalty, compose.scalar(c.b, 0, query)))
    is_causal = c.flag("unidirectional") and length != 1
    if is_causal:
        now = _counted_from(c, c.b.from_dims(past_length), length)
        if total != past_length + length:  # ONNX Runtime hides no key from the last query
            is_earlier = c.less(c.positions(now.shape, 2), c.b.from_dims(length - 1))
            now = c.where(is_earlier, now, c.b.from_dims(total))
        masks.insert(0, now)
    after = 0 if is_causal else None
    op = Attention(_scale(c, query), after=after, zero_if_masked=is_causal and bias is not None)
    return _merged(c, c.b.add(op, *heads, *masks))


def _self_attention(
    c: NodeContext, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> Results:
    _only_default(c, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    parts = compose.split(c.b, projected, 2, c.integers("qkv_hidden_sizes", ()) or 3)
    require_equal(len(parts), 3, "the number of qkv_hidden_sizes")
    query, *cache = (_heads(c, x, c.integer("num_heads")) for x in parts)
    if past is not None:
        require_rank(past, 5, "the past")
        cache = [
            compose.concat(c.b, [compose.take(c.b, past, 0, index), fresh], 2)
            for index, fresh in enumerate(cache)
        ]
    y = _attend(c, [query, *cache], cache[0].shape[2] - query.shape[2], mask, bias)
    return (y, compose.stack(c.b, cache, 0)) if c.wants(1) else y


def attention(
    c: NodeContext,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
) -> Results:
    return _self_attention(c, matmul(c, x, w, bias), mask, past, score_bias)


def quantized_attention(
    c: NodeContext,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
) -> Results:
    projected = matmul_integer_to_float(c, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(c, projected, mask, past, None)


def multi_head_attention(
    c: NodeContext,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
) -> Results:
    parts = [query, key, value]
    if bias is not None:  # keys and values that come as heads are projected already
        biases = compose.split(c.b, bias, 0, [query.shape[-1], query.shape[-1], -1])
        parts = [x if x.rank == 4 else c.add(x, b) for x, b in zip(parts, biases, strict=True)]
    query, key, value = (_heads(c, x, c.integer("num_heads")) for x in parts)
    fresh = key.shape[2]
    if past_key is not None and past_value is not None:
        key = compose.concat(c.b, [past_key, key], 2)
        value = compose.concat(c.b, [past_value, value], 2)
    return _attend(c, [query, key, value], key.shape[2] - fresh, mask, score_bias), key, value


def _rotated(
    c: NodeContext, heads: Value, positions: Value, cos: Value, sin: Value, interleaved: bool
) -> Value:
    """Turn pairs of each head's first elements by angles looked up at `[batch, length]`."""
    require_rank(cos, 2, "the cosines")
    cos, sin = (
        compose.unsqueeze(c.b, c.apply(ops.Gather(0), table, positions), [1])
        for table in (cos, sin)
    )
    half = cos.shape[-1]
    layout, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    turning, rest = compose.split(c.b, heads, 3, [2 * half, -1])
    pairs = c.reshape(turning, *heads.shape[:3], *layout)
    x, y = compose.unstack(c.b, pairs, axis)
    turned = c.sub(c.mul(x, cos), c.mul(y, sin)), c.add(c.mul(y, cos), c.mul(x, sin))
    result = c.reshape(compose.stack(c.b, turned, axis), *turning.shape)
    return result if rest.shape[3] == 0 else compose.concat(c.b, [result, rest], 3)


def rotary_embedding(c: NodeContext, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    _only_default(c, is_packed_batching=0)
    c.ignore("scale")  # the tables hold it
    if width := c.integer("rotary_embedding_dim", 0):  # the tables may be as wide as a whole head
        cos, sin = (compose.narrow(c.b, table, -1, 0, width // 2) for table in (cos, sin))
        require(c.integer("num_heads", 0) or x.rank == 4, "rotary_embedding_dim needs num_heads")
    heads = _heads(c, x, c.integer("num_heads", 0) or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.rank < 2:  # the first position
        positions = c.add(c.reshape(positions, 1, 1), c.positions(heads.shape[2:3], 0))
    turned = _rotated(c, heads, positions, cos, sin, c.flag("interleaved"))
    return turned if x.rank == 4 else _merged(c, turned)


def group_query_attention(
    c: NodeContext,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
) -> Results:
    """`last` is the position of each row's last token, and `total` the longest row's length.

    Each of the `shared` heads of keys and values serves a group of the query's heads.
    """
    _only_default(c, qk_output=0, causal=1, sliding_window_cache=0, kv_cache_bit_width=0)
    _only_default(c, k_quant_type="NONE", v_quant_type="NONE")
    c.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")  # for inputs that are refused
    if c.integer("smooth_softmax", 0) == 1:
        raise Declined("smooth_softmax is not supported")
    count, shared = c.integer("num_heads"), c.integer("kv_num_heads")
    if key is None or value is None:
        packed = _heads(c, query, count + 2 * shared)
        query, key, value = compose.split(c.b, packed, 1, [count, shared, shared])
    query = _heads(c, query, count)
    key = _heads(c, key, shared)
    value = _heads(c, value, shared)
    batch, _, length, _ = query.shape
    ends = c.reshape(c.cast(last, np.int64), -1, 1)
    # A padded prompt is shorter than `length`, and starts at 0 like any other.
    starts = c.apply(ops.Maximum(), c.sub(ends, c.b.from_dims(length - 1)), 0)
    rows = c.add(starts, c.positions((length,), 0))
    interleaved = c.flag("rotary_interleaved")
    if c.flag("do_rotary"):
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        turns = rows if positions is None else _given_positions(c, positions, length, total)
        query, key = (_rotated(c, x, turns, cos, sin, interleaved) for x in (query, key))
    rows = c.reshape(rows, batch, 1, length, 1)
    size = c.dim(total, "total_sequence_length")
    key = _cached(c, past_key, key, rows, size)
    value = _cached(c, past_value, value, rows, size)
    newest = c.apply(ops.Minimum(), rows, c.reshape(ends, -1, 1, 1, 1))  # padding is never seen
    masks = []
    if score_bias is not None:  # it need not cover the room that the cache has to spare
        require_rank(score_bias, 4, "attention_bias")
        spare = key.shape[2] - score_bias.shape[3]
        masks.append(compose.pad(c.b, score_bias, [(0, 0)] * 3 + [(0, spare)]))
    window = c.integer("local_window_size", -1)
    require(window, "local_window_size must not be 0, which would hide every key")
    softcap = max(c.real("softcap", 0.0), 0.0)
    op = Attention(_scale(c, query), softcap, _reach(window - 1), 0, zero_if_masked=bool(masks))
    # The cache's spare room may hold anything, and a weight of 0 would not hide a NaN.
    is_spare = c.less(c.reshape(ends, -1, 1, 1, 1), c.positions(value.shape, 2))
    attended = c.b.add(op, query, key, c.where(is_spare, 0, value), newest, *masks)
    return _merged(c, attended), key, value


def _given_positions(c: NodeContext, positions: Value, length: Dim, total: Value) -> Value:
    """On a first prompt, which has no past, every row counts on from the very first position."""
    first = compose.narrow(c.b, c.reshape(positions, 1, -1), 1, 0, 1)
    counted = c.add(first, c.positions((length,), 0))
    is_first = c.apply(ops.Equal(), c.cast(c.reshape(total), np.int64), c.b.from_dims(length))
    return c.where(is_first, counted, positions)


def _cached(c: NodeContext, past: Value | None, fresh: Value, rows: Value, size: Dim) -> Value:
    """The cache, grown to at least `size` positions, with `fresh` written at `rows`."""
    past = past or compose.narrow(c.b, fresh, 2, 0, 0)
    require_rank(past, 4, "the past")
    grown = compose.pad(c.b, past, [(0, 0), (0, 0), (0, maximum(size - past.shape[2], 0)), (0, 0)])
    return c.b.add(ops.ScatterElements(2), grown, compose.expand(c.b, rows, fresh.shape), fresh)


OPERATORS: dict[str, Converter] = {
    "Attention": standard_attention,
    "com.microsoft.Attention": attention,
    "com.microsoft.GroupQueryAttention": group_query_attention,
    "com.microsoft.MultiHeadAttention": multi_head_attention,
    "com.microsoft.QAttention": quantized_attention,
    "com.microsoft.RotaryEmbedding": rotary_embedding,
}
