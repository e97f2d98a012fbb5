"""The operators that add to a KV cache: `Concat`, and `GroupQueryAttention`, which attends too."""

import numpy as np

from nnweave import compose, ops
from nnweave.composites import Attention
from nnweave.errors import ModelError
from nnweave.ir import Dim, Value, maximum, require
from nnweave_onnx.context import (
    Converter,
    NodeContext,
    Results,
    require_rank,
)
from nnweave_onnx.operators.heads import (
    merge_heads,
    only_default,
    score_scale,
    split_heads,
    window_reach,
)
from nnweave_onnx.operators.rotary import rotated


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
    sinks: Value | None = None,
) -> Results:
    """`last` is the position of each row's last token, and `total` the longest row's length.

    Each of the `shared` heads of keys and values serves a group of the query's heads.
    """
    only_default(c, qk_output=0, causal=1, sliding_window_cache=0, kv_cache_bit_width=0)
    only_default(c, k_quant_type="NONE", v_quant_type="NONE")
    c.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")  # for inputs that are refused
    count, shared = c.integer("num_heads"), c.integer("kv_num_heads")
    if c.integer("smooth_softmax", 0) == 1 and sinks is None:
        sinks = compose.expand(c.b, compose.scalar(c.b, 0, query), (count,))
    if key is None or value is None:
        packed = split_heads(c, query, count + 2 * shared)
        query, key, value = compose.split(c.b, packed, 1, [count, shared, shared])
    query = split_heads(c, query, count)
    key = split_heads(c, key, shared)
    value = split_heads(c, value, shared)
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
        query, key = (rotated(c, x, turns, cos, sin, interleaved) for x in (query, key))
    rows = c.reshape(rows, batch, 1, length, 1)
    state = past_key and c.b.state_of(_before_widening(past_key))
    is_fixed = state and state.axis is None  # then the run need not stop to read `total`
    size = 0 if is_fixed else c.dim(total, "total_sequence_length")
    key = _cached(c, past_key, key, rows, size)
    value = _cached(c, past_value, value, rows, size)
    newest = c.apply(ops.Minimum(), rows, c.reshape(ends, -1, 1, 1, 1))  # padding is never seen
    masks = []
    if score_bias is not None:  # it need not cover the room that the cache has to spare
        require_rank(score_bias, 4, "attention_bias")
        spare = key.shape[2] - score_bias.shape[3]
        masks.append(compose.pad_axis(c.b, score_bias, 3, 0, spare))
    window = c.integer("local_window_size", -1)
    require(window, "local_window_size must not be 0, which would hide every key")
    softcap = max(c.real("softcap", 0.0), 0.0)
    scale, before = score_scale(c, query), window_reach(window - 1)
    op = Attention(scale, softcap, before, 0, bool(masks), has_sinks=sinks is not None)
    logits = [] if sinks is None else [c.reshape(sinks, 1, count, 1, 1)]
    attended = c.b.add(op, query, key, value, newest, *logits, *masks)
    return merge_heads(c, attended), c.cast(key, query.dtype), c.cast(value, query.dtype)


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
    past, fresh = _as_stored(c, past, fresh)
    grown = compose.pad_axis(c.b, past, 2, 0, maximum(size - past.shape[2], 0))
    return c.b.add(ops.ScatterElements(2), grown, compose.expand(c.b, rows, fresh.shape), fresh)


def _before_widening(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, ops.Cast) and x.operands[0].dtype == np.float16 else x


def _as_stored(c: NodeContext, first: Value, *others: Value) -> list[Value]:
    """In float16 if the first is such a state, which can then be updated in place."""
    source = _before_widening(first)
    if source is first or c.element(0) != "float16" or not c.b.state_of(source):
        return [first, *others]
    return [source, *(c.cast(x, source.dtype) for x in others)]


def concat(c: NodeContext, first: Value, *others: Value) -> Value:
    return c.cast(compose.concat(c.b, _as_stored(c, first, *others), c.axis(first)), first.dtype)


OPERATORS: dict[str, Converter] = {
    "Concat": concat,
    "com.microsoft.GroupQueryAttention": group_query_attention,
}
