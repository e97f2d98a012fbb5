"""Folds constant arithmetic into the weights of convolutions and matrix products."""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, Node, Operator, Value, rewrite
from nnweave.ops.window import NO_PADS
from nnweave.passes.edges import last_bit_matters, sum_meets_edge
from nnweave.passes.matching import (
    Affine,
    as_affine,
    is_constant,
    is_float,
    real_constant,
)
from nnweave.passes.scalars import MAX_CANCELLED, MIN_SCALE, narrowed

MAX_SHIFT_STEP = 2**-10
"""An offset so large that floats lie further apart there may be meant to round the sum."""


@rewrite(ops.MatMul)
def matmul_as_fully_connected(b: Builder, node: Node) -> Value | None:
    op, (x, w) = node.op_as(ops.MatMul), node.inputs
    if not is_constant(w) or not (is_float(x) or x.quant) or set(w.shape[:-2]) - {1}:
        return None
    rows = compose.transpose(b, compose.reshape_to(b, w, w.shape[-2:]), (1, 0))
    return compose.fully_connected(b, x, rows, quant=op.quant, dtype=op.dtype)


def _by_channel(affine: Affine | None) -> tuple[Array, Array] | None:
    """Its scale and shift for each index on the last axis, if they vary on no other."""
    if not affine or not isinstance(channels := affine.x.shape[-1], int):
        return None
    parts = affine.scale, affine.shift
    if any(part.ndim and part.size != part.shape[-1] for part in parts):
        return None
    scale, shift = (np.broadcast_to(part.ravel(), channels) for part in parts)
    return scale, shift


def _own_floats(w: Value) -> Array | None:
    """Float weights that can be changed without keeping a second copy."""
    return w.data if is_float(w) and w.only_user else None


def _reweighted(b: Builder, op: Operator, x: Value, w: Value | Array, bias: Array) -> Value | None:
    if not isinstance(w, Value):
        if not np.isfinite(w).all():
            return None
        w = b.constant(w)
    rounded = narrowed(bias, x.dtype)
    return None if rounded is None else b.add(op, x, w, b.constant(rounded))


@rewrite(ops.Add, ops.Sub, ops.Mul, ops.Div)
@np.errstate(all="ignore")
def fold_into_previous(b: Builder, node: Node) -> Value | None:
    """A bias, a batch normalisation or a scale that follows a layer."""
    if not any(isinstance(value.op, ops.Weighted) for value in node.inputs):
        return None
    affine = as_affine(node.output, dequantized=True)
    if not affine or not isinstance(op := affine.x.op, ops.Weighted) or not affine.x.only_user:
        return None
    x, w, bias = affine.x.operands
    if (offsets := real_constant(bias)) is None or not (channels := _by_channel(affine)):
        return None
    scale, shift = channels
    if (np.abs(shift) * np.finfo(x.dtype).eps > MAX_SHIFT_STEP).any():
        return None
    if (scale == 1).all():
        # A kernel starts its sum from the bias, and may fuse the first product with it.
        is_safe = not sum_meets_edge(node.output)
        return _reweighted(b, op, x, w, offsets + shift) if is_safe else None
    if (weights := _own_floats(w)) is None or last_bit_matters(node.output):
        return None
    scaled = weights * scale.astype(w.dtype).reshape(-1, *[1] * (w.rank - 1))
    return _reweighted(b, op, x, scaled, offsets * scale + shift)


@rewrite(ops.Weighted)
@np.errstate(all="ignore")
def fold_into_next(b: Builder, node: Node) -> Value | None:
    """A scale ahead of a layer; a shift too, if no output sees padding, which it would miss."""
    op, (x, w, bias) = node.op, node.inputs
    affine = as_affine(x) if x.only_user else None
    weights = _own_floats(w)
    if not affine or weights is None or bias.data is None or not weights.size:
        return None
    if not (channels := _by_channel(affine)) or last_bit_matters(node.output):
        return None
    is_unpadded = isinstance(op, ops.FullyConnected) or (
        isinstance(op, ops.Conv2D) and op.pads == NO_PADS
    )
    if affine.shift.any() and not is_unpadded:
        return None
    groups = op.groups if isinstance(op, ops.Convolution) else 1
    grouped = weights.reshape(groups, -1, weights.shape[-1])
    scale, shift = (part.astype(w.dtype).reshape(groups, 1, -1) for part in channels)
    if shift.any() and np.abs(grouped * shift).max() > MAX_CANCELLED:
        return None
    offsets = bias.data + (grouped @ shift.mT).reshape(len(weights), -1).sum(1)
    return _reweighted(b, op, affine.x, (grouped * scale).reshape(weights.shape), offsets)


@rewrite(ops.Mul, ops.Div)
def scale_before_matmul(b: Builder, node: Node) -> Value | None:
    """Attention's scale moves to the queries, from where it reaches the layer that makes them."""
    if not any(isinstance(value.op, ops.MatMul) for value in node.inputs):
        return None
    affine = as_affine(node.output)
    if not affine or affine.scale.size != 1 or not MIN_SCALE < abs(affine.scale.item()) <= 1:
        return None
    if not isinstance(affine.x.op, ops.MatMul) or not affine.x.only_user:
        return None
    queries, keys = affine.x.operands
    source = queries
    while source.only_user and isinstance(source.op, ops.Reshape | ops.Transpose):
        (source,) = source.operands
    if not (source.only_user and isinstance(source.op, ops.Weighted)):
        return None
    if _own_floats(source.operands[1]) is None or last_bit_matters(node.output):
        return None
    return b.add(affine.x.op, compose.apply(b, ops.Mul(), queries, affine.scale.item()), keys)


RULES = (matmul_as_fully_connected, fold_into_previous, fold_into_next, scale_before_matmul)
