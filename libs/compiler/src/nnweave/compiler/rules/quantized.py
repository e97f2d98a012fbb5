"""Spells quantized operators out in the float32 steps of `nnweave.integer`, so that they fuse."""

from dataclasses import replace

import numpy as np

from nnweave import compose, integer, ops
from nnweave.compiler.rules.private_ops import (
    FusedGather,
    IntegerSum,
    Position,
    Store,
    SubtractZeroPoint,
)
from nnweave.ir import Builder, Node, Quantization, TensorType, Value, rewrite
from nnweave.ir.types import float32, int32


def store(b: Builder, steps: Value, y: TensorType) -> Value:
    quant, limits = integer.quantization(y), np.iinfo(y.dtype)
    low, high = limits.min - quant.zero_point, limits.max - quant.zero_point
    return b.add(Store(y.dtype, quant, low, high), steps)


def scaled(b: Builder, x: Value, factor: np.typing.ArrayLike) -> Value:
    return b.add(ops.Mul(), x, b.constant(np.squeeze(factor), float32))


def subtract_zero_point(b: Builder, x: Value) -> Value:
    return (
        b.add(SubtractZeroPoint(), x)
        if x.data is None
        else b.constant(integer.centred(x.data, x.type))
    )


def _real(b: Builder, x: Value) -> Value:
    return scaled(b, subtract_zero_point(b, x), integer.quantization(x.type).scale)


def _from_real(b: Builder, real: Value, y: TensorType) -> Value:
    return store(b, compose.apply(b, ops.Div(), real, integer.quantization(y).scale), y)


def _rescaled(b: Builder, x: Value, y: TensorType) -> Value:
    return scaled(b, subtract_zero_point(b, x), integer.ratio(x.type, y))


@rewrite(ops.Dequantize)
def spell_dequantize(b: Builder, node: Node) -> Value:
    (x,) = node.inputs
    return _real(b, x) if x.data is None else b.constant(integer.dequantize(x.data, x.type))


@rewrite(ops.Quantize)
def spell_quantize(b: Builder, node: Node) -> Value:
    (x,), y = node.inputs, node.output.type
    return store(b, _rescaled(b, x, y), y) if x.quant else _from_real(b, x, y)


@rewrite(ops.Clip)
def narrow_store(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    if not x.quant:
        return None
    assert isinstance(node.op, ops.Clip)
    low, high = (bound - x.quant.zero_point for bound in integer.clip_bounds(node.op, x.type))
    if x.producer and isinstance(op := x.op, Store) and x.only_user:
        low, high = (min(max(bound, low), high) for bound in (op.low, op.high))
        return b.add(replace(op, low=low, high=high), *x.producer.inputs)
    return b.add(Store(x.dtype, x.quant, low, high), subtract_zero_point(b, x))


@rewrite(ops.Unary)
def look_up(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    if not x.quant:
        return None
    (results,) = b.evaluate(node, [integer.stored_values(x.type)])
    entries = b.constant(results, quant=node.output.quant)
    return b.add(FusedGather(checked=False), entries, b.add(Position(), x))


@rewrite(ops.Binary)
def spell_binary(b: Builder, node: Node) -> Value | None:
    (left, right), y = node.inputs, node.output.type
    if not y.quant:
        return None
    plain = type(node.op)()
    if isinstance(plain, ops.Add | ops.Sub):
        return store(b, b.add(plain, _rescaled(b, left, y), _rescaled(b, right, y)), y)
    if isinstance(plain, ops.Mul):
        product = b.add(plain, subtract_zero_point(b, left), subtract_zero_point(b, right))
        return store(b, scaled(b, product, integer.product_ratio(left.type, right.type, y)), y)
    return _from_real(b, b.add(plain, _real(b, left), _real(b, right)), y)


@rewrite(ops.Conv2D, ops.FullyConnected, ops.MatMul)
def split_requantization(b: Builder, node: Node) -> Value | None:
    (x, w, *_), y = node.inputs, node.output.type
    if not y.quant:
        return None
    assert isinstance(node.op, ops.Linear)
    sums = b.add(replace(node.op, quant=None, dtype=None), *node.inputs)
    ratios = integer.product_ratio(x.type, w.type, y)
    return store(b, scaled(b, b.add(ops.Cast(float32), sums), ratios), y)


@rewrite(ops.Conv2D, ops.FullyConnected)
def scale_after_product(b: Builder, node: Node) -> Value | None:
    """Floats under quantized weights meet whole numbers, which still pack small."""
    x, w, bias = node.inputs
    if x.quant or not w.quant:
        return None
    assert w.data is not None
    whole = b.constant(integer.centred(w.data, w.type))
    sums = b.add(node.op, x, whole, b.constant(np.zeros(len(w.data), float32)))
    return b.add(ops.Add(), scaled(b, sums, w.quant.scales), bias)


@rewrite(ops.ReduceSum)
def spell_sum(b: Builder, node: Node) -> Value | None:
    (x,), y = node.inputs, node.output.type
    assert isinstance(node.op, ops.ReduceSum)
    if not y.quant:
        return None
    return store(b, scaled(b, b.add(IntegerSum(node.op.axes), x), integer.ratio(x.type, y)), y)


@rewrite(ops.Softmax)
def spell_softmax(b: Builder, node: Node) -> Value | None:
    (x,), y, op = node.inputs, node.output.type, node.op_as(ops.Softmax)
    if not y.quant:
        return None
    top = b.add(ops.ReduceMax((op.axis,)), x)
    distance = b.add(ops.Sub(), b.add(Position(), top), b.add(Position(), x))
    entries = b.constant(integer.softmax_table(x.type, op.beta), int32, Quantization.of(1.0))
    powers = b.add(FusedGather(checked=False), entries, distance)
    total = b.add(IntegerSum((op.axis,)), powers)
    share = compose.apply(b, ops.Div(), 1 / y.quant.scale, total)
    return store(b, b.add(ops.Mul(), subtract_zero_point(b, powers), share), y)
