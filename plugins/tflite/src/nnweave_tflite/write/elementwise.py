"""Rules for arithmetic and conversions."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnweave import compose, integer, ops
from nnweave.ir import (
    Array,
    DType,
    Operator,
    Quantization,
    TensorType,
    Value,
    bool_,
    int8,
    int16,
    int32,
    uint8,
)
from nnweave_tflite import rows
from nnweave_tflite.format.types import TYPE_NAMES
from nnweave_tflite.write.integer_formulas import IN_INT16, in_int16, number_like, times
from nnweave_tflite.write.kernels import kernel_version
from nnweave_tflite.write.lowering import Lowering, Native, Rule, demand, is_native
from nnweave_tflite.write.signs import flipped

_BROADCAST_FURTHER = {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SELECT_V2"}
_PROBABILITIES = {
    uint8: Quantization.of(2.0**-8),
    int8: Quantization.of(2.0**-8, -128),
    int16: Quantization.of(2.0**-15),
}
FIXED_OUTPUTS: dict[type[Operator], dict[DType, Quantization]] = {
    ops.Sigmoid: _PROBABILITIES,
    ops.Softmax: _PROBABILITIES,
    ops.Tanh: {
        uint8: Quantization.of(2.0**-7, 128),
        int8: Quantization.of(2.0**-7),
        int16: Quantization.of(2.0**-15),
    },
}
"""The only quantization that the format allows for the results of these operators."""


def through_fixed_output(
    w: Lowering, op: ops.Unary | ops.Softmax, y: TensorType, x: Value
) -> Value | None:
    """Compute in the quantization that the format demands and convert, unless `y` has it.

    Where 8 bits of that would be over twice as coarse as `y`, compute in 16.
    """
    fixed = FIXED_OUTPUTS.get(type(op), {})
    if not (y.quant and x.quant and fixed) or (y.quant, y.dtype) == (fixed.get(x.dtype), x.dtype):
        return None
    demand(x.dtype in fixed, f"{op.kind} cannot take {x.type}")
    if x.dtype == int8 and fixed[int8].scale > 2 * y.quant.scale:
        x = in_int16(w, x)
    demand(fixed[x.dtype].scale <= 2 * y.quant.scale, f"{op.kind} cannot give {y}")
    changes: dict[str, Any] = {"dtype": None} if isinstance(op, ops.Softmax) else {}
    result = w.add(replace(op, quant=fixed[x.dtype], **changes), x)
    return w.add(ops.Quantize(y.dtype, y.quant), result)


def unary(w: Lowering, op: ops.Unary, y: TensorType, x: Value) -> Value:
    if converted := through_fixed_output(w, op, y, x):
        return converted
    if x.dtype == int16 and x.quant and type(op) in IN_INT16:
        return IN_INT16[type(op)](w, x, y)
    name = rows.name_in(rows.UNARY, op)
    options = {theirs: getattr(op, ours) for theirs, ours in rows.ATTRIBUTES.get(name, {}).items()}
    return w.native(name, y, x, **options)


def hard_swish_beside_integers(w: Lowering, op: ops.HardSwish, y: TensorType, x: Value) -> Value:
    """Vela refuses a whole file that has HARD_SWISH on floats."""
    if x.quant:
        return unary(w, op, y, x)
    gate = w.add(ops.Clip(0.0, 6.0), compose.apply(w, ops.Add(), x, 3))
    return w.add(ops.Mul(), x, compose.apply(w, ops.Mul(), gate, 1 / 6))


def elu(w: Lowering, op: ops.Elu, y: TensorType, x: Value) -> Value:
    if op.alpha == 1:
        return unary(w, op, y, x)
    demand(not x.quant, "ELU has no alpha")
    below = w.add(ops.Elu(), w.add(ops.Clip(high=0), x))
    return w.add(ops.Add(), w.add(ops.Clip(0), x), compose.apply(w, ops.Mul(), below, op.alpha))


def _broadcasting(w: Lowering, name: str, y: TensorType, *inputs: Value, **options: Any) -> Value:
    """Add an operator, at a rank at which its kernel can broadcast. The last input picks it."""
    shape = y.shape
    most = 5 if name in _BROADCAST_FURTHER else 4
    if y.rank > most and any(x.shape != shape for x in inputs):
        whole = (x if x.type.size == 1 else compose.expand(w, x, shape) for x in inputs)
        inputs = tuple(compose.reshape(w, x, [x.type.size]) for x in whole)
        y = y.with_shape([y.size])
    return compose.reshape(w, w.native_all(name, [y], inputs, inputs[-1].type, options)[0], shape)


def binary(w: Lowering, op: Operator, y: TensorType, a: Value, b: Value) -> Value:
    name = rows.name_in({**rows.BINARY, **rows.COMPARISONS}, op)
    options = {}
    if isinstance(op, ops.Xor) and a.dtype == bool_:
        name = "NOT_EQUAL"
    if isinstance(op, ops.Maximum | ops.Minimum):
        demand(a.quant == b.quant == y.quant, f"{name} cannot change the scale")
    if y.dtype == int16 and y.quant and name in ("ADD", "SUB"):
        options = {"pot_scale_int16": False}
    if isinstance(op, ops.Atan2):  # its kernel does not broadcast
        a, b = (compose.expand(w, x, y.shape) for x in (a, b))
    if isinstance(op, ops.PRelu):  # its kernel broadcasts only the slope
        a = compose.expand(w, a, y.shape)
    return _broadcasting(w, name, y, a, b, **options)


def shift_right(w: Lowering, op: ops.ShiftRight, y: TensorType, a: Value, b: Value) -> Value:
    """The kernel clamps a shift to the type's width, where the IR shifts every bit out."""
    apply = partial(compose.apply, w)
    bits = 8 * a.dtype.itemsize
    if a.dtype.kind == "i":
        return binary(w, op, y, a, apply(ops.Where(), apply(ops.Less(), b, 0), bits, b))
    shifted = binary(w, op, y, a, b)
    if b.data is not None and (b.data < bits).all():
        return shifted
    return apply(ops.Where(), apply(ops.Less(), b, bits), shifted, 0)


