"""Composite operators, written apart from their decompositions so that each checks the other."""

from typing import Any

import numpy as np

from nnweave.composites import Attention, DequantizeBlocks, Widen
from nnweave.ir import Array, static
from nnweave_builtin.kernels.table import KernelCall, KernelTable, widened

kernels = KernelTable()


@kernels.of(Attention)
def attention(
    op: Attention, call: KernelCall, query: Array, key: Array, value: Array, *masks: Array
) -> Any:
    key, value = (np.repeat(widened(x), query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * op.scale
    if op.softcap:
        scores = op.softcap * np.tanh(scores / op.softcap)
    bias, is_seen = np.zeros_like(scores), np.ones(scores.shape, bool)
    if op.before is not None:
        is_seen &= masks[0] - op.before <= np.arange(key.shape[2])
    if op.after is not None:
        is_seen &= masks[0] + op.after >= np.arange(key.shape[2])
    for mask in masks[op.has_window :]:
        if mask.dtype == bool:
            is_seen &= mask
        else:
            bias += mask
    scores = np.where(is_seen, scores + bias, -np.inf)
    powers = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
    sees_any = (is_seen & (bias != -np.inf)).any(3, keepdims=True)
    return np.where(sees_any, powers / powers.sum(3, keepdims=True) @ value, 0)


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
