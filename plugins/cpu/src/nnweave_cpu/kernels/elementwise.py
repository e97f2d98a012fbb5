"""The code for each element-wise operator on unquantized numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.ir import DType, Operator, operator
from nnweave.ir.types import bool_, float16, float32, int32
from nnweave_cpu.dsl import mathlib
from nnweave_cpu.dsl import primitives as p
from nnweave_cpu.dsl.values import Value


@operator
class Bound(Operator):
    """Clamp the first argument between the other two; NaN gives the lower."""


@operator
class RoundSmall(Operator):
    """Round half to even, for a float32 under 2**22."""


@operator
class RoundToInteger(Operator):
    """`RoundSmall`, as an int32."""


@operator
class Narrow(Operator):
    """An int32 that the step's type can hold."""


@operator
class Convert(Operator):
    """A number that the step's type can hold, or an integer to wrap around."""


def _cast(x: Value, dtype: DType) -> Value:
    if float16 in (x.dtype, dtype):
        x = x.astype(float32)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        x = p.saturate(x, dtype if dtype.itemsize >= 4 else int32)
    return x.astype(dtype)


def _clip(op: ops.Clip, x: Value) -> Value:
    least, most = (-math.inf, math.inf) if x.dtype.kind == "f" else _integer_range(x.dtype)
    low, high = (min(max(bound, least), most) for bound in (op.low, op.high))
    return p.clamp(x, None if low == least else low, None if high == most else high)


def _integer_range(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _quotient(a: Value, b: Value) -> Value:
    """Integer division toward zero, without the two cases in which the instruction traps."""
    k = a.k
    negates = b.equals(-1) if a.dtype.kind == "i" else False
    quotient = a // k.select(b.equals(0) | negates, 1, b)
    return k.select(b.equals(0), 0, k.select(negates, -a, quotient))


def _remainder(a: Value, b: Value) -> Value:
    return a.k.select(b.equals(0), 0, a - _quotient(a, b) * b)


def _rounds_up(a: Value, b: Value) -> Value:
    """Where division toward zero gives more than the floor."""
    return ~_remainder(a, b).equals(0) & ((a < 0) ^ (b < 0))


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return p.floor(a / b)
    return _quotient(a, b) - _rounds_up(a, b).astype(a.dtype)


def _shift(a: Value, b: Value, left: bool) -> Value:
    k, bits = a.k, 8 * a.dtype.itemsize
    in_range = (b >= 0) & (b < bits)
    distance = k.select(in_range, b, bits - 1)
    if not left and a.dtype.kind == "i":
        return a >> distance
    return k.select(in_range, a << distance if left else a >> distance, 0)


def _sign(x: Value) -> Value:
    return x.k.select(x > 0, 1, x.k.select(x < 0, -1, x))


def _gelu(op: ops.Gelu, x: Value) -> Value:
    if op.approximate:
        scale = 2 * math.sqrt(2 / math.pi)
        return x * mathlib.sigmoid(x * p.muladd(x * x, 0.044715 * scale, scale))
    return x * mathlib.normal_cdf(x)


_PLAIN: dict[type[Operator], Callable[..., Value]] = {
    ops.Abs: p.absolute,
    ops.Neg: lambda x: -x,
    ops.Sign: _sign,
    ops.Not: lambda x: ~x,
    ops.Floor: p.floor,
    ops.Ceil: lambda x: -p.floor(-x),
    ops.Round: p.rint,
    ops.Sqrt: p.sqrt,
    ops.Rsqrt: lambda x: 1.0 / p.sqrt(x),
    ops.HardSwish: lambda x: x * p.clamp(p.muladd(x, 1 / 6, 0.5), 0, 1),
    ops.Add: lambda a, b: a + b,
    ops.Sub: lambda a, b: a - b,
    ops.Mul: lambda a, b: a * b,
    ops.Div: lambda a, b: a / b if a.dtype.kind == "f" else _quotient(a, b),
    ops.FloorDiv: _floor_divide,
    ops.Minimum: p.lesser,
    ops.Maximum: p.greater,
    ops.SquaredDifference: lambda a, b: (a - b) * (a - b),
    ops.PRelu: lambda a, b: a.k.select(a < 0, a * b, a),
    ops.And: lambda a, b: a & b,
    ops.Or: lambda a, b: a | b,
    ops.Xor: lambda a, b: a ^ b,
    ops.ShiftLeft: lambda a, b: _shift(a, b, left=True),
    ops.ShiftRight: lambda a, b: _shift(a, b, left=False),
    ops.Equal: lambda a, b: a.equals(b),
    ops.NotEqual: lambda a, b: ~a.equals(b),
    ops.Less: lambda a, b: a < b,
    ops.LessEqual: lambda a, b: a <= b,
    ops.Where: lambda condition, a, b: a.k.select(condition, a, b),
    Bound: p.clamp_number,
    RoundSmall: p.rint_small,
    RoundToInteger: p.round_to_int32,
}
_INTEGER_ONLY: dict[type[Operator], Callable[..., Value]] = {
    ops.Rem: _remainder,
    ops.FloorMod: lambda a, b: _remainder(a, b) + a.k.select(_rounds_up(a, b), b, 0),
}
_FLOAT32_ONLY: dict[type[Operator], Callable[..., Value]] = {
    ops.Exp: mathlib.exp,
    ops.Log: mathlib.log,
    ops.Sin: mathlib.sin,
    ops.Cos: mathlib.cos,
    ops.Tanh: mathlib.tanh,
    ops.Erf: mathlib.erf,
    ops.Sigmoid: mathlib.sigmoid,
    ops.Softplus: mathlib.softplus,
    ops.Pow: mathlib.power,
}
_WITH_ATTRIBUTES: dict[type[Operator], Callable[[Any, Value], Value]] = {
    ops.Clip: _clip,
    ops.LeakyRelu: lambda op, x: x.k.select(x < 0, x * op.slope, x),
}
_FLOAT32_WITH_ATTRIBUTES: dict[type[Operator], Callable[[Any, Value], Value]] = {
    ops.Gelu: _gelu,
    ops.Elu: lambda op, x: x.k.select(x < 0, mathlib.expm1(x) * op.alpha, x),
}
_CONVERSIONS: dict[type[Operator], Callable[[Value, DType], Value]] = {
    ops.Cast: _cast,
    ops.Reinterpret: Value.view,
    Convert: Value.astype,
    Narrow: p.narrow,
}
_FUNCTIONS = _PLAIN | _INTEGER_ONLY | _FLOAT32_ONLY
_METHODS = _WITH_ATTRIBUTES | _FLOAT32_WITH_ATTRIBUTES


def supports(op: Operator, dtype: DType) -> bool:
    kind = type(op)
    if kind in _FLOAT32_ONLY or kind in _FLOAT32_WITH_ATTRIBUTES:
        return dtype == float32
    if kind in _INTEGER_ONLY:
        return dtype.kind != "f" and dtype != bool_
    return kind in _FUNCTIONS or kind in _METHODS or kind in _CONVERSIONS


def cost(op: Operator) -> int:
    """Roughly the number of instructions."""
    return 20 if type(op) in _FLOAT32_ONLY or type(op) in _FLOAT32_WITH_ATTRIBUTES else 1


def emit(op: Operator, dtype: DType, arguments: Sequence[Value]) -> Value:
    if convert := _CONVERSIONS.get(type(op)):
        return convert(arguments[0], dtype)
    if method := _METHODS.get(type(op)):
        return method(op, arguments[0])
    return _FUNCTIONS[type(op)](*arguments)
