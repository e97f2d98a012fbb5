"""Recipes for operators that work on each element by itself."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.ir import Dim, Quantization, Shape, TensorType, Value
from nnweave.ir.types import bool_, float32
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import (
    BOOLEANS,
    EVERYTHING,
    FLOATS,
    INTEGERS,
    NUMBERS,
    QUANTIZED,
    REALS,
    Apply,
    Recipes,
)

recipes = Recipes()
_RANKS = (4, 0, 1, 2, 3, 5)
_PLAIN = FLOATS + INTEGERS + BOOLEANS


def _broadcasting(d: Draft, shape: Shape) -> Shape:
    """A shape that broadcasts to this one."""
    patchy: list[Dim] = [d.pick(dim, 1) for dim in shape]
    return d.pick(shape, shape, shape[-1:], (), tuple(patchy))


def _unary(d: Draft, kind: Any, x: Value) -> Value:
    attributes: dict[Any, dict[str, Any]] = {
        ops.Gelu: {"approximate": d.flag()},
        ops.LeakyRelu: {"slope": d.pick(0.1, 0.0, 1.5, -0.5)},
        ops.Elu: {"alpha": d.pick(1.0, 0.3)},
    }
    return d.b.add(kind(quant=d.result_quant(x), **attributes.get(kind, {})), x)


def _binary(d: Draft, kind: Any, x: Value) -> Value:
    other = d.operand(d.like(x, _broadcasting(d, x.shape)), special=True)
    op = kind(quant=d.result_quant(x)) if x.quant else kind()
    return d.b.add(op, *d.pick((x, other), (other, x)))


def _register_functions(kinds: Iterable[type[ops.Unary | ops.Binary]], apply: Apply) -> None:
    """Each for the elements that its `kinds` allow; quantized tensors count as floats."""
    for kind in kinds:
        allowed = (e for e in EVERYTHING if ("f" if e.quantized else e.dtype.kind) in kind.kinds)
        recipes.of(kind, elements=tuple(allowed), ranks=_RANKS)(apply)


_register_functions(ops.Unary.__subclasses__(), _unary)
_register_functions(ops.Binary.__subclasses__(), _binary)
recipes.of(*ops.Comparison.__subclasses__(), elements=_PLAIN, ranks=_RANKS)(_binary)


@recipes.of(ops.Clip, elements=NUMBERS, ranks=_RANKS)
def clip(d: Draft, kind: Any, x: Value) -> Value:
    return d.b.add(ops.Clip(*d.pick((0, math.inf), (0, 6), (-1, 1), (-math.inf, 2), (1, 0))), x)


@recipes.of(ops.Where, ranks=_RANKS)
def where(d: Draft, kind: Any, x: Value) -> Value:
    condition = d.operand(TensorType(bool_, _broadcasting(d, x.shape)))
    other = d.operand(x.type.with_shape(_broadcasting(d, x.shape)), special=True)
    return d.b.add(ops.Where(), condition, x, other)


@recipes.of(ops.Cast, elements=_PLAIN, ranks=_RANKS)
def cast(d: Draft, kind: Any, x: Value) -> Value:
    names = "int32", "float32", "int64", "bool", "uint8", "int8", "int16", "float64", "float16"
    return d.b.add(ops.Cast(np.dtype(d.pick(*(name for name in names if x.dtype != name)))), x)


@recipes.of(ops.Reinterpret, elements=NUMBERS, ranks=_RANKS)
def reinterpret(d: Draft, kind: Any, x: Value) -> Value:
    letter = "u" if x.dtype.kind == "i" else "i"
    return d.b.add(ops.Reinterpret(np.dtype(f"{letter}{x.dtype.itemsize}")), x)


def _perhaps_per_channel(d: Draft, quant: Quantization, x: Value) -> Quantization:
    axis = d.axis(x)
    if not isinstance(count := x.shape[axis], int) or not count or d.pick(True, True, False):
        return quant
    return Quantization.of(quant.scale * d.numbers.uniform(0.5, 2, count), quant.zero_point, axis)


@recipes.of(ops.Quantize, elements=tuple(e for e in REALS if e.quantized or e.dtype == float32))
def quantize(d: Draft, kind: Any, x: Value) -> Value:
    dtype = d.pick(*QUANTIZED).dtype
    quant = d.quant(dtype, is_result=True)
    return d.b.add(ops.Quantize(dtype, quant if x.quant else _perhaps_per_channel(d, quant, x)), x)


@recipes.of(ops.Dequantize, elements=QUANTIZED)
def dequantize(d: Draft, kind: Any, x: Value) -> Value:
    assert x.quant
    if (quant := _perhaps_per_channel(d, x.quant, x)) != x.quant:
        x = d.input(TensorType(x.dtype, x.shape, quant))
    return d.b.add(ops.Dequantize(), x)
