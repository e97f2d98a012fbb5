"""Questions that several rules ask of a graph."""

from typing import NamedTuple

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Array, Node, Operator, Value
from nnweave.ir.types import float64

MAX_RUN = 4
"""How many rearrangements or concatenations in a row a rule looks through."""


def is_float(value: Value) -> bool:
    return value.dtype.kind == "f"


def has_channel_scales(node: Node) -> bool:
    return any(v.quant and v.quant.axis is not None for v in (*node.inputs, *node.outputs))


def is_constant(value: Value) -> bool:
    """Whether it is a constant, perhaps still to be dequantized."""
    source = value.operands[0] if isinstance(value.op, ops.Dequantize) else value
    return source.data is not None


def real_constant(value: Value) -> Array | None:
    """A float constant in float64, perhaps through a `Dequantize`."""
    if isinstance(value.op, ops.Dequantize) and (stored := value.operands[0]).data is not None:
        scales, zeros = integer.quantization(stored.type).arrays(stored.rank)
        return np.asarray((stored.data.astype(float64) - zeros) * scales)
    return value.data.astype(float64) if value.data is not None and is_float(value) else None


def number(value: Value) -> float | None:
    """The value of a float constant that has one element."""
    data = value.data
    return float(data.item()) if data is not None and data.size == 1 and is_float(value) else None


def is_square(node: Node | None) -> bool:
    if node is None:
        return False
    match node.op, node.inputs:
        case ops.Mul(), (left, right):
            return left is right
        case ops.Pow(), (_, exponent):
            return number(exponent) == 2
    return isinstance(node.op, ops.SquaredDifference)


def unshaped(value: Value) -> Value:
    """The value as it was before a `Reshape`."""
    return value.operands[0] if isinstance(value.op, ops.Reshape) else value


def ends_long_run(value: Value) -> bool:
    """Whether many rearrangements lead to it. Passing them all would take quadratic time."""
    for _ in range(MAX_RUN + 1):
        if not (value.op and value.op.rearranges):
            return False
        (value,) = value.operands
    return True


def either_order(value: Value, kind: type[Operator]) -> list[tuple[Value, ...]]:
    """Both orders of the operands, if an operator of this commutative kind gives the value."""
    return [value.operands, value.operands[::-1]] if isinstance(value.op, kind) else []


class Affine(NamedTuple):
    """`x * scale + shift`, with finite float64 constants that do not enlarge `x`."""

    x: Value
    scale: Array
    shift: Array


def as_affine(value: Value, dequantized: bool = False) -> Affine | None:
    """Read float arithmetic with a constant, which with `dequantized` may be a quantized one."""
    op = value.op
    if not isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Div) or not is_float(value):
        return None
    left, right = value.operands
    x, other = (left, right) if is_constant(right) else (right, left)
    if not (is_constant(other) if dequantized else other.data is not None):
        return None
    constant = real_constant(other)
    if constant is None or x.shape != value.shape or not np.isfinite(constant).all():
        return None
    one, zero = np.ones(()), np.zeros(())
    match op:
        case ops.Add():
            return Affine(x, one, constant)
        case ops.Sub():
            return Affine(x, one, -constant) if x is left else Affine(x, -one, constant)
        case ops.Mul():
            return Affine(x, constant, zero)
    return Affine(x, 1 / constant, zero) if x is left and constant.all() else None
