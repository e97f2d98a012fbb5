"""Rewrites a resize to one pass for each axis, in which the lanes need no gathers."""

import math
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.compiler.rules.indexing import is_read_by_planes, shrinks, with_dense_rows
from nnweave.compiler.rules.private_ops import Copy, FusedGather, size_table
from nnweave.ir import Array, Builder, Dim, Node, Value, ceil_div, float32, index_dtype, rewrite
from nnweave.ir.dims import maximum, minimum

MIN_CHANNELS = 8
"""Fewer channels would leave most of a vector empty."""
MAX_SHRINK = 3
"""From this factor on, four taps for each result read less than a pass over the image."""


def is_separable(node: Node) -> bool:
    """Whether `resample_by_axis` can do a resize."""
    (x,), op = node.inputs, node.op_as(ops.Resize2D)
    return x.dtype == float32 and op.mode != "nearest" and not op.crop


@rewrite(ops.Resize2D)
def resample_by_axis(b: Builder, node: Node) -> Value | None:
    """Where lanes cannot follow channels, they follow the other axis."""
    (x,), op = node.inputs, node.op_as(ops.Resize2D)
    is_planar = is_read_by_planes(node.output)
    is_narrow = is_planar or (isinstance(x.shape[3], int) and x.shape[3] < MIN_CHANNELS)
    if not is_separable(node):
        return None
    if not op.antialias and op.mode == "linear" and (not is_narrow or shrinks(node, 2, MAX_SHRINK)):
        return None
    if not is_narrow:
        return _blend(b, op, 0, _blend(b, op, 1, with_dense_rows(b, x), 2), 1)
    order = (0, 3, 1, 2) if is_planar else (0, 1, 2, 3)
    rows, columns = order.index(1), order.index(2)

    def across(image: Value) -> Value:
        turn = (0, columns, order.index(3), rows)  # to [batch, width, channels, height]
        turned = _blend(b, op, 1, b.add(Copy(), compose.transpose(b, image, turn)), 1)
        return b.add(Copy(), compose.transpose(b, turned, np.argsort(turn)))

    # The two transposes go to the lower of the two images.
    image = compose.transpose(b, x, order)
    lies_in_order = is_planar == isinstance(x.op, ops.Transpose)
    if lies_in_order and shrinks(node, 1):
        image = across(_blend(b, op, 0, image, rows))
    else:
        image = _blend(b, op, 0, across(image), rows)
    return compose.transpose(b, image, np.argsort(order))


def _blend(b: Builder, op: ops.Resize2D, side: int, x: Value, axis: int) -> Value:
    """Resample the height (side 0) or the width, which is on `axis` of `x`."""
    before, old, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    new = op.size[side]
    count = _count_taps(op, side, old, new)
    shape = (new, count, *[1] * len(after))
    indices, weights = (
        size_table(b, partial(_taps, op, side, part), (old, new, count), dtype, shape)
        for part, dtype in enumerate((index_dtype(old), float32))
    )
    rows = compose.reshape_to(b, compose.move_axis(b, x, axis, 0), (old, *before, 1, 1, *after))
    terms = b.add(ops.Mul(), b.add(FusedGather(checked=False), rows, indices), weights)
    return compose.reshape_to(b, b.add(ops.ReduceSum((axis + 1,)), terms), (*before, new, *after))


def _count_taps(op: ops.Resize2D, side: int, old: Dim, new: Dim) -> Dim:
    """For dynamic sizes it is an upper bound, with room for the rounding of the scale."""
    reach = 1 if op.mode == "linear" else 2
    if not op.antialias:
        return 2 * reach
    if isinstance(old, int) and isinstance(new, int):
        return int(op.taps(side, old, new)[0].shape[1])
    if op.scales:
        most = math.ceil(min(reach / min(op.scales[side], 1), 2**31))
        return 2 * (minimum(most, reach * (old + 1)) + 1)
    return 2 * (maximum(ceil_div(reach * old, maximum(new, 1)), reach) + 1)


def _taps(op: ops.Resize2D, side: int, part: int, old: int, new: int, count: int) -> Array:
    """The indices (part 0) or the weights. Spare taps read the last pixel again, with no weight."""
    table = op.taps(side, old, new)[part]
    spare = table[:, -1:] * (1 - part)
    return np.hstack([table, spare.repeat(count - table.shape[1], 1)])
