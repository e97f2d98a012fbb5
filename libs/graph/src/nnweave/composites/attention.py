"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from nnweave import compose, ops
from nnweave.ir import Builder, Composite, Dim, Shape, TensorType, Value, operator
from nnweave.ir.dims import MAX_EXTENT, maximum
from nnweave.ir.guards import require, require_at_least, require_equal
from nnweave.ir.types import bool_, float16, float32, int64
from nnweave.ops.checks import FLOAT, require_alike, require_plain, require_rank, require_shape

_T = TypeVar("_T")


@operator
class Attention(Composite):
    """`softmax(scale * query @ key.T + masks) @ value` for each head, within a window of keys.

    The inputs all have rank 4:

    - `query` is `[batch, heads, queries, width]`.
    - `key` is `[batch, groups, keys, width]`, and `value` the same with a width of its own. Each
      group serves `heads / groups` consecutive heads. With a float32 query, both may be float16.
    - If the window has a bound, int64 `positions` follow, which broadcast to
      `[batch, 1, queries, 1]`. They place each query among the keys. Keys after the last window of
      a sample may hold anything. Whether NaN reaches a query from other keys outside its window
      is unspecified.
    - With `has_sinks`, a logit for each head follows, `[1, heads, 1, 1]`. It takes part in the
      softmax as a key that is never hidden, and whose value is zero.
    - Any number of masks broadcast to `[batch, heads, queries, keys]`. A float mask is added to the
      scores, and a boolean mask hides a key where it is false.
    """

    scale: float
    softcap: float = 0.0
    """If positive, the scores become `softcap * tanh(scores / softcap)` before masking."""
    before: int | None = None
    """A query sees at most this many keys before its position: a sliding window."""
    after: int | None = None
    """A query sees at most this many keys after its position. With 0, attention is causal."""
    zero_if_masked: bool = False
    """Whether a query gets zeros if each key is hidden or has a mask of minus infinity.

    Otherwise it gets NaN, as from a softmax.
    """
    has_sinks: bool = False

    @property
    def has_window(self) -> bool:
        return (self.before, self.after) != (None, None)

    def split(self, extras: Sequence[_T]) -> tuple[_T | None, _T | None, Sequence[_T]]:
        """The inputs after the value, as positions, sinks and masks."""
        positions = extras[0] if self.has_window else None
        sinks = extras[self.has_window] if self.has_sinks else None
        return positions, sinks, extras[self.has_window + self.has_sinks :]

    def infer(
        self, query: TensorType, key: TensorType, value: TensorType, *extras: TensorType
    ) -> TensorType:
        require(math.isfinite(self.scale), f"the scale must be finite, but is {self.scale}")
        require(0 <= self.softcap < math.inf, f"the soft cap cannot be {self.softcap}")
        for bound in (self.before, self.after):
            require(0 <= (bound or 0) <= MAX_EXTENT, f"the window cannot reach {bound} keys far")
        for x in (query, key, value, *extras):
            require_rank(x, 4, "each input")
        require_plain(query, FLOAT, "the query")
        require_alike(key, value)
        require_alike(query, replace(key, dtype=float32) if _is_narrower(key, query) else key)
        (batch, heads, queries, width), (_, groups, keys, _) = query.shape, key.shape
        require_shape(key.shape, (batch, groups, keys, width), "the key")
        require_shape(value.shape[:3], key.shape[:3], "the value")
        require_at_least(groups, 1, "the number of the key's heads")
        require_equal(heads % maximum(groups, 1), 0, "the remainder of the query's heads by groups")
        require(len(extras) >= self.has_window + self.has_sinks, "positions or sinks are missing")
        positions, sinks, masks = self.split(extras)
        if positions:
            require(positions.dtype == int64, "a window needs positions of int64")
            _require_broadcast(positions, (batch, 1, queries, 1), "the positions")
        if sinks:
            require_alike(query, sinks)
            require_shape(sinks.shape, (1, heads, 1, 1), "the sinks")
        for mask in masks:
            require(mask.dtype in (bool_, query.dtype), f"the mask {mask} does not suit {query}")
            _require_broadcast(mask, (batch, heads, queries, keys), "the mask")
        return query.with_shape((batch, heads, queries, value.shape[3]))

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
        query, key, value = inputs[:3]
        return (2, *query[:3], key[2], query[3] + value[3])

    def decompose(
        self, b: Builder, query: Value, key: Value, value: Value, *extras: Value
    ) -> Value:
        """The heads of a group become more rows of one product, so no key is repeated."""
        shape, (_, groups, keys, _) = query.shape[:3], key.shape
        key, value = (compose.cast(b, x, query.dtype) for x in (key, value))
        query = _grouped(b, query, shape, groups)
        positions, sinks, masks = self.split([_grouped(b, x, shape, groups) for x in extras])
        if positions:
            masks = (*masks, self._window_mask(b, positions, keys))
        if self.after is not None:  # a weight of 0 would not hide a NaN in a cache's spare room
            end = compose.apply(b, ops.Add(), b.add(ops.ReduceMax((2,)), extras[0]), self.after)
            places = compose.reshape_to(b, b.add(ops.Iota(keys, int64)), (keys, 1))
            value = compose.apply(b, ops.Where(), b.add(ops.LessEqual(), places, end), value, 0)
        scores = b.add(ops.MatMul(), query, compose.move_axis(b, key, 3, 2))
        scores = compose.apply(b, ops.Mul(), scores, self.scale)
        if self.softcap:
            scores = b.add(ops.Tanh(), compose.apply(b, ops.Div(), scores, self.softcap))
            scores = compose.apply(b, ops.Mul(), scores, self.softcap)
        scores = _masked(b, scores, masks)
        if sinks:
            sinks = compose.expand(b, sinks, (*scores.shape[:3], 1))
            scores = compose.concat(b, [scores, sinks], 3)
        weights = compose.narrow(b, b.add(ops.Softmax(3), scores), 3, 0, keys)
        result = b.add(ops.MatMul(), weights, value)
        if self.zero_if_masked and masks:
            # TFLite's ADD turns minus infinity into the lowest float, so test each mask too.
            floats = [mask for mask in masks if mask.dtype != bool_]
            finite = [compose.apply(b, ops.NotEqual(), mask, -math.inf) for mask in floats]
            bias = _masked(b, compose.scalar(b, 0, query), [*masks, *finite])
            # Not the maximum of the bias itself: TFLite's kernels start one at the lowest float.
            is_seen = compose.cast(b, compose.apply(b, ops.NotEqual(), bias, -math.inf), bias.dtype)
            is_masked = compose.apply(b, ops.Equal(), b.add(ops.ReduceMax((3,)), is_seen), 0)
            result = compose.apply(b, ops.Where(), is_masked, 0, result)
        return compose.reshape_to(b, result, (*shape, value.shape[3]))

    def _window_mask(self, b: Builder, positions: Value, count: Dim) -> Value:
        def shifted(offset: int) -> Value:
            return compose.apply(b, ops.Add(), positions, offset) if offset else positions

        keys, sides = b.add(ops.Iota(count, int64)), []
        if self.before is not None:
            sides.append(b.add(ops.LessEqual(), shifted(-self.before), keys))
        if self.after is not None:
            sides.append(b.add(ops.LessEqual(), keys, shifted(self.after)))
        return b.add(ops.And(), *sides) if len(sides) > 1 else sides[0]


