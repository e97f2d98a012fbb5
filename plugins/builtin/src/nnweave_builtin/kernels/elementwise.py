"""Kernels that work on each element by itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Array, Operator
from nnweave_builtin.kernels.table import KernelCall, KernelTable, widened

kernels = KernelTable()


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _gelu(x: Array, approximate: bool) -> Any:
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + _erf(np.asarray(x / math.sqrt(2))))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    # Only 1 and -1 survive a negative power, and there only its parity matters.
    powers = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, powers)


# Each row takes the arrays, then the operator's own attributes by name.
_UNARY: dict[type[Operator], Callable[..., Any]] = {
    ops.Abs: np.abs,
    ops.Neg: np.negative,
    ops.Sign: np.sign,
    ops.Not: np.invert,
    ops.Floor: np.floor,
    ops.Ceil: np.ceil,
    ops.Round: np.rint,
    ops.Sqrt: np.sqrt,
    ops.Rsqrt: lambda x: 1 / np.sqrt(x),
    ops.Exp: np.exp,
    ops.Log: np.log,
    ops.Sin: np.sin,
    ops.Cos: np.cos,
    ops.Tan: np.tan,
    ops.Asin: np.arcsin,
    ops.Acos: np.arccos,
    ops.Atan: np.arctan,
    ops.Sinh: np.sinh,
    ops.Cosh: np.cosh,
    ops.Tanh: np.tanh,
    ops.Asinh: np.arcsinh,
    ops.Acosh: np.arccosh,
    ops.Atanh: np.arctanh,
    ops.Erf: _erf,
    ops.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    ops.Softplus: lambda x: np.logaddexp(x, 0),
    ops.HardSwish: lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    ops.Gelu: _gelu,
    ops.LeakyRelu: lambda x, slope: np.where(x < 0, x * slope, x),
    ops.Elu: lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
}

_BINARY: dict[type[Operator], Callable[..., Any]] = {
    ops.Add: np.add,
    ops.Sub: np.subtract,
    ops.Mul: np.multiply,
    ops.Div: _divide,
    ops.FloorDiv: lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    ops.FloorMod: np.mod,
    ops.Rem: np.fmod,
    ops.Pow: _power,
    ops.Minimum: np.minimum,
    ops.Maximum: np.maximum,
    ops.SquaredDifference: lambda a, b: np.square(a - b),
    ops.PRelu: lambda a, b: np.where(a < 0, a * b, a),
    ops.Atan2: np.arctan2,
    ops.And: np.bitwise_and,
    ops.Or: np.bitwise_or,
    ops.Xor: np.bitwise_xor,
    ops.ShiftLeft: np.left_shift,
    ops.ShiftRight: np.right_shift,
    ops.Equal: np.equal,
    ops.NotEqual: np.not_equal,
    ops.Less: np.less,
    ops.LessEqual: np.less_equal,
}


def _with_attributes(row: Callable[..., Any], op: Operator) -> Callable[..., Any]:
    return partial(row, **{name: value for name, value in op.attributes.items() if name != "quant"})


@kernels.of(*_UNARY)
def unary(op: ops.Unary, call: KernelCall, x: Array) -> Any:
    function = _with_attributes(_UNARY[type(op)], op)
    if not op.quant:
        return function(widened(x))
    table = integer.lookup_table(function, call.inputs[0], call.output)
    return table[x.astype(np.intp) - np.iinfo(x.dtype).min]


@kernels.of(*_BINARY)
def binary(op: Operator, call: KernelCall, a: Array, b: Array) -> Any:
    function = _with_attributes(_BINARY[type(op)], op)
    (a_type, b_type), y = call.inputs, call.output
    if not y.quant:
        return function(a, b)
    if not isinstance(op, ops.Add | ops.Sub | ops.Mul):
        real = function(integer.dequantize(a, a_type), integer.dequantize(b, b_type))
        return integer.quantize(real, y)
    a, b = integer.centred(a, a_type), integer.centred(b, b_type)
    if isinstance(op, ops.Mul):
        return integer.store(a * b * integer.product_ratio(a_type, b_type, y)[0], y)
    return integer.store(function(a * integer.ratio(a_type, y), b * integer.ratio(b_type, y)), y)


@kernels.of(ops.Clip)
def clip(op: ops.Clip, call: KernelCall, x: Array) -> Any:
    low, high = (op.low, op.high) if x.dtype.kind == "f" else integer.clip_bounds(op, call.output)
    return np.minimum(np.maximum(x, low), high)


@kernels.of(ops.Where)
def where(op: ops.Where, call: KernelCall, condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@kernels.of(ops.Cast)
def cast(op: ops.Cast, call: KernelCall, x: Array) -> Array:
    if x.dtype.kind == "f" and op.dtype.kind in "iu":
        wide = op.dtype if op.dtype.itemsize >= 4 else np.dtype(np.int32)
        limits, whole = np.iinfo(wide), np.trunc(x.astype(np.float64))
        # The greatest 64-bit integers are no floats, so saturate after converting.
        above = whole >= float(limits.max + 1)
        inside = np.where(above | np.isnan(whole), 0, np.maximum(whole, limits.min))
        x = np.where(above, limits.max, inside.astype(wide))
    return x.astype(op.dtype)


@kernels.of(ops.Reinterpret)
def reinterpret(op: ops.Reinterpret, call: KernelCall, x: Array) -> Array:
    return x.view(op.dtype)


@kernels.of(ops.Quantize)
def quantize(op: ops.Quantize, call: KernelCall, x: Array) -> Array:
    (x_type,), y = call.inputs, call.output
    if x_type.quant:
        return integer.store(integer.centred(x, x_type) * integer.ratio(x_type, y), y)
    return integer.quantize(x, y)


@kernels.of(ops.Dequantize)
def dequantize(op: ops.Dequantize, call: KernelCall, x: Array) -> Array:
    return integer.dequantize(x, call.inputs[0])
