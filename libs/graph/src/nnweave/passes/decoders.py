"""Rules for what the exports of transformer decoders spell out at length."""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Value, rewrite
from nnweave.passes.axes import kept_axes
from nnweave.passes.matching import MAX_RUN, either_order, is_float


@rewrite(ops.Add)
def rotate_halves(b: Builder, node: Node) -> Value | None:
    """A rotary embedding, `x * cos + concat(-second, first) * sin`, becomes one expression."""
    for along, across in either_order(node.output, ops.Add):
        for swapped, sin in either_order(across, ops.Mul):
            x = _swapped_halves(swapped) if across.only_user else None
            for same, cos in either_order(along, ops.Mul) if x else ():
                has_all_angles = cos.shape[-1:] == sin.shape[-1:] == same.shape[-1:]
                if same is x and along.only_user and has_all_angles:
                    return compose.reshape_to(b, _rotated(b, same, cos, sin), node.output.shape)
    return None


def _swapped_halves(y: Value) -> Value | None:
    """`x`, if this is its second half, negated, and then its first."""
    if y.op != ops.Concat(y.rank - 1) or len(y.operands) != 2 or not (y.only_user and is_float(y)):
        return None
    negated, first = y.operands
    if not isinstance(negated.op, ops.Neg) or not isinstance(first.op, ops.Slice):
        return None
    (x,), (second,), zeros, steps = first.operands, negated.operands, (0,) * y.rank, (1,) * y.rank
    halves = (ops.Slice((*zeros[1:], start), first.shape, steps) for start in (0, first.shape[-1]))
    is_whole = second.operands == (x,) and x.shape == y.shape and isinstance(x.shape[-1], int)
    return x if is_whole and (first.op, second.op) == tuple(halves) else None


def _rotated(b: Builder, *operands: Value) -> Value:
    x, cos, sin = (compose.reshape_to(b, v, (*v.shape[:-1], 2, v.shape[-1] // 2)) for v in operands)
    signed = b.add(ops.Mul(), sin, b.constant([[-1], [1]], x.dtype))
    across = b.add(ops.Mul(), compose.flip(b, x, [-2]), signed)
    return b.add(ops.Add(), b.add(ops.Mul(), x, cos), across)


@rewrite(ops.ScatterND)
def overwrite_everything(b: Builder, node: Node) -> Value | None:
    """PyTorch exports `mask[:, :, :, :n] = new` with the coordinates of every element."""
    x, indices, updates = node.inputs
    if node.op != ops.ScatterND() or indices.op != ops.Concat(indices.rank - 1):
        return None
    if updates.type != x.type or indices.shape[:-1] != x.shape[: len(indices.operands)]:
        return None
    is_whole = len(indices.operands) == indices.shape[-1] and all(
        _counts_along(column, axis) for axis, column in enumerate(indices.operands)
    )
    return updates if is_whole else None


def _counts_along(column: Value, axis: int) -> bool:
    """Whether each element is its own position on this axis."""
    size = column.shape[axis]
    for _ in range(MAX_RUN):
        if not isinstance(column.op, ops.Broadcast | ops.Reshape):
            break
        (source,) = column.operands
        if isinstance(column.op, ops.Broadcast):
            axis -= column.rank - source.rank
        else:
            axis = (kept_axes(source.shape, column.shape) or {}).get(axis, -1)
        if size != 1 and (axis < 0 or source.shape[axis] != size):
            return False
        column = source
    if column.data is None:
        return column.op == ops.Iota(size, column.dtype)
    positions = 0 if size == 1 else np.indices(column.data.shape, sparse=True)[axis]
    return bool((column.data == positions).all())


RULES = (rotate_halves, overwrite_everything)
