"""The code of each element-wise operator, for all backends: one row of `_OPERATORS` each.

Quantized tensors never get here. Rewrite rules turn their operators into float32 steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnweave import ops
from nnweave.compiler.dsl import mathlib, numeric, trigonometry
from nnweave.compiler.dsl.registers import Register
from nnweave.ir import DType, Operator, operator, value_range
from nnweave.ir.types import float16, float32, int32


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
class RoundBetween(Operator):
    """Round a float32 that is not NaN half to even, add `offset` and clamp, as an int32."""

    offset: int
    low: int
    high: int


@operator
class Narrow(Operator):
    """An int32 that `dtype` can hold, as that type."""

    dtype: DType


@operator
class Convert(Operator):
    """A number that `dtype` can hold, or an integer to wrap around, as that type."""

    dtype: DType


def _cast(x: Register, dtype: DType) -> Register:
    if float16 in (x.dtype, dtype):
        x = x.astype(float32)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        x = numeric.saturate(x, dtype if dtype.itemsize >= 4 else int32)
    return x.astype(dtype)


def _clip(x: Register, low: float, high: float) -> Register:
    least, most = value_range(x.dtype)
    low, high = (min(max(bound, least), most) for bound in (low, high))
    return numeric.clamp(x, None if low == least else low, None if high == most else high)


def _quotient(a: Register, b: Register) -> Register:
    """Integer division toward zero, without the two cases in which the instruction traps."""
    k = a.k
    negates = b.equals(-1) if a.dtype.kind == "i" else False
    quotient = a // k.select(b.equals(0) | negates, 1, b)
    return k.select(b.equals(0), 0, k.select(negates, -a, quotient))


def _remainder(a: Register, b: Register) -> Register:
    if a.dtype.kind == "f":
        return mathlib.remainder(a, b)
    return a.k.select(b.equals(0), 0, a - _quotient(a, b) * b)


def _floor_remainder(a: Register, b: Register) -> Register:
    rest = _remainder(a, b)
    floored = a.k.select(~rest.equals(0) & ((a < 0) ^ (b < 0)), rest + b, rest)
    return numeric.with_sign(floored, b) if a.dtype.kind == "f" else floored


def _rounds_up(a: Register, b: Register) -> Register:
    """Where division toward zero gives more than the floor."""
    return ~_remainder(a, b).equals(0) & ((a < 0) ^ (b < 0))


def _floor_divide(a: Register, b: Register) -> Register:
    if a.dtype.kind == "f":
        return numeric.floor(numeric.divide(a, b))
    return _quotient(a, b) - _rounds_up(a, b).astype(a.dtype)


def _shift(a: Register, b: Register, left: bool) -> Register:
    k, bits = a.k, 8 * a.dtype.itemsize
    in_range = (b >= 0) & (b < bits)
    distance = k.select(in_range, b, bits - 1)
    if not left and a.dtype.kind == "i":
        return a >> distance
    return k.select(in_range, a << distance if left else a >> distance, 0)


def _sign(x: Register) -> Register:
    return x.k.select(x > 0, 1, x.k.select(x < 0, -1, x))


def _gelu(x: Register, approximate: bool) -> Register:
    if approximate:
        scale = 2 * math.sqrt(2 / math.pi)
        return x * mathlib.sigmoid(x * numeric.muladd(x * x, 0.044715 * scale, scale))
    return x * mathlib.normal_cdf(x)


class _Code(NamedTuple):
    function: Callable[..., Register]
    attributes: tuple[str, ...] = ()
    """Those of the operator that the function takes after its operands."""
    accepts: Callable[[DType], bool] = lambda _: True
    cost: int = 1
    """Roughly the number of instructions."""


def _modular(function: Callable[..., Register]) -> _Code:
    return _Code(function, accepts=lambda dtype: dtype.kind in "iu" or dtype == float32, cost=12)


def _elementary(function: Callable[..., Register], *attributes: str) -> _Code:
    """`mathlib` approximates only in float32."""
    return _Code(function, attributes, lambda dtype: dtype == float32, cost=20)


_OPERATORS: dict[type[Operator], _Code] = {
    ops.Abs: _Code(numeric.absolute),
    ops.Neg: _Code(lambda x: -x),
    ops.Sign: _Code(_sign),
    ops.Not: _Code(lambda x: ~x),
    ops.Floor: _Code(numeric.floor),
    ops.Ceil: _Code(lambda x: -numeric.floor(-x)),
    ops.Round: _Code(numeric.rint),
    ops.Sqrt: _Code(numeric.sqrt),
    ops.Rsqrt: _Code(lambda x: 1.0 / numeric.sqrt(x)),
    ops.HardSwish: _Code(lambda x: x * numeric.clamp(numeric.muladd(x, 1 / 6, 0.5), 0, 1)),
    ops.Add: _Code(lambda a, b: a + b),
    ops.Sub: _Code(lambda a, b: a - b),
    ops.Mul: _Code(lambda a, b: a * b),
    ops.Div: _Code(lambda a, b: (numeric.divide if a.dtype.kind == "f" else _quotient)(a, b)),
    ops.FloorDiv: _Code(_floor_divide),
    ops.Minimum: _Code(numeric.lesser),
    ops.Maximum: _Code(numeric.greater),
    ops.SquaredDifference: _Code(lambda a, b: (a - b) * (a - b)),
    ops.PRelu: _Code(lambda a, b: a.k.select(a < 0, a * b, a)),
    ops.And: _Code(lambda a, b: a & b),
    ops.Or: _Code(lambda a, b: a | b),
    ops.Xor: _Code(lambda a, b: a ^ b),
    ops.ShiftLeft: _Code(lambda a, b: _shift(a, b, left=True)),
    ops.ShiftRight: _Code(lambda a, b: _shift(a, b, left=False)),
    ops.Equal: _Code(lambda a, b: a.equals(b)),
    ops.NotEqual: _Code(lambda a, b: ~a.equals(b)),
    ops.Less: _Code(lambda a, b: a < b),
    ops.LessEqual: _Code(lambda a, b: a <= b),
    ops.Where: _Code(lambda condition, a, b: a.k.select(condition, a, b)),
    ops.Clip: _Code(_clip, ("low", "high")),
    ops.LeakyRelu: _Code(lambda x, slope: x.k.select(x < 0, x * slope, x), ("slope",)),
    ops.Rem: _modular(_remainder),
    ops.FloorMod: _modular(_floor_remainder),
    ops.Exp: _elementary(mathlib.exp),
    ops.Log: _elementary(mathlib.log),
    ops.Sin: _elementary(trigonometry.sin),
    ops.Cos: _elementary(trigonometry.cos),
    ops.Tan: _elementary(trigonometry.tan),
    ops.Asin: _elementary(trigonometry.asin),
    ops.Acos: _elementary(trigonometry.acos),
    ops.Atan: _elementary(trigonometry.atan),
    ops.Atan2: _elementary(trigonometry.atan2),
    ops.Sinh: _elementary(mathlib.sinh),
    ops.Cosh: _elementary(mathlib.cosh),
    ops.Asinh: _elementary(mathlib.asinh),
    ops.Acosh: _elementary(mathlib.acosh),
    ops.Atanh: _elementary(mathlib.atanh),
    ops.Tanh: _elementary(mathlib.tanh),
    ops.Erf: _elementary(mathlib.erf),
    ops.Sigmoid: _elementary(mathlib.sigmoid),
    ops.Softplus: _elementary(mathlib.softplus),
    ops.Pow: _elementary(mathlib.power),
    ops.Gelu: _elementary(_gelu, "approximate"),
    ops.Elu: _elementary(lambda x, alpha: x.k.select(x < 0, mathlib.expm1(x) * alpha, x), "alpha"),
    ops.Cast: _Code(_cast, ("dtype",)),
    ops.Reinterpret: _Code(Register.view, ("dtype",)),
    Convert: _Code(Register.astype, ("dtype",)),
    Narrow: _Code(numeric.narrow, ("dtype",)),
    Bound: _Code(numeric.clamp_number),
    RoundBetween: _Code(numeric.round_between, ("offset", "low", "high")),
    RoundSmall: _Code(numeric.rint_small),
    RoundToInteger: _Code(numeric.round_to_int32),
}


def supports(op: Operator, dtype: DType) -> bool:
    return type(op) in _OPERATORS and _OPERATORS[type(op)].accepts(dtype)


def cost(op: Operator) -> int:
    return _OPERATORS[type(op)].cost


def emit(op: Operator, arguments: Sequence[Register]) -> Register:
    code = _OPERATORS[type(op)]
    return code.function(*arguments, *(getattr(op, name) for name in code.attributes))
