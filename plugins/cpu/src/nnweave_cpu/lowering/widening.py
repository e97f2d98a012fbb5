"""A convolution with too few channels to fill a tile computes neighbouring pixels as more channels.

An audio model's filter has one channel, and would otherwise use one lane of each vector.
"""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Rule, Value, ceil_div, float32, maximum, rewrite
from nnweave_cpu.isa import Isa
from nnweave_cpu.lowering.arithmetic import choose_dot
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.estimates import tile_cycles, tiles
from nnweave_cpu.lowering.private_ops import WidenedConv
from nnweave_cpu.lowering.tiling import MAX_ROWS

MAX_VECTORS = 3
MIN_GAIN = 1.5
"""Enough to pay for the epilogue, which becomes a kernel of its own."""
MIN_BLOCKS = 4
"""A row of the result must hold this many runs of pixels, so that little of the last is wasted."""


def widening_rule(c: CpuContext) -> Rule:
    isa, estimate = c.target.isa, c.estimate

    @rewrite(ops.Conv2D)
    def widen(b: Builder, node: Node) -> Value | None:
        (x, w, bias), op = node.inputs, node.op_as(ops.Conv2D)
        if w.data is None or bias.data is None or op.groups != 1 or op.dilations[1] != 1:
            return None
        if x.dtype != float32 or len(w.data) > isa.lanes or isinstance(op, WidenedConv):
            return None
        width = estimate(node.output.shape[2])
        most = max(min(MAX_VECTORS * isa.lanes // len(w.data), width // MIN_BLOCKS), 1)
        cycles = {pixels: _cycles_per_pixel(node, pixels, isa) for pixels in range(1, most + 1)}
        best = min(cycles, key=lambda pixels: cycles[pixels])
        return _widened(b, node, best) if cycles[best] * MIN_GAIN <= cycles[1] else None

    return widen


def _widened(b: Builder, node: Node, pixels: int) -> Value:
    """The convolution with a shifted copy of its filter for each of `pixels` neighbours."""
    (x, w, bias), op = node.inputs, node.op
    assert isinstance(op, ops.Conv2D) and w.data is not None and bias.data is not None
    batch, height, width, channels = node.output.shape
    stride = op.strides[1]
    last_shift = (pixels - 1) * stride
    taps = w.data + 0  # which leaves no -0.0, the mark of a gap
    shifted = [
        np.pad(taps, ((0, 0), (0, 0), (shift, last_shift - shift), (0, 0)), constant_values=-0.0)
        for shift in range(0, last_shift + 1, stride)
    ]
    left, right = op.pads[1]
    needed_width = (ceil_div(width, pixels) * pixels - 1) * stride + w.shape[2]
    right = maximum(needed_width - left - x.shape[2], right)
    wide = WidenedConv(
        strides=(op.strides[0], stride * pixels),
        dilations=op.dilations,
        pads=(op.pads[0], (left, right)),
    )
    y = b.add(wide, x, b.constant(np.concatenate(shifted)), b.constant(np.tile(bias.data, pixels)))
    y = compose.reshape_to(b, y, (batch, height, y.shape[2] * pixels, channels))
    return compose.cut(b, y, {2: (0, width, 1)})


def _cycles_per_pixel(node: Node, pixels: int, isa: Isa) -> float:
    assert isinstance(node.op, ops.Conv2D)
    channels, height, taps, depth = node.inputs[1].type.static_shape
    steps = height * (taps + (pixels - 1) * node.op.strides[1]) * depth
    dot, vectors = choose_dot(node, isa), ceil_div(pixels * channels, isa.lanes)
    rows = max(rows for rows, width in tiles(isa, dot, MAX_ROWS, vectors) if width == vectors)
    return tile_cycles(isa, dot, rows, vectors, steps) / (rows * pixels)
