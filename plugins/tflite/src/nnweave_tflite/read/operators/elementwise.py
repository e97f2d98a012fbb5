"""Arithmetic, comparisons and conversions."""

import functools
import math

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import Value, float16, float32, float64, int32, require
from nnweave_tflite import rows
from nnweave_tflite.read.call import OperatorCall, Reader, in_float, present
from nnweave_tflite.read.operators import signal, text

_LEAST_RANGE = 1e-30  # of FAKE_QUANT, so that its step is a normal float32


def unary(name: str) -> Reader:
    def read(call: OperatorCall, x: Value) -> Value:
        attributes = {ours: call[theirs] for theirs, ours in rows.ATTRIBUTES.get(name, {}).items()}
        return call.apply(rows.UNARY[name](quant=call.quant, **attributes), x)

    return read


def clamp(op: ops.Clip) -> Reader:
    return lambda call, x: call.apply(op, call.requantized(x, call.output))


def binary(kind: type[ops.Binary]) -> Reader:
    def read(call: OperatorCall, x: Value, y: Value) -> Value:
        if call.output.is_complex and kind is ops.Mul:
            return signal.complex_product(call, x, y)
        return call.activated(call.apply(kind(quant=call.quant), x, y))

    return read


def comparison(kind: type[ops.Comparison], swapped: bool = False) -> Reader:
    def read(call: OperatorCall, x: Value, y: Value) -> Value:
        if call.declared(0).type_name == "STRING":
            return text.compare(call, kind, x, y)
        convert = call.stored if x.quant == y.quant else call.real
        left, right = (y, x) if swapped else (x, y)
        return call.apply(kind(), convert(left), convert(right))

    return read


def right_shift(call: OperatorCall, x: Value, by: Value) -> Value:
    """The shift is clamped to the type's width."""
    by = call.apply(ops.Clip(0, 8 * x.dtype.itemsize - 1), by)
    return call.apply(ops.ShiftRight(), x, by)


def square(call: OperatorCall, x: Value) -> Value:
    return call.apply(ops.Mul(quant=call.quant), x, x)


def add_n(call: OperatorCall, first: Value, *others: Value | None) -> Value:
    return functools.reduce(functools.partial(call.apply, ops.Add()), present(others), first)


def select(call: OperatorCall, condition: Value, x: Value, y: Value) -> Value:
    """Unlike in SELECT_V2, a vector of conditions picks whole rows."""
    if condition.rank == 1 < x.rank:
        condition = compose.unsqueeze(call.b, condition, range(1, x.rank))
    return select_v2(call, condition, x, y)


def select_v2(call: OperatorCall, condition: Value, x: Value, y: Value) -> Value:
    return call.apply(ops.Where(), condition, call.stored(x), call.stored(y))


def cast(call: OperatorCall, x: Value) -> Value:
    target = call.output
    if target.type_name == "BFLOAT16":
        raise UnsupportedError("casting to bfloat16 is not supported")
    if call.declared(0).is_complex and not target.is_complex:
        x = compose.take(call.b, x, -1, 0)
    x = call.stored(x)
    if target.type_name == "FLOAT16":
        x = compose.cast(call.b, x, float16)
    if x.dtype.kind == "f" and target.dtype.kind in "iu" and target.dtype.itemsize < 4:
        limits = np.iinfo(target.dtype)  # LiteRT saturates where the IR's cast wraps around
        x = call.apply(ops.Clip(limits.min, limits.max), x)
    x = compose.cast(call.b, x, target.dtype)
    if target.is_complex and not call.declared(0).is_complex:
        return signal.as_complex(call, x)
    return x


