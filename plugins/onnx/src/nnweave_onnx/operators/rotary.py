"""Rotary position embeddings."""

from nnweave import compose, ops
from nnweave.ir import Value, require
from nnweave_onnx.context import (
    Converter,
    NodeContext,
    require_rank,
)
from nnweave_onnx.operators.heads import merge_heads, only_default, split_heads


def rotated(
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
    # One expression for both of a pair, so that one kernel computes them.
    cos, sin = (compose.unsqueeze(c.b, table, [axis]) for table in (cos, sin))
    signs = c.b.constant([-1, 1] if interleaved else [[-1], [1]], sin.dtype)
    across = c.mul(compose.flip(c.b, pairs, [axis]), c.mul(sin, signs))
    result = c.reshape(c.add(c.mul(pairs, cos), across), *turning.shape)
    return result if rest.shape[3] == 0 else compose.concat(c.b, [result, rest], 3)


def rotary_embedding(c: NodeContext, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    only_default(c, is_packed_batching=0)
    c.ignore("scale")  # the tables hold it
    if width := c.integer("rotary_embedding_dim", 0):  # the tables may be as wide as a whole head
        cos, sin = (compose.narrow(c.b, table, -1, 0, width // 2) for table in (cos, sin))
        require(c.integer("num_heads", 0) or x.rank == 4, "rotary_embedding_dim needs num_heads")
    heads = split_heads(c, x, c.integer("num_heads", 0) or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.rank < 2:  # the first position
        positions = c.add(c.reshape(positions, 1, 1), c.positions(heads.shape[2:3], 0))
    turned = rotated(c, heads, positions, cos, sin, c.flag("interleaved"))
    return turned if x.rank == 4 else merge_heads(c, turned)


OPERATORS: dict[str, Converter] = {"com.microsoft.RotaryEmbedding": rotary_embedding}
