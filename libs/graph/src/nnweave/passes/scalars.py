"""Cheaper forms of float arithmetic with constants."""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, DType, Node, Value, rewrite
from nnweave.passes.edges import last_bit_matters
from nnweave.passes.matching import as_affine, is_float, number

MAX_CANCELLED = 16
"""A larger offset may cancel against the data or another offset, so it is added where it stands."""
MIN_SCALE = 1e-6
"""A smaller factor is not moved into a softmax or ahead of a product, where it might underflow."""

_LOOKBACK = 4


def narrowed(constant: Array, dtype: DType) -> Array | None:
    """The constant rounded to `dtype`, unless it overflows."""
    with np.errstate(over="ignore"):
        rounded = np.asarray(constant, dtype)
    return rounded if np.isfinite(rounded).all() else None


def _scaled(b: Builder, x: Value, scale: Array, shift: Array) -> Value | None:
    factor, offset = narrowed(scale, x.dtype), narrowed(shift, x.dtype)
    if factor is None or offset is None:
        return None
    if ((np.abs(factor) < np.finfo(x.dtype).tiny) & (scale != 0)).any():
        return None
    if (factor != 1).any():
        x = b.add(ops.Mul(), x, b.constant(factor))
    return b.add(ops.Add(), x, b.constant(offset)) if offset.any() else x


@rewrite(ops.Add, ops.Sub, ops.Mul, ops.Div)
@np.errstate(all="ignore")
def merge_affines(b: Builder, node: Node) -> Value | None:
    """Bring a chain of operations with constants down to one `Mul` and one `Add`."""
    if not (last := as_affine(node.output)):
        return None
    x, scale, shift = last
    if (scale == 1).all() and not shift.any():
        return x
    merged = 1
    while merged < _LOOKBACK and x.only_user and (earlier := as_affine(x)):
        constants = earlier.scale, earlier.shift, scale, shift
        if np.broadcast(*constants).size > max(constant.size for constant in constants):
            break
        moved = earlier.shift * scale
        if (np.abs(moved) > MAX_CANCELLED).any():
            break
        x, scale, shift = earlier.x, earlier.scale * scale, moved + shift
        merged += 1
    needed = int((scale != 1).any()) + int(shift.any())
    if merged > needed:
        return None if last_bit_matters(node.output) else _scaled(b, x, scale, shift)
    if isinstance(node.op, ops.Div):
        mantissas, _ = np.frexp(last.scale)
        is_exact = (np.abs(mantissas) == 0.5).all()  # powers of two
        if is_exact or not last_bit_matters(node.output):
            return _scaled(b, *last)
    return None


@rewrite(ops.Pow)
def small_power(b: Builder, node: Node) -> Value | None:
    x, exponent = node.inputs
    match number(exponent) if x.shape == node.output.shape else None:
        case 1:
            return x
        case 2:
            return b.add(ops.Mul(), x, x)
        case 3:
            return b.add(ops.Mul(), b.add(ops.Mul(), x, x), x)
        case 0.5:
            return b.add(ops.Sqrt(), x)
        case -0.5:
            return b.add(ops.Rsqrt(), x)
        case -1:
            return compose.apply(b, ops.Div(), 1, x)
    return None


@rewrite(ops.Div)
def reciprocal_root(b: Builder, node: Node) -> Value | None:
    one, root = node.inputs
    if number(one) == 1 and isinstance(root.op, ops.Sqrt) and root.shape == node.output.shape:
        return b.add(ops.Rsqrt(), *root.operands)
    return None


@rewrite(ops.Softmax)
def scale_into_softmax(b: Builder, node: Node) -> Value | None:
    op, (x,) = node.op_as(ops.Softmax), node.inputs
    affine = as_affine(x) if is_float(x) else None
    if not affine or affine.shift.any() or affine.scale.size != 1:
        return None
    beta = op.beta * affine.scale.item()
    return b.add(ops.Softmax(op.axis, beta), affine.x) if MIN_SCALE < beta < 1 / MIN_SCALE else None


RULES = (merge_affines, small_power, reciprocal_root, scale_into_softmax)
