"""Composite operators, written apart from their decompositions so that each checks the other."""

from typing import Any

import numpy as np

from nnweave import ops
from nnweave.composites import (
    Attention,
    DecodeBlocks,
    DequantizeBlocks,
    LogSoftmax,
    PackedFullyConnected,
    PackedGather,
    PackedWeights,
    Widen,
)
from nnweave.ir import Array, TensorType, static
from nnweave_builtin.kernels.indexing import gather
from nnweave_builtin.kernels.linear import fully_connected
from nnweave_builtin.kernels.table import KernelCall, KernelTable, widened

kernels = KernelTable()


@kernels.of(Attention)
def attention(
    op: Attention, call: KernelCall, query: Array, key: Array, value: Array, *extras: Array
) -> Any:
    _, sinks, masks = op.split(extras)
    key, value = (np.repeat(widened(x), query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * op.scale
    if op.softcap:
        scores = op.softcap * np.tanh(scores / op.softcap)
    bias, is_seen = np.zeros_like(scores), np.ones(scores.shape, bool)
    if op.before is not None:
        is_seen &= extras[0] - op.before <= np.arange(key.shape[2])
    if op.after is not None:
        is_seen &= extras[0] + op.after >= np.arange(key.shape[2])
        end = extras[0].max(2, keepdims=True, initial=-1) + op.after
        value = np.where(np.arange(key.shape[2])[:, None] <= end, value, 0)
    for mask in masks:
        if mask.dtype == bool:
            is_seen &= mask
        else:
            bias += mask
    scores = np.where(is_seen, scores + bias, -np.inf)
    sink = -np.inf if sinks is None else widened(sinks)
    top = np.maximum(scores.max(3, keepdims=True, initial=-np.inf), sink)
    powers = np.exp(scores - top)
    weights = powers / (powers.sum(3, keepdims=True) + np.exp(sink - top))
    sees_any = (is_seen & (bias != -np.inf)).any(3, keepdims=True)
    return np.where(sees_any | (not op.zero_if_masked), weights @ value, 0)


@kernels.of(LogSoftmax)
def log_softmax(op: LogSoftmax, call: KernelCall, x: Array) -> Any:
    shifted = x.astype(np.float64) - x.max(op.axis, keepdims=True, initial=-np.inf)
    total = np.logaddexp.reduce(shifted, op.axis, keepdims=True)
    return shifted - total


@kernels.of(Widen)
def widen(op: Widen, call: KernelCall, x: Array) -> Any:
    return call.inputs[0].element.widen(x)


@kernels.of(DequantizeBlocks)
def dequantize_blocks(op: DequantizeBlocks, call: KernelCall, *arrays: Array) -> Any:
    codes, scales, zeros = (
        type_.element.widen(x).astype(np.float32)
        for type_, x in zip(call.inputs, arrays, strict=True)
    )
    elements = np.indices(static(op.shape), sparse=True)
    blocks = tuple(at // op.block if axis == op.axis else at for axis, at in enumerate(elements))
    return (codes[elements] - (zeros[blocks] if zeros.ndim else zeros)) * scales[blocks]


@kernels.of(DecodeBlocks)
def decode_blocks(op: DecodeBlocks, call: KernelCall, raw: Array) -> Any:
    return op.format.decode(raw.reshape(-1, op.format.nbytes)).reshape(call.output.static_shape)


@kernels.of(PackedFullyConnected)
def packed_fully_connected(
    op: PackedFullyConnected, call: KernelCall, x: Array, bias: Array, *stored: Array
) -> Any:
    type_, w = _expanded(op.weights, call.inputs[2:], stored)
    call = KernelCall((call.inputs[0], type_, call.inputs[1]), call.output)
    return fully_connected(ops.FullyConnected(), call, x, w.T if op.transposed else w, bias)


@kernels.of(PackedGather)
def packed_gather(op: PackedGather, call: KernelCall, indices: Array, *stored: Array) -> Any:
    return gather(ops.Gather(0), call, _expanded(op.weights, call.inputs[1:], stored)[1], indices)


def _expanded(
    op: PackedWeights, types: tuple[TensorType, ...], stored: tuple[Array, ...]
) -> tuple[TensorType, Array]:
    result = op.infer(*types)
    assert isinstance(result, TensorType)
    return result, np.asarray(
        kernels[type(op)](op, KernelCall(types, result), *stored), result.dtype
    )
