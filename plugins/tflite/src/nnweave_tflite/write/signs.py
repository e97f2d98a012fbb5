"""Computes uint8 tensors in int8, which has kernels that uint8 lacks, or the other way round.

Moving the stored values and the zero point by 128 changes no real number.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.ir import DType, Graph, Operator, Quantization, TensorType, Value, int8, uint8
from nnweave_tflite.write.lowering import Lowering, Rule, is_native

_SHIFTS = {int8: -128, uint8: 128}


def mixes_signs(graph: Graph) -> bool:
    """Whether a product is of types that have a kernel only under the other sign.

    Or whether uint8 results become int8 in any case, as pixels do after a transpose.
    """
    for node in graph.all_nodes():
        if isinstance(node.op, ops.Quantize) and node.op.dtype != uint8:
            (x,) = node.inputs
            if x.dtype == uint8 and x.op and x.op.rearranges:
                return True
        if isinstance(node.op, ops.Linear) and _is_byte(node.inputs[0].type):
            x, w, *_ = node.inputs
            is_native_uint8 = isinstance(node.op, ops.Weighted) and _suits_uint8(w)
            if not (is_native_uint8 if x.dtype == uint8 else _is_symmetric_int8(w, node.op)):
                return True
    return False


def in_int8(
    rule: Rule, w: Lowering, op: Operator, y: Any, *inputs: Value
) -> Value | Sequence[Value]:
    """Apply a rule in int8. Weights with a zero point have a kernel only in uint8."""
    if not isinstance(y, TensorType) or isinstance(op, ops.Reinterpret | ops.Opaque | ops.Scan):
        return rule(w, op, y, *inputs)
    dtype = int8
    if isinstance(op, ops.Weighted) and inputs[1].quant:
        if not inputs[0].quant:
            return rule(w, op, y, *inputs)
        if any(_shifted(inputs[1].type, int8).quant.zero_points):  # type: ignore[union-attr]
            dtype = uint8
    result = _shifted(y, dtype)
    operands = [flipped(w, x, dtype) for x in inputs]
    if result == y and all(new is old for new, old in zip(operands, inputs, strict=True)):
        return rule(w, op, y, *inputs)
    changes = {key: getattr(result, key) for key in ("quant", "dtype") if getattr(op, key, None)}
    if isinstance(op, ops.Pad):
        changes["value"] = op.value + _SHIFTS[dtype]
    return flipped(w, w.add(replace(op, **changes), *operands), y.dtype)


def _is_byte(x: TensorType) -> bool:
    return bool(x.quant) and x.dtype in _SHIFTS


def _suits_uint8(w: Value) -> bool:
    return w.dtype == uint8 and bool(w.quant and w.quant.axis is None)


def _is_symmetric_int8(w: Value, op: Operator) -> bool:
    has_offset = isinstance(op, ops.Weighted) and w.quant and any(w.quant.zero_points)
    return w.dtype == int8 and not has_offset


def _shifted(x: TensorType, dtype: DType) -> TensorType:
    if not x.quant or not _is_byte(x) or x.dtype == dtype:
        return x
    zero_points = np.add(x.quant.zero_points, _SHIFTS[dtype])
    return replace(x, dtype=dtype, quant=Quantization.of(x.quant.scales, zero_points, x.quant.axis))


def flipped(w: Lowering, x: Value, dtype: DType) -> Value:
    result = _shifted(x.type, dtype)
    if result is x.type:
        return x
    if x.data is not None:
        return Value(result, (x.data.view(uint8) ^ 128).view(dtype), labels=list(x.labels))
    if is_native(x, "QUANTIZE") and (source := x.operands[0]).type == result:
        source.labels = source.labels or list(x.labels)
        return source
    if result.quant and result.quant.axis is not None:
        return x  # QUANTIZE takes one scale
    flips = (node.outputs[0] for node in x.users if is_native(node.outputs[0], "QUANTIZE"))
    return next((y for y in flips if y.type == result), None) or w.native("QUANTIZE", result, x)
