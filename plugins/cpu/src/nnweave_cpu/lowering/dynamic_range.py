"""Float activations under quantized weights: in integers where that pays, else in float."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.compiler.lowering import real_weights
from nnweave.compiler.rules import scale_after_product, scaled, store
from nnweave.ir import (
    Builder,
    Node,
    Quantization,
    Rule,
    TensorType,
    Value,
    float32,
    int8,
    int32,
    rewrite,
)
from nnweave.ops import NO_PADS
from nnweave_cpu.isa import Isa
from nnweave_cpu.lowering.context import CpuContext

MIN_CHANNELS = 128
"""With fewer channels, quantizing an activation costs more than its products save."""
MAX_DEPTH = 2**31 // (128 * 255)
"""The most products of bytes that an int32 is sure to hold."""


def dynamic_range_rule(c: CpuContext) -> Rule:
    @rewrite(ops.Conv2D, ops.FullyConnected)
    def multiply_bytes(b: Builder, node: Node) -> Sequence[Value] | Value | None:
        x, w, bias = node.inputs
        if x.quant or not w.quant or not _gains_from_integers(node, c.target.isa):
            return scale_after_product.function(b, node)
        return b.add(ops.Add(), scaled(b, _in_integers(b, node), w.quant.scales), bias)

    return multiply_bytes


def _gains_from_integers(node: Node, isa: Isa) -> bool:
    w, dot = node.inputs[1], isa.dots[0]
    channels, *window, depth = w.type.static_shape
    taps = math.prod(window)
    is_grouped = isinstance(node.op, ops.Conv2D) and node.op.groups > 1
    if is_grouped or channels < MIN_CHANNELS or w.dtype.itemsize > 1 or taps * depth > MAX_DEPTH:
        return False
    if taps == 1:
        return dot.group > 1
    # Against a float convolution that can use Winograd's, only true byte products win.
    return dot.group >= 4 and not dot.saturates


def _in_integers(b: Builder, node: Node) -> Value:
    """Round each row, or each image, to 256 levels that include zero."""
    (x, w, _), op = node.inputs, node.op
    axes: tuple[int, ...] = (x.rank - 1,)
    if isinstance(op, ops.Conv2D):
        axes = (1, 2, 3)
        x = compose.pad(b, x, ((0, 0), *op.pads, (0, 0)))
        op = replace(op, pads=NO_PADS)
    low = b.add(ops.Clip(high=0), b.add(ops.ReduceMin(axes), x))
    high = b.add(ops.Clip(low=0), b.add(ops.ReduceMax(axes), x))
    step = b.add(ops.Clip(low=2.0**-126), scaled(b, b.add(ops.Sub(), high, low), 1 / 255))
    inverse = compose.apply(b, ops.Div(), 1.0, step)
    zero = compose.apply(b, ops.Sub(), -128.0, b.add(ops.Round(), b.add(ops.Mul(), low, inverse)))
    levels = b.add(ops.Add(), b.add(ops.Mul(), x, inverse), zero)
    stored = store(b, levels, TensorType(int8, x.shape, Quantization.of(1.0)))
    totals = real_weights(w).sum(tuple(range(1, w.rank)))
    offsets = scaled(b, zero, totals)
    sums = b.add(ops.Cast(float32), b.add(op, stored, w, b.constant(np.zeros_like(totals, int32))))
    return b.add(ops.Mul(), b.add(ops.Sub(), sums, offsets), step)
