"""Arithmetic, logic, activations and casts."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Operator, Quantization, Value, require
from nnweave_onnx.context import Converter, Declined, NodeContext
from nnweave_onnx.elements import Element, Tensor, convert, held_as, is_exotic, stored_as
from nnweave_onnx.operators.activations import ACTIVATIONS


def direct(kind: Callable[[], Operator]) -> Converter:
    return lambda c, *inputs: c.b.add(kind(), *inputs)


def activation(name: str) -> Converter:
    function, defaults = ACTIVATIONS[name]
    return lambda c, x: function(c.b, x, **{key: c.real(key, defaults[key]) for key in defaults})


def swapped(op: Operator) -> Converter:
    return lambda c, a, b: c.b.add(op, b, a)


def variadic(op: Operator) -> Converter:
    return lambda c, first, *others: reduce(lambda a, b: c.b.add(op, a, b), others, first)


def through_float(function: Callable[[NodeContext, Value], Value]) -> Converter:
    """A function of real numbers that also takes integers, and truncates its result for them."""
    return lambda c, x: c.cast(function(c, as_float(c, x)), x.dtype)


def as_float(c: NodeContext, x: Value) -> Value:
    return x if x.dtype.kind == "f" else c.cast(x, np.float64)


def mean(c: NodeContext, first: Value, *others: Value) -> Value:
    return c.div(reduce(c.add, others, first), 1 + len(others))


def power(c: NodeContext, x: Value, y: Value) -> Value:
    base = as_float(c, x) if y.dtype.kind == "f" else x
    return c.cast(c.apply(ops.Pow(), base, c.cast(y, base.dtype)), x.dtype)


def clip(c: NodeContext, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if c.opset < 11:
        return c.apply(ops.Clip(c.real("min", -math.inf), c.real("max", math.inf)), x)
    least, most = _plain_bound(low, -math.inf), _plain_bound(high, math.inf)
    if least is not None and most is not None:
        return c.apply(ops.Clip(least, most), x)
    for op, bound in ((ops.Maximum(), low), (ops.Minimum(), high)):
        if bound is not None:
            x = c.apply(op, x, c.reshape(bound))
    return x


def _plain_bound(bound: Value | None, absent: float) -> float | None:
    """The bound as a number, if it is a constant that a float can hold."""
    if bound is None:
        return absent
    if bound.data is None or bound.data.size != 1 or bound.dtype.kind not in "fiu":
        return None
    number = bound.data.item()
    return float(number) if float(number) == number else None


def celu(c: NodeContext, x: Value) -> Value:
    alpha = c.real("alpha", 1.0)
    curve = c.mul(c.sub(c.apply(ops.Exp(), c.div(x, alpha)), 1), alpha)
    return c.where(c.less(x, 0), curve, x)


def swish(default_alpha: float) -> Converter:
    def converter(c: NodeContext, x: Value) -> Value:
        alpha = c.real("alpha", default_alpha)
        return c.mul(x, c.apply(ops.Sigmoid(), x if alpha == 1 else c.mul(x, alpha)))

    return converter


def shrink(c: NodeContext, x: Value) -> Value:
    bias, limit = c.real("bias", 0.0), c.real("lambd", 0.5)
    above = c.where(c.less(limit, x), c.sub(x, bias), 0)
    return c.where(c.less(x, -limit), c.add(x, bias), above)


def is_infinite(c: NodeContext, x: Value) -> Value:
    # NaN equals nothing, so it switches one side's test off.
    high = math.inf if c.flag("detect_positive", True) else math.nan
    low = -math.inf if c.flag("detect_negative", True) else math.nan
    return c.apply(ops.Or(), c.apply(ops.Equal(), x, high), c.apply(ops.Equal(), x, low))


def expm1(c: NodeContext, x: Value) -> Value:
    """Near zero `2t / (1 - t)` with `t = tanh(x / 2)`, which does not cancel."""
    t = c.apply(ops.Tanh(), c.mul(x, 0.5))
    near = c.div(c.mul(t, 2), c.sub(1, t))
    return c.where(c.less(c.apply(ops.Abs(), x), 1), near, c.sub(c.apply(ops.Exp(), x), 1))


def cast_to(c: NodeContext, x: Value, element: Element) -> Tensor:
    c.ignore("saturate", "round_mode")  # they concern only the exotic types
    if element == c.element(0):
        return Tensor(x, element)
    if element == "bfloat16":
        return Tensor(_rounded_to_bfloat16(c, c.cast(x, np.float32)), element)
    if is_exotic(element) or stored_as(element).kind in "Oc":
        raise Declined(f"a cast to {element} is not compiled")
    y = convert(c.b, c.cast(x, stored_as(element)), held_as(element))
    if x.data is not None and x.rank > 2 and x.dtype == np.int8 and element == "float32":
        c.scope.stored[y] = x.data
    return Tensor(y, element)


def multiply(c: NodeContext, x: Value, y: Value) -> Value:
    """A filter of int8 that is cast and scaled by channel stays quantized, for writers to keep."""
    steps, scales = c.scope.stored.get(x), y.data
    if steps is not None and steps.dtype == np.int8 and scales is not None and y.rank == x.rank:
        axes = [axis for axis, size in enumerate(y.shape) if size != 1]
        fits = len(axes) < 2 and all(y.shape[axis] == x.shape[axis] for axis in axes)
        if fits and x.dtype == y.dtype == np.float32 and np.all((scales > 0) & (scales < np.inf)):
            quant = Quantization.of(scales, axis=next(iter(axes), None))
            return c.b.add(ops.Dequantize(), c.b.constant(steps, quant=quant))
    return c.b.add(ops.Mul(), x, y)


def _rounded_to_bfloat16(c: NodeContext, x: Value) -> Value:
    """Keep the upper 16 bits, rounding half to even."""
    bits = c.apply(ops.Reinterpret(np.dtype(np.int32)), x)
    odd = c.apply(ops.And(), c.apply(ops.ShiftRight(), bits, 16), 1)
    upper = c.apply(ops.And(), c.add(bits, c.add(odd, 0x7FFF)), -0x10000)
    return c.where(c.apply(ops.Equal(), x, x), c.apply(ops.Reinterpret(x.dtype), upper), x)


def bit_cast(c: NodeContext, x: Value) -> Tensor:
    element = c.element_attribute("to")
    if any(is_exotic(e) or stored_as(e).kind not in "fiu" for e in (element, c.element(0))):
        raise Declined(f"{c.element(0)} is not reinterpreted as {element} in compiled code")
    bits = c.b.add(ops.Reinterpret(stored_as(element)), convert(c.b, x, stored_as(c.element(0))))
    return Tensor(convert(c.b, bits, held_as(element)), element)


def fast_gelu(c: NodeContext, x: Value, bias: Value | None = None) -> Value:
    return c.apply(ops.Gelu(approximate=True), c.add_optional(x, bias))


def prelu(c: NodeContext, x: Value, slope: Value) -> Value:
    require(slope.rank <= x.rank, f"the slope {slope} must broadcast to {x}")
    return c.apply(ops.PRelu(), x, slope)


_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos"),
    *("Cosh", "Div", "Equal", "Exp", "Floor", "HardSwish", "Less", "Log", "Mul", "Neg", "Not"),
    *("Or", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Sqrt", "Sub", "Tan", "Tanh"),
    "Xor",
)
DIRECT: dict[str, type[Operator]] = {name: getattr(ops, name) for name in _SAME_NAME}
"""The operators that mean just what one of the IR's does. The writer inverts this table."""
DIRECT |= {"LessOrEqual": ops.LessEqual, "Where": ops.Where}
_ACTIVATIONS = ("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Softsign", "ThresholdedRelu")
_SHIFTS = {"LEFT": ops.ShiftLeft(), "RIGHT": ops.ShiftRight()}
_GELUS = {"none": ops.Gelu(), "tanh": ops.Gelu(approximate=True)}

