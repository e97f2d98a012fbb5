"""Turns groups of `Dequantize`, a float operator and `Quantize` into integer operators."""

from dataclasses import replace

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Builder, Node, Operator, TensorType, Value, rewrite
from nnweave.passes.accumulators import integer_operands, presume_sums_fit
from nnweave.passes.axes import axis_groups
from nnweave.passes.matching import real_constant

MIN_KEPT_WEIGHTS = 1024
_RESCALING = ops.Unary | ops.Binary | ops.AveragePool2D | ops.ReduceSum | ops.ReduceMean
_SELECTING = ops.MaxPool2D | ops.ReduceExtreme | ops.GatherElements | ops.GatherND | ops.Broadcast


def _stored(value: Value) -> Value | None:
    """The tensor of up to 16 bits of which this is the dequantized form."""
    if isinstance(value.op, ops.Dequantize) and value.operands[0].dtype.itemsize <= 2:
        return value.operands[0]
    return None


def _activation(value: Value) -> Value | None:
    """As `_stored`, if it has a single scale."""
    stored = _stored(value)
    return stored if stored and integer.quantization(stored.type).axis is None else None


@rewrite(ops.Reshape, ops.Transpose, ops.Slice, ops.Gather)
def move_before_dequantize(b: Builder, node: Node) -> Value | None:
    x, *indices = node.inputs
    if not isinstance(x.op, ops.Dequantize):
        return None
    (stored,) = x.operands
    axis = integer.quantization(stored.type).axis
    if axis is not None and not isinstance(node.op, ops.Transpose):
        groups = axis_groups(x.shape, node.output.shape) if isinstance(node.op, ops.Reshape) else ()
        if not any(old == [axis] and len(new) == 1 for old, new in groups or ()):
            return None
    return b.add(x.op, b.add(node.op, stored, *indices))


@rewrite(ops.Clip)
def clip_quantized(b: Builder, node: Node) -> Value | None:
    """ONNX clamps the stored bytes, but only a clamp of the quantized tensor joins its layer."""
    (x,) = node.inputs
    if x.quant or x.op != ops.Reinterpret(x.dtype) or x.dtype.itemsize > 1:
        return None
    (stored,) = x.operands
    if stored.dtype != x.dtype or not stored.quant or stored.quant.axis is not None:
        return None
    bounds = integer.clip_bounds(node.op_as(ops.Clip), x.type)
    clip = ops.Clip(*integer.dequantize(np.array(bounds), stored.type).tolist())
    if integer.clip_bounds(clip, stored.type) != bounds:
        return None
    return b.add(x.op, b.add(clip, stored))


@rewrite(ops.Quantize)
def fold_group(b: Builder, node: Node) -> Value | None:
    quantize = node.op_as(ops.Quantize)
    return _quantized(b, node.inputs[0], quantize) if quantize.quant.axis is None else None


def _quantized(b: Builder, real: Value, quantize: ops.Quantize) -> Value | None:
    """`quantize` of a float tensor, computed from integers alone, if that can be done."""
    if stored := _activation(real):
        return b.add(quantize, stored)
    op = real.op
    if not op or not real.only_user or real.quant or quantize.dtype.itemsize > 2:
        return None
    if isinstance(op, ops.Clip):
        inner = _quantized(b, real.operands[0], quantize)
        return inner and b.add(op, inner)
    if isinstance(op, ops.Weighted):
        return _weighted(b, op, real, quantize)
    if isinstance(op, ops.Concat):
        parts = [part for value in real.operands if (part := _activation(value))]
        whole = len(parts) == len(real.operands)
        return b.add(op, *(b.add(quantize, part) for part in parts)) if whole else None
    floats = [value for value in real.operands if value.dtype == real.dtype]
    operands = [stored for value in floats if (stored := _activation(value))]
    if not operands or len(operands) < len(floats):
        return None
    if isinstance(op, ops.MatMul) and not presume_sums_fit(b, operands[0].type, operands[1].type):
        return None
    if isinstance(op, ops.MatMul | ops.Softmax):
        return b.add(replace(op, quant=quantize.quant, dtype=quantize.dtype), *operands)
    if isinstance(op, _RESCALING):
        alike = all(stored.dtype == quantize.dtype for stored in operands)
        return b.add(replace(op, quant=quantize.quant), *operands) if alike else None
    if moved := _same_scale_form(op, operands[0].type, quantize):
        return b.add(quantize, b.add(moved, operands[0], *real.operands[1:]))
    return None


def _same_scale_form(op: Operator, x: TensorType, quantize: ops.Quantize) -> Operator | None:
    """The operator on stored values, for those that keep their input's quantization."""
    if isinstance(op, ops.Pad):
        return replace(op, value=integer.quantization(x).zero_point) if op.value == 0 else None
    if isinstance(op, ops.Resize2D):
        rounds_once = op.mode == "nearest" or (x.dtype, x.quant) == (quantize.dtype, quantize.quant)
        return op if rounds_once and not op.crop else None
    return op if isinstance(op, _SELECTING) else None


def _weighted(b: Builder, op: ops.Weighted, real: Value, quantize: ops.Quantize) -> Value | None:
    x, w = _activation(real.operands[0]), _stored(real.operands[1])
    bias = real_constant(real.operands[2])
    if not x or not w or bias is None:
        return None
    if not (operands := integer_operands(b, x.type, w, bias, quantize.quant.scale)):
        return None
    dtype = None if quantize.dtype == x.dtype else quantize.dtype
    return b.add(replace(op, quant=quantize.quant, dtype=dtype), x, *operands)


@rewrite(ops.Dequantize)
def dequantize_constant(b: Builder, node: Node) -> Value | None:
    """For the constants that no integer operator has taken."""
    (x,) = node.inputs
    with np.errstate(over="ignore"):
        return None if x.data is None else b.constant(integer.dequantize(x.data, x.type))


@rewrite(ops.Dequantize)
def dequantize_small(b: Builder, node: Node) -> Value | None:
    """As `dequantize_constant`, but not where that would make a file much larger."""
    data = node.inputs[0].data
    if data is None or (data.itemsize == 1 and data.size >= MIN_KEPT_WEIGHTS):
        return None
    return b.constant(integer.dequantize(data, node.inputs[0].type))


RULES = (move_before_dequantize, clip_quantized, fold_group)
