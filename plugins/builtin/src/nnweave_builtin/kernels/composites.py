"""Composite operators, written apart from their decompositions so that each checks the other."""

from typing import Any

import numpy as np

from nnweave.composites import Attention, DequantizeBlocks, Widen
from nnweave.ir import Array, static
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