OPERATORS: dict[str, Converter] = {
    **{name: direct(kind) for name, kind in DIRECT.items()},
    **{name: activation(name) for name in _ACTIVATIONS},
    "BitCast": bit_cast,
    "BitShift": lambda c, x, y: c.apply(c.choice("direction", _SHIFTS), x, y),
    "BitwiseAnd": direct(ops.And),
    "BitwiseNot": direct(ops.Not),
    "BitwiseOr": direct(ops.Or),
    "BitwiseXor": direct(ops.Xor),
    "Cast": lambda c, x: cast_to(c, x, c.element_attribute("to")),
    "CastLike": lambda c, x, like: cast_to(c, x, c.element(1)),
    "Celu": celu,
    "Clip": clip,
    "Erf": through_float(lambda c, x: c.apply(ops.Erf(), x)),
    "Expm1": expm1,
    "Gelu": lambda c, x: c.apply(c.choice("approximate", _GELUS, "none"), x),
    "Greater": swapped(ops.Less()),
    "GreaterOrEqual": swapped(ops.LessEqual()),
    "IsInf": is_infinite,
    "IsNaN": lambda c, x: c.apply(ops.NotEqual(), x, x),
    "Log1p": lambda c, x: compose.log1p(c.b, x),
    "Max": variadic(ops.Maximum()),
    "Mean": mean,
    "Min": variadic(ops.Minimum()),
    "Mish": lambda c, x: c.mul(x, c.apply(ops.Tanh(), c.apply(ops.Softplus(), x))),
    "Mod": lambda c, a, b: c.apply(ops.Rem() if c.flag("fmod") else ops.FloorMod(), a, b),
    "Mul": multiply,
    "Pow": power,
    "PRelu": prelu,
    "Reciprocal": lambda c, x: c.div(1, x),
    "Shrink": through_float(shrink),
    "Sum": variadic(ops.Add()),
    "Swish": swish(1.0),
    "com.microsoft.BiasGelu": lambda c, x, bias: c.apply(ops.Gelu(), c.add(x, bias)),
    "com.microsoft.FastGelu": fast_gelu,
    "com.microsoft.Gelu": direct(ops.Gelu),
    "com.microsoft.QuickGelu": swish(1.702),
}
