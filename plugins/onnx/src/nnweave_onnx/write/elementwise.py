"""Arithmetic, logic and activations. Most are the reader's table, inverted."""

import math

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Operator, TensorType, int64
from nnweave_onnx.operators.elementwise import DIRECT
from nnweave_onnx.write.graph import GraphWriter, Input, Operand, Rule, demand

_UINT64 = np.dtype(np.uint64)
_NAMES = {kind: name for name, kind in DIRECT.items()}
_NAMES |= {ops.Erf: "Erf", ops.Pow: "Pow", ops.Maximum: "Max", ops.Minimum: "Min"}


def number(value: float, like: Operand | TensorType) -> Input:
    return np.array(value, like.dtype)


def direct(g: GraphWriter, op: Operator, y: TensorType, *inputs: Operand) -> str:
    is_bitwise = isinstance(op, ops.And | ops.Or | ops.Xor | ops.Not) and y.dtype.kind != "b"
    return g.add("Bitwise" * is_bitwise + _NAMES[type(op)], *inputs)


def clip(g: GraphWriter, op: ops.Clip, y: TensorType, x: Operand) -> str:
    if y.dtype.kind != "f":
        return g.add("Clip", x, *(number(bound, y) for bound in integer.clip_bounds(op, y)))
    if (op.low, op.high) == (0, math.inf):
        return g.add("Relu", x)
    return g.add("Clip", x, number(op.low, y), number(op.high, y))


def prelu(g: GraphWriter, op: Operator, y: TensorType, x: Operand, slope: Operand) -> str:
    if y.dtype.kind == "f" and x.shape == y.shape:
        return g.add("PRelu", x, slope)
    return g.add("Where", g.add("Less", x, number(0, x)), g.add("Mul", x, slope), x)


def squared_difference(g: GraphWriter, op: Operator, y: TensorType, a: Operand, b: Operand) -> str:
    difference = g.add("Sub", a, b)
    return g.add("Mul", difference, difference)


def floor_div(g: GraphWriter, op: Operator, y: TensorType, a: Operand, b: Operand) -> str:
    return g.add("Floor", g.add("Div", a, b)) if y.dtype.kind == "f" else g.floor_divide(a, b)


def floor_mod(g: GraphWriter, op: Operator, y: TensorType, a: Operand, b: Operand) -> str:
    if y.dtype.kind != "f":
        return g.add("Mod", a, b)
    rest = g.add("Mod", a, b, fmod=1)
    is_opposed = g.add("Less", g.add("Mul", rest, g.add("Sign", b)), number(0, y))
    return g.add("Where", is_opposed, g.add("Add", rest, b), rest)


def rem(g: GraphWriter, op: Operator, y: TensorType, a: Operand, b: Operand) -> str:
    """ONNX Runtime takes an integer's `fmod` in floating point."""
    if y.dtype.kind == "f":
        return g.add("Mod", a, b, fmod=1)
    return g.add("Sub", a, g.add("Mul", g.add("Div", a, b), b))


def atan2(g: GraphWriter, op: Operator, y: TensorType, a: Operand, b: Operand) -> str:
    zero = number(0, y)

    def is_negative(x: Operand) -> str:  # -0 is too
        return g.add("Less", g.add("Add", x, g.add("Reciprocal", x)), zero)

    size_a, size_b = g.add("Abs", a), g.add("Abs", b)
    ratio = g.add(
        "Where", g.add("Equal", size_a, size_b), g.add("Sign", size_a), g.add("Div", size_a, size_b)
    )
    angle = g.add("Atan", ratio)
    angle = g.add("Where", is_negative(b), g.add("Sub", number(math.pi, y), angle), angle)
    return g.add("Where", is_negative(a), g.add("Neg", angle), angle)


def shift(g: GraphWriter, op: Operator, y: TensorType, x: Operand, count: Operand) -> Input:
    """`BitShift` takes only unsigned numbers, so a negative one is complemented around it."""
    is_left = isinstance(op, ops.ShiftLeft)
    bits, steps, zero = g.cast(x, int64), g.cast(count, int64), np.array(0)
    keeps_sign = not is_left and y.dtype.kind == "i"
    sign = g.add("Where", g.add("Less", bits, zero), np.array(-1), zero) if keeps_sign else zero
    bounded = g.add("Clip", steps, zero, np.array(63))
    unsigned = (g.cast(each, _UINT64) for each in (g.add("BitwiseXor", bits, sign), bounded))
    moved = g.cast(g.add("BitShift", *unsigned, direction="LEFT" if is_left else "RIGHT"), int64)
    kept = g.add("Where", g.add("Equal", steps, bounded), moved, zero)
    return g.cast(g.add("BitwiseXor", kept, sign), y.dtype)


def reinterpret(g: GraphWriter, op: Operator, y: TensorType, x: Operand) -> Input:
    are_integers = {x.dtype.kind, y.dtype.kind} <= {"i", "u"}
    demand(are_integers or x.dtype == y.dtype, f"ONNX cannot read {x.dtype} as {y.dtype}")
    return g.cast(x, y.dtype)


RULES: dict[type[Operator], Rule] = {
    **dict.fromkeys(_NAMES, direct),
    ops.Atan2: atan2,
    ops.Cast: lambda g, op, y, x: g.cast(x, y.dtype),
    ops.Clip: clip,
    ops.Elu: lambda g, op, y, x: g.add("Elu", x, alpha=float(op.alpha)),
    ops.FloorDiv: floor_div,
    ops.FloorMod: floor_mod,
    ops.Gelu: lambda g, op, y, x: g.add("Gelu", x, approximate="tanh" if op.approximate else None),
    ops.LeakyRelu: lambda g, op, y, x: g.add("LeakyRelu", x, alpha=float(op.slope)),
    ops.NotEqual: lambda g, op, y, a, b: g.add("Not", g.add("Equal", a, b)),
    ops.PRelu: prelu,
    ops.Reinterpret: reinterpret,
    ops.Rem: rem,
    ops.Rsqrt: lambda g, op, y, x: g.add("Reciprocal", g.add("Sqrt", x)),
    ops.ShiftLeft: shift,
    ops.ShiftRight: shift,
    ops.SquaredDifference: squared_difference,
}
