"""ONNX Runtime's fused attention. The standard's `Attention` is expanded from its definition.

Heads are `[batch, heads, positions, width]`.
"""

import math

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ModelError
from nnweave.ir import Dim, Value, require, require_equal
from nnweave.ir.dims import maximum
from nnweave_onnx.context import (
    Converter,
    Declined,
    NodeContext,
    Results,
    require_rank,
    require_rank_within,
)
from nnweave_onnx.operators.integer_products import matmul_integer_to_float
from nnweave_onnx.operators.matrices import matmul

_LOWEST = float(np.finfo(np.float32).min)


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


def _scores(c: NodeContext, query: Value, key: Value) -> Value:
    scale = c.real("scale", 0.0) or 1 / math.sqrt(c.fixed(query.shape[-1], "the heads' width"))
    return c.mul(matmul(c, query, compose.move_axis(c.b, key, -1, -2)), scale)


def _padding(c: NodeContext, mask: Value, scores: Value) -> Value:
    """Which keys a mask hides. It holds flags, or each row's end and perhaps its start."""
    require_rank_within(mask, "the mask", least=1, most=3)
    if mask.rank > 1:
        return c.less(compose.unsqueeze(c.b, mask, range(1, 5 - mask.rank)), 1)
    batch = scores.shape[0]
    keys = c.cast(c.positions(scores.shape, 3), mask.dtype)
    has_starts = mask.shape[0] != batch and c.fixed(mask.shape[0] - batch, "the mask's length")
    if has_starts:
        ends, starts = (c.along(x, 0, 4) for x in compose.split(c.b, mask, 0, [batch, batch]))
        return c.apply(ops.Or(), c.less(keys, starts), c.apply(ops.LessEqual(), ends, keys))
    return c.apply(ops.LessEqual(), c.along(mask, 0, 4), keys)


def _attend(
    c: NodeContext, heads: list[Value], past_length: Dim, mask: Value | None, bias: Value | None
) -> Value:
    query, key, value = heads
    scores = c.add_optional(_scores(c, query, key), bias)
    penalty = c.real("mask_filter_value", -1e4)
    if mask is not None:
        scores = c.add(scores, c.mul(c.cast(_padding(c, mask, scores), scores.dtype), penalty))
    length, total = scores.shape[2:]
    if c.flag("unidirectional") and length != 1:
        now = c.add(c.positions(scores.shape, 2), c.b.from_dims(past_length))
        if total != past_length + length:  # ONNX Runtime hides no key from the last query
            is_earlier = c.less(c.positions(scores.shape, 2), c.b.from_dims(length - 1))
            now = c.where(is_earlier, now, c.b.from_dims(total))
        scores = c.where(c.less(now, c.positions(scores.shape, 3)), _LOWEST, scores)
    return _merged(c, matmul(c, c.apply(ops.Softmax(3), scores), value))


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
    batch, _, length, width = query.shape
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
    grouped = c.reshape(query, batch, shared, count // shared * length, width)
    scores = c.reshape(_scores(c, grouped, key), batch, count, length, key.shape[2])
    if (cap := c.real("softcap", 0.0)) > 0:
        scores = c.mul(c.apply(ops.Tanh(), c.div(scores, cap)), cap)
    newest = c.apply(ops.Minimum(), rows, c.reshape(ends, -1, 1, 1, 1))  # padding is never seen
    if score_bias is not None:  # it need not cover the room that the cache has to spare
        require_rank(score_bias, 4, "attention_bias")
        spare = key.shape[2] - score_bias.shape[3]
        scores = c.add(scores, compose.pad(c.b, score_bias, [(0, 0)] * 3 + [(0, spare)]))
    scores = _causal(c, scores, newest)
    weights = c.reshape(c.apply(ops.Softmax(3), scores), *grouped.shape[:3], key.shape[2])
    return _merged(c, c.reshape(matmul(c, weights, value), *query.shape)), key, value


def _given_positions(c: NodeContext, positions: Value, length: Dim, total: Value) -> Value:
    """On a first prompt, which has no past, every row counts on from the very first position."""
    first = compose.narrow(c.b, c.reshape(positions, 1, -1), 1, 0, 1)
    counted = c.add(first, c.positions((length,), 0))
    is_first = c.apply(ops.Equal(), c.cast(c.reshape(total), np.int64), c.b.from_dims(length))
    return c.where(is_first, counted, positions)


def _causal(c: NodeContext, scores: Value, newest: Value) -> Value:
    """Hide from each query the keys after position `newest`, and those before its window."""
    ages = c.sub(newest, c.positions(scores.shape, 3))
    scores = c.where(c.less(ages, 0), _LOWEST, scores)
    window = c.integer("local_window_size", -1)
    require(window, "local_window_size must not be 0, which would hide every key")
    return scores if window < 0 else c.where(c.less(ages, window), scores, _LOWEST)


def _cached(c: NodeContext, past: Value | None, fresh: Value, rows: Value, size: Dim) -> Value:
    """The cache, grown to at least `size` positions, with `fresh` written at `rows`."""
    past = past or compose.narrow(c.b, fresh, 2, 0, 0)
    require_rank(past, 4, "the past")
    grown = compose.pad(c.b, past, [(0, 0), (0, 0), (0, maximum(size - past.shape[2], 0)), (0, 0)])
    return c.b.add(ops.ScatterElements(2), grown, compose.expand(c.b, rows, fresh.shape), fresh)


OPERATORS: dict[str, Converter] = {
    "com.microsoft.Attention": attention,
    "com.microsoft.GroupQueryAttention": group_query_attention,
    "com.microsoft.MultiHeadAttention": multi_head_attention,
    "com.microsoft.QAttention": quantized_attention,
    "com.microsoft.RotaryEmbedding": rotary_embedding,
}
