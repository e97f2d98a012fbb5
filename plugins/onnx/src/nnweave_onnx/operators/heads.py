"""What the attention operators share. Heads are `[batch, heads, positions, width]`."""

import math

from nnweave.ir import MAX_EXTENT, Dim, Value
from nnweave_onnx.context import (
    Declined,
    NodeContext,
    require_rank_within,
)


def split_heads(c: NodeContext, x: Value, count: Dim) -> Value:
    require_rank_within(x, "a query, key or value", least=3, most=4)
    if x.rank == 4:
        return x
    return c.transpose(c.reshape(x, *x.shape[:2], count, x.shape[2] // count), 0, 2, 1, 3)


def merge_heads(c: NodeContext, heads: Value) -> Value:
    batch, count, length, width = heads.shape
    return c.reshape(c.transpose(heads, 0, 2, 1, 3), batch, length, count * width)


def only_default(c: NodeContext, **defaults: object) -> None:
    """ONNX Runtime's optimiser writes out attributes that it leaves at their defaults."""
    for name, default in defaults.items():
        value = c.text(name, default) if isinstance(default, str) else c.integer(name, default)
        if value != default:
            raise Declined(f"{name} must be {default}, but is {value}")


def score_scale(c: NodeContext, query: Value) -> float:
    return c.real("scale", 0.0) or 1 / math.sqrt(c.fixed(query.shape[-1], "the heads' width"))


def window_reach(keys: int) -> int | None:
    """How far a window reaches to one side. A negative number leaves that side open."""
    return keys if 0 <= keys <= MAX_EXTENT else None