def _is_narrower(key: TensorType, query: TensorType) -> bool:
    return (key.dtype, query.dtype) == (float16, float32)


def _grouped(b: Builder, x: Value, shape: Shape, groups: Dim) -> Value:
    """From a tensor that broadcasts over `shape`, one over `[batch, groups, rows]`."""
    (_, heads, queries), (batch, own_heads, own_queries, last) = shape, x.shape
    if heads == groups or own_heads == own_queries == 1:
        return x
    share, groups = heads // groups, 1 if own_heads == 1 else groups
    if own_heads == 1 or own_queries == 1 != queries:
        x = compose.reshape_to(b, x, (batch, groups, own_heads // groups, own_queries, last))
        x = compose.expand(b, x, (share, queries, last))
    return compose.reshape_to(b, x, (batch, groups, share * queries, last))


def _masked(b: Builder, scores: Value, masks: Sequence[Value]) -> Value:
    """A hidden key gets minus infinity, since a float mask can tie with any finite score."""
    for mask in masks:
        if mask.dtype != bool_:
            scores = b.add(ops.Add(), scores, mask)
    for mask in masks:
        if mask.dtype == bool_:
            scores = compose.apply(b, ops.Where(), mask, scores, -math.inf)
    return scores


def _require_broadcast(x: TensorType, shape: Shape, subject: str) -> None:
    for axis, (found, expected) in enumerate(zip(x.shape, shape, strict=True)):
        if found != 1:
            require_equal(found, expected, f"axis {axis} of {subject} {{}}", x.shape)