def bitcast(call: OperatorCall, x: Value) -> Value:
    """Between widths, the narrow side has one more axis, which lists the parts from the lowest."""
    b, dtype = call.b, call.output.dtype
    if "FLOAT16" in (call.declared(0).type_name, call.output.type_name):
        raise UnsupportedError("reinterpreting float16 is not supported")
    require({x.dtype.kind, dtype.kind} <= {*"fiu"}, f"cannot read {x} as {dtype}")
    old, new = (np.dtype(f"u{type_.itemsize}") for type_ in (x.dtype, dtype))
    narrow, wide = sorted((old, new), key=lambda type_: type_.itemsize)
    shifts = b.constant(np.arange(0, wide.itemsize, narrow.itemsize) * 8, wide)
    x = b.add(ops.Reinterpret(old), x)
    if new.itemsize < old.itemsize:
        x = compose.cast(b, b.add(ops.ShiftRight(), compose.unsqueeze(b, x, [-1]), shifts), new)
    elif new.itemsize > old.itemsize:
        require(x.shape[-1:] == shifts.shape, f"the last axis of {x} does not make up one {dtype}")
        parts = b.add(ops.ShiftLeft(), compose.cast(b, x, new), shifts)
        x = compose.reduce(b, ops.ReduceSum, parts, [-1], keepdims=False)
    return b.add(ops.Reinterpret(dtype), x)


def quantize(call: OperatorCall, x: Value) -> Value:
    target = call.output
    if not (quant := target.stated_quant):
        raise ModelError(f'the output "{target.name}" has no scale')
    if target.type_name not in ("INT8", "UINT8", "INT16", "INT32"):
        raise UnsupportedError(f"quantizing to {target.type_name} is not supported")
    if x.dtype == int32 or quant.axis is not None:
        x = call.real_input(0, x)
    return call.apply(ops.Quantize(target.dtype, quant), x)


def fake_quant(call: OperatorCall, x: Value) -> Value:
    """The range moves so that zero is on a step. Float32 settles the tie of a symmetric range."""
    low = call["min"]
    high = call["max"]
    bits = call["num_bits"]
    require(
        _LEAST_RANGE < high - low < 1 / _LEAST_RANGE and 2 <= bits <= 16,
        f"cannot spread {bits} bits from {low} to {high}",
    )
    steps = 2**bits - 1 - call["narrow_range"]
    scale = float(np.float32(high - low) / np.float32(steps))
    zero_point = float(np.float32(-low / scale))
    low = -min(max(math.floor(zero_point + 0.5), 0), steps) * scale
    shifted = call.apply(ops.Sub(), call.apply(ops.Clip(low, low + steps * scale), x), low)
    level = call.apply(
        ops.Floor(), call.apply(ops.Add(), call.apply(ops.Div(), shifted, scale), 0.5)
    )
    return call.apply(ops.Add(), call.apply(ops.Mul(), level, scale), low)


def bucketize(call: OperatorCall, x: Value) -> Value:
    b = call.b
    x = compose.cast(b, x, float32 if x.dtype == float32 else float64)
    boundaries = b.constant(call["boundaries"], x.dtype)
    below = b.add(ops.Less(), compose.unsqueeze(b, x, [-1]), boundaries)
    passed = compose.cast(b, b.add(ops.Not(), below), int32)
    return compose.reduce(b, ops.ReduceSum, passed, [-1], keepdims=False)


READERS: dict[str, Reader] = {
    **{name: unary(name) for name in rows.UNARY},
    **{name: clamp(op) for name, op in rows.CLAMPS.items()},
    **{name: binary(kind) for name, kind in rows.BINARY.items()},
    **{name: comparison(kind) for name, kind in rows.COMPARISONS.items()},
    "ADD_N": in_float(add_n),
    "BITCAST": bitcast,
    "BUCKETIZE": bucketize,
    "CAST": cast,
    "DEQUANTIZE": lambda call, x: call.real_input(0, x),  # float16 weights are float32 already
    "FAKE_QUANT": fake_quant,
    "GREATER": comparison(ops.Less, swapped=True),
    "GREATER_EQUAL": comparison(ops.LessEqual, swapped=True),
    "QUANTIZE": quantize,
    "RIGHT_SHIFT": right_shift,
    "SELECT": select,
    "SELECT_V2": select_v2,
    "SQUARE": square,
}
