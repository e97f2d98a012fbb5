"""Turns work on embeddings into work on their table, done once."""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Value, rewrite
from nnweave.ir.dims import product
from nnweave.ir.types import int32, int64
from nnweave.passes.matching import either_order, has_channel_scales, is_float, number, unshaped

MAX_TABLE_ELEMENTS = 1 << 16
"""Computing a larger table could cost more at load than it ever saves."""


def _one_hot_indices(rows: Value) -> Value | None:
    """The indices, if each line along the last axis is their one-hot form."""
    depth, ones = rows.shape[-1], unshaped(rows)
    is_switch = isinstance(ones.op, ops.Where) and list(map(number, ones.operands[1:])) == [1, 0]
    if not (is_switch or isinstance(ones.op, ops.Cast)):
        return None
    hits = unshaped(ones.operands[0])
    for indices, places in either_order(hits, ops.Equal):
        if (
            places.data is not None
            and indices.dtype in (int32, int64)
            and hits.type.size == rows.type.size
            and indices.shape[-1:] == (1,)
            and places.shape[-1:] == (depth,) == (places.data.size,)
            and np.array_equal(places.data.ravel(), np.arange(places.data.size))
        ):
            return indices
    return None


@rewrite(ops.FullyConnected)
def one_hot_as_gather(b: Builder, node: Node) -> Value | None:
    x, w, bias = node.inputs
    if w.data is None or bias.data is None or not is_float(w):
        return None
    if not (indices := _one_hot_indices(x)) or not np.isfinite(w.data).all():
        return None
    # Indices out of range select nothing. Clipped to -1 or the depth, they find this last row.
    table = np.vstack([w.data.T + bias.data, bias.data])
    rows = b.add(ops.Clip(-1, len(table) - 1), compose.reshape_to(b, indices, x.shape[:-1]))
    return b.add(ops.Gather(0), b.constant(table), rows)


@rewrite(ops.Elementwise)
def compute_in_table(b: Builder, node: Node) -> Value | None:
    match [value for value in node.inputs if value.data is None]:
        case [rows] if isinstance(rows.op, ops.Gather) and rows.op.axis == 0 and rows.only_user:
            table, indices = rows.operands
        case _:
            return None
    if table.data is None or not node.op.folds or has_channel_scales(node):
        return None
    if table.data.size > MAX_TABLE_ELEMENTS or rows.shape != node.output.shape:
        return None
    operands = []
    for value in node.inputs:
        within_row = value.shape[max(value.rank - table.rank + 1, 0) :]
        if value is not rows and product(within_row) != value.type.size:
            return None
        operands.append(table if value is rows else compose.reshape_to(b, value, within_row))
    return b.add(rows.op, b.add(node.op, *operands), indices)


RULES = (one_hot_as_gather, compute_in_table)
