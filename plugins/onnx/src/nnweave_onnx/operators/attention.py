"""The standard's `Attention`, and ONNX Runtime's fused forms of it."""

import math

from nnweave import compose, ops
from nnweave.composites import Attention
from nnweave.ir import Dim, Shape, Value, require, require_equal
from nnweave_onnx.attributes import REQUIRED
from nnweave_onnx.context import (
    Converter,
    LeftToFunction,
    NodeContext,
    Results,
    require_rank,
    require_rank_within,
)
from nnweave_onnx.operators.heads import (
    merge_heads,
    only_default,
    score_scale,
    split_heads,
    window_reach,
)
from nnweave_onnx.operators.integer_products import matmul_integer_to_float
from nnweave_onnx.operators.matrices import matmul

_FIRST_OPSET, _PADDING_OPSET, _WINDOW_OPSET = 23, 24, 25
"""The opsets in which `Attention` came, began to pad short masks, and gained windows."""


def _counted_from(c: NodeContext, first: Value, length: Dim) -> Value:
    """The positions of `length` queries, given the first's for all rows or for each."""
    return c.add(c.reshape(first, first.type.size, 1, 1, 1), c.positions((1, 1, length, 1), 2))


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
    query = split_heads(c, query, c.integer("q_num_heads", REQUIRED if is_flat else 0))
    groups = c.integer("kv_num_heads", REQUIRED if is_flat else 0)
    key, value = split_heads(c, key, groups), split_heads(c, value, groups)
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
    before = after = None
    if c.opset >= _WINDOW_OPSET:
        before, after = (
            window_reach(c.integer(f"{side}_window_size", -1)) for side in ("left", "right")
        )
    after = 0 if c.flag("is_causal") else after
    positions = _counted_from(c, first, query.shape[2])
    if lengths is not None:  # as a window, they keep the rest of a large cache from being read
        ends = c.reshape(lengths, lengths.type.size, 1, 1, 1)
        if before is after is None:
            positions, after = c.sub(ends, 1), 0
        elif after != 0 or past_key is not None:
            masks.append(c.less(c.positions(key.shape[2:3], 0), ends))
    may_see_nothing = bool(masks) or before is not None or lengths is not None
    op = Attention(scale, max(c.real("softcap", 0.0), 0.0), before, after, may_see_nothing)
    if op.has_window:
        masks.insert(0, positions)
    y = c.b.add(op, query, key, value, *masks)
    return merge_heads(c, y) if is_flat else y, key, value


def _standard_mask(c: NodeContext, mask: Value, key: Value) -> Value:
    """A mask that is too short hides the keys that it does not reach."""
    require_rank_within(mask, "attn_mask", least=0, most=4)
    is_boolean = mask.dtype == bool
    mask = compose.with_rank(c.b, mask if is_boolean else c.cast(mask, key.dtype), 4)
    if c.opset < _PADDING_OPSET:
        return mask
    missing = key.shape[2] - mask.shape[3]
    return compose.pad_axis(c.b, mask, 3, 0, missing, value=0 if is_boolean else -math.inf)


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
    op = Attention(
        score_scale(c, query), after=after, zero_if_masked=is_causal and bias is not None
    )
    return merge_heads(c, c.b.add(op, *heads, *masks))


def _self_attention(
    c: NodeContext, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> Results:
    only_default(c, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    parts = compose.split(c.b, projected, 2, c.integers("qkv_hidden_sizes", ()) or 3)
    require_equal(len(parts), 3, "the number of qkv_hidden_sizes")
    query, *cache = (split_heads(c, x, c.integer("num_heads")) for x in parts)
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
    query, key, value = (split_heads(c, x, c.integer("num_heads")) for x in parts)
    fresh = key.shape[2]
    if past_key is not None and past_value is not None:
        key = compose.concat(c.b, [past_key, key], 2)
        value = compose.concat(c.b, [past_value, value], 2)
    return _attend(c, [query, key, value], key.shape[2] - fresh, mask, score_bias), key, value


OPERATORS: dict[str, Converter] = {
    "Attention": standard_attention,
    "com.microsoft.Attention": attention,
    "com.microsoft.MultiHeadAttention": multi_head_attention,
    "com.microsoft.QAttention": quantized_attention,
}