def clip(w: Lowering, op: ops.Clip, y: TensorType, x: Value) -> Value:
    """On integers, clamps that differ only beyond the type's range are the same."""

    def bounds(clamp: ops.Clip) -> tuple[float, float]:
        is_float = x.dtype.kind == "f"
        return (clamp.low, clamp.high) if is_float else integer.clip_bounds(clamp, y)

    (low, high), (least, most) = bounds(op), bounds(ops.Clip())
    if (low, high) == (least, most):
        return x
    for name, clamp in rows.CLAMPS.items():
        if bounds(clamp) == (low, high) and kernel_version(name, y):
            return w.native(name, y, x)
    for kind, bound, idle in ((ops.Maximum, low, least), (ops.Minimum, high, most)):
        if bound != idle:
            x = w.add(kind(quant=y.quant), x, w.constant(bound, y.dtype, y.quant))
    return x


def _positions_in_int32(w: Lowering, x: Value) -> Value | None:
    """If `x` is of ARG_MAX or ARG_MIN. TFLite Micro has those, and CAST, for int32 alone."""
    while is_native(x, "RESHAPE"):
        x = x.operands[0]
    if not (isinstance(x.op, Native) and x.op.name in rows.POSITIONS):
        return None
    return w.native(x.op.name, replace(x.type, dtype=int32), *x.operands, output_type="INT32")


def cast(w: Lowering, op: ops.Cast, y: TensorType, x: Value) -> Value:
    if x.data is not None and x.dtype.kind != "f":
        return w.constant(x.data.astype(y.dtype))
    if x.dtype.kind == "f" and y.dtype.kind in "iu" and y.dtype.itemsize < 4:
        x = compose.cast(w, x, int32)  # so that it wraps around
    if y.dtype == int32 and (narrow := _positions_in_int32(w, x)):
        return w.reshaped(narrow, y)
    version = kernel_version("CAST", y)
    demand(version, f"CAST cannot give {y.dtype}")
    types = {"in_data_type": TYPE_NAMES[x.dtype], "out_data_type": TYPE_NAMES[y.dtype]}
    return w.native("CAST", y, x, version=version or 1, **types)


def reinterpret(w: Lowering, op: ops.Reinterpret, y: TensorType, x: Value) -> Value:
    if x.data is not None:
        return Value(y, x.data.view(y.dtype))
    return w.reshaped(x, y) if x.dtype == y.dtype else w.native("BITCAST", y, x)


