"""Functions that the format lacks, in terms of those that it has."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from nnweave import compose, ops
from nnweave.ir import Operator, TensorType, Value
from nnweave_tflite.write.lowering import Lowering, Rule, demand

Apply: TypeAlias = Callable[..., Value]
_ADD = ops.Add()
_SUB = ops.Sub()
_MUL = ops.Mul()
_DIV = ops.Div()

# Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of the error function.
_ERF_RATE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _erf(f: Apply, x: Value) -> Value:
    t = f(_DIV, 1, f(_ADD, f(_MUL, f(ops.Abs(), x), _ERF_RATE), 1))
    series = f(_MUL, t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = f(_MUL, f(_ADD, series, term), t)
    tail = f(_MUL, series, f(ops.Exp(), f(ops.Neg(), f(_MUL, x, x))))
    return f(_MUL, f(ops.Sign(), x), f(_SUB, 1, tail))


def _softplus(f: Apply, x: Value) -> Value:
    rest = f(ops.Log(), f(_ADD, f(ops.Exp(), f(ops.Neg(), f(ops.Abs(), x))), 1))
    return f(_ADD, f(ops.Clip(0), x), rest)


def _other_side(f: Apply, x: Value) -> Value:
    return f(ops.Sqrt(), f(_SUB, 1, f(_MUL, x, x)))


def _hyperbolic(combine: Operator, f: Apply, x: Value) -> Value:
    return f(_MUL, f(combine, f(ops.Exp(), x), f(ops.Exp(), f(ops.Neg(), x))), 0.5)


def _inverse_hyperbolic(f: Apply, x: Value, offset: float) -> Value:
    return f(ops.Log(), f(_ADD, x, f(ops.Sqrt(), f(_ADD, f(_MUL, x, x), offset))))


_FORMULAS: dict[type[Operator], Callable[..., Value]] = {
    ops.Acos: lambda f, x: f(ops.Atan2(), _other_side(f, x), x),
    ops.Acosh: lambda f, x: _inverse_hyperbolic(f, x, -1),
    ops.Asin: lambda f, x: f(ops.Atan2(), x, _other_side(f, x)),
    ops.Asinh: lambda f, x: f(_MUL, f(ops.Sign(), x), _inverse_hyperbolic(f, f(ops.Abs(), x), 1)),
    ops.Atan: lambda f, x: f(ops.Atan2(), x, 1),
    ops.Atanh: lambda f, x: f(_MUL, f(ops.Log(), f(_DIV, f(_ADD, x, 1), f(_SUB, 1, x))), 0.5),
    ops.Cosh: partial(_hyperbolic, _ADD),
    ops.Erf: _erf,
    ops.Rem: lambda f, x, y: f(
        _MUL, f(ops.Sign(), x), f(ops.FloorMod(), f(ops.Abs(), x), f(ops.Abs(), y))
    ),
    ops.Sinh: partial(_hyperbolic, _SUB),
    ops.Softplus: _softplus,
    ops.Tan: lambda f, x: f(_DIV, f(ops.Sin(), x), f(ops.Cos(), x)),
}


def formula(w: Lowering, op: Operator, y: TensorType, *inputs: Value) -> Value:
    demand(not y.quant, f"{op.kind} has no integer form")
    return _FORMULAS[type(op)](partial(compose.apply, w), *inputs)


def normalize(w: Lowering, op: ops.Normalize, y: TensorType, x: Value) -> Value:
    f = partial(compose.apply, w)
    mean = ops.ReduceMean((x.rank - 1,))
    if op.centre:
        x = f(_SUB, x, f(mean, x))
    return f(_MUL, x, f(ops.Rsqrt(), f(_ADD, f(mean, f(_MUL, x, x)), op.epsilon)))


RULES: dict[type[Operator], Rule] = {**dict.fromkeys(_FORMULAS, formula), ops.Normalize: normalize}
