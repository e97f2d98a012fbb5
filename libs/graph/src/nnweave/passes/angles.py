"""Recognises `atan2`, which ONNX lacks, as PyTorch's exporters spell it out."""

import math

from nnweave import ops
from nnweave.ir import Builder, Node, Value, rewrite
from nnweave.passes.matching import as_affine, number

_PI_TOLERANCE = 1e-3
"""A float16 model holds pi as 3.1406."""


def _is_half_turn_from(angle: Value, turned: Value, direction: int) -> bool:
    affine = as_affine(turned)
    if not affine or affine.x is not angle or affine.shift.size != 1 or (affine.scale != 1).any():
        return False
    return math.isclose(affine.shift.item(), direction * math.pi, abs_tol=_PI_TOLERANCE)


@rewrite(ops.Where)
def spelled_out_atan2(b: Builder, node: Node) -> Value | None:
    """`where(x < 0, where(y > 0, a + pi, a - pi), a)`, with `a = atan(y / x)`.

    Taken literally it gives -pi on the negative real axis, where the first and last bins of a real
    signal's spectrum lie, and NaN at the origin. The model was trained with pi and 0.
    """
    is_left, turned, angle = node.inputs
    if not (angle.op == ops.Atan() and isinstance(turned.op, ops.Where)):
        return None
    (slope,), (is_above, up, down) = angle.operands, turned.operands
    if slope.op != ops.Div() or not is_left.op == is_above.op == ops.Less():
        return None
    (y, x), (real, right_zero), (left_zero, imaginary) = (
        value.operands for value in (slope, is_left, is_above)
    )
    matches = (
        (real, imaginary) == (x, y)
        and number(left_zero) == number(right_zero) == 0
        and _is_half_turn_from(angle, up, 1)
        and _is_half_turn_from(angle, down, -1)
        and slope.shape == node.output.shape
    )
    return b.add(ops.Atan2(), y, x) if matches else None


RULES = (spelled_out_atan2,)