def _line_of_integers(w: Lowering, x: Value, y: TensorType) -> Value | None:
    """`x` in `y`'s quantization, if it is `clip(a * dequantized + b)`, as a hard sigmoid is."""
    clamp = rows.CLAMPS.get(x.op.name) if isinstance(x.op, Native) else None
    terms = []
    x = x.operands[0] if clamp else x
    for name in "ADD", "MUL":
        number = x.operands[1].data if is_native(x, name) else None
        if number is None or number.size != 1 or not 0 < number.item() < math.inf:
            return None
        terms.append(number.item())
        x = x.operands[0]
    if not is_native(x, "DEQUANTIZE") or not y.quant or y.quant.axis is not None:
        return None
    (stored,), (offset, slope) = x.operands, terms
    if (stored.dtype, stored.shape) != (y.dtype, y.shape):
        return None
    result = w.add(ops.Add(quant=y.quant), times(w, stored, slope), number_like(w, offset, stored))
    return w.add(clamp, result) if clamp else result


def quantize(w: Lowering, op: ops.Quantize, y: TensorType, x: Value) -> Value:
    demand(kernel_version("DEQUANTIZE", y), f"QUANTIZE cannot give {y}")
    if clamped_line := _line_of_integers(w, x, y):
        return clamped_line
    per_channel = any(quant and quant.axis is not None for quant in (x.quant, y.quant))
    if x.quant and per_channel:
        x = w.add(ops.Dequantize(), x)
    elif (x.dtype, y.dtype) == (uint8, int16):
        x = flipped(w, x, int8)
    elif (x.dtype, y.dtype) == (int16, uint8):
        signed = Quantization.of(op.quant.scale, op.quant.zero_point - 128)
        return flipped(w, w.add(ops.Quantize(int8, signed), x), uint8)
    if op.quant.axis is None:
        return w.native("QUANTIZE", y, x)
    scales, _ = op.quant.arrays(x.rank)
    steps = w.add(ops.Div(), x, w.constant(scales, x.dtype))
    unit, offsets = _in_steps(y)
    if offsets.any():
        steps = w.add(ops.Add(), steps, w.constant(offsets, x.dtype))
    return w.add(ops.Reinterpret(y.dtype, y.quant), w.add(ops.Quantize(y.dtype, unit), steps))


def dequantize(w: Lowering, op: ops.Dequantize, y: TensorType, x: Value) -> Value:
    quant = integer.quantization(x.type)
    has_kernel = kernel_version("DEQUANTIZE", x.type)
    if has_kernel and quant.axis is None:
        return w.native("DEQUANTIZE", y, x)
    scales, offsets = quant.arrays(x.rank)
    if has_kernel:
        unit, offsets = _in_steps(x.type)
        steps = w.add(ops.Dequantize(), w.add(ops.Reinterpret(x.dtype, unit), x))
    elif x.data is not None:
        return w.constant(integer.dequantize(x.data, x.type))
    else:
        steps = compose.cast(w, w.add(ops.Reinterpret(x.dtype), x), y.dtype)
    if np.any(offsets):
        steps = w.add(ops.Sub(), steps, w.constant(offsets, y.dtype))
    return w.add(ops.Mul(), steps, w.constant(scales, y.dtype))


def _in_steps(x: TensorType) -> tuple[Quantization, Array]:
    """A quantization of scale 1, and how far each channel's zero point is from its one.

    TFLite Micro takes a per-channel QUANTIZE or DEQUANTIZE, but uses the first channel's scale for
    all. So the channels' scales are applied in float.
    """
    quant = integer.quantization(x)
    first = quant.zero_points[0]
    return Quantization.of(1, first), np.asarray(quant.arrays(x.rank)[1] - first)


RULES: dict[type[Operator], Rule] = {
    **dict.fromkeys(rows.UNARY.values(), unary),
    **dict.fromkeys([*rows.BINARY.values(), *rows.COMPARISONS.values()], binary),
    ops.Cast: cast,
    ops.Clip: clip,
    ops.Dequantize: dequantize,
    ops.Elu: elu,
    ops.Quantize: quantize,
    ops.Reinterpret: reinterpret,
    ops.ShiftRight: shift_right,
    ops.Where: lambda w, op, y, *inputs: _broadcasting(w, "SELECT_V2", y, *inputs),
}
