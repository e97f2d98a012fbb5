"""Runs an operator in wider types, where the format has no kernel for its own."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, Operator, TensorType, Value, float32, int32


def in_wider_types(
    b: Builder, op: Operator, types: Sequence[TensorType], inputs: Sequence[Value]
) -> list[Value]:
    """Compute quantized tensors in float32, and narrow integers and booleans in int32.

    Gives no results if that would not help.
    """
    if isinstance(op, ops.Opaque | ops.Scan | ops.Quantize | ops.Dequantize | ops.Reinterpret):
        return []
    if any(x.quant for x in inputs):
        if isinstance(op, ops.Linear) and inputs[0].quant and not op.quant:
            return []  # float32 cannot hold every sum
        float_op, real = _dequantized(b, op, inputs)
        results = b.add_all(float_op, *real)
        if inputs[0].quant and inputs[0].data is None:
            lack = f"the format has no kernel for such a {op.kind} in {inputs[0].dtype}"
            warnings.warn(f"{lack}, so the new file computes it in float", stacklevel=1)
        return [
            b.add(ops.Quantize(type_.dtype, type_.quant), y) if type_.quant else y
            for y, type_ in zip(results, types, strict=True)
        ]
    kept = 1 if isinstance(op, ops.Where) else 0  # its condition stays a boolean
    narrow = [x.dtype.kind in "biu" and x.dtype.itemsize < 4 for x in inputs[kept:]]
    if not any(narrow) or isinstance(op, ops.Cast | ops.NonZero | ops.Pow):
        return []
    wide = [
        compose.cast(b, x, int32) if is_narrow else x
        for x, is_narrow in zip(inputs[kept:], narrow, strict=True)
    ]
    results = b.add_all(op, *inputs[:kept], *wide)
    return [compose.cast(b, y, t.dtype) for y, t in zip(results, types, strict=True)]


def _dequantized(b: Builder, op: Operator, inputs: Sequence[Value]) -> tuple[Operator, list[Value]]:
    """The float operator and its inputs."""
    x = inputs[0]
    real = [b.add(ops.Dequantize(), value) if value.quant else value for value in inputs]
    changes: dict[str, Any] = {key: None for key in ("quant", "dtype") if key in op.attributes}
    if isinstance(op, ops.Weighted) and x.quant:
        steps = bias_scales(x, inputs[1])
        bias = compose.cast(b, inputs[2], float32)
        if bias.data is None:
            real[2] = b.add(ops.Mul(), bias, b.constant(steps, float32))
        else:
            real[2] = b.constant(bias.data * steps, float32)
    if isinstance(op, ops.Pad) and x.quant:
        changes["value"] = (op.value - x.quant.zero_point) * x.quant.scale
    return replace(op, **changes), real


def bias_scales(x: Value, w: Value) -> Array:
    assert x.quant and w.quant
    return np.multiply(x.quant.scale, w.quant.scales)
