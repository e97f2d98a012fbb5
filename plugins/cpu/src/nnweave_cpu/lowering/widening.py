"""A convolution with too few channels to fill a tile computes neighbouring pixels as more channels.

An audio model's filter has one channel, and would otherwise use one lane of each vector.
"""

from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Rule, Value, rewrite
from nnweave.ir.dims import ceil_div, maximum
from nnweave.ir.types import float32
from nnweave_cpu.isa import Isa
from nnweave_cpu.lowering.arithmetic import choose_dot
from nnweave_cpu.lowering.estimates import Estimate, tile_cycles, tiles
from nnweave_cpu.lowering.tiling import MAX_ROWS

MAX_VECTORS = 3
MIN_GAIN = 1.5
"""It has to pay for the epilogue, which becomes a kernel of its own."""
MIN_BLOCKS = 4
"""In a row of the result."""


def widening_rule(isa: Isa, estimate: Estimate) -> Rule:
    @rewrite(ops.Conv2D)
    def widen(b: Builder, node: Node) -> Value | None:
        (x, w, bias), op = node.inputs, node.op
        assert isinstance(op, ops.Conv2D)
        if w.data is None or bias.data is None or (op.groups, op.dilations[1]) != (1, 1):
            return None
        batch, height, width, channels = node.output.shape
        if x.dtype != float32 or len(w.data) > isa.lanes:
            return None
        most = min(MAX_VECTORS * isa.lanes // len(w.data), estimate(width) // MIN_BLOCKS)
        pixels = min(range(1, max(most, 1) + 1), key=lambda n: _cycles_per_pixel(node, n, isa))
        if _cycles_per_pixel(node, pixels, isa) * MIN_GAIN > _cycles_per_pixel(node, 1, isa):
            return None
        (down, stride), (left, right) = op.strides, op.pads[1]
        spare = (pixels - 1) * stride
        shifted = [
            np.pad(w.data, ((0, 0), (0, 0), (start, spare - start), (0, 0)))
            for start in range(0, spare + 1, stride)
        ]
        blocks = ceil_div(width, pixels)
        needed = (blocks * pixels - 1) * stride + w.shape[2] - left - x.shape[2]
        pads = op.pads[0], (left, maximum(needed, right))
        wide = replace(op, strides=(down, stride * pixels), pads=pads)
        filters, biases = np.concatenate(shifted), np.tile(bias.data, pixels)
        y = b.add(wide, x, b.constant(filters), b.constant(biases))
        y = compose.reshape_to(b, y, (batch, height, y.shape[2] * pixels, channels))
        return compose.cut(b, y, {2: (0, width, 1)})

    return widen


def _cycles_per_pixel(node: Node, pixels: int, isa: Isa) -> float:
    assert isinstance(node.op, ops.Conv2D)
    channels, height, taps, depth = node.inputs[1].type.static_shape
    steps = height * (taps + (pixels - 1) * node.op.strides[1]) * depth
    dot, vectors = choose_dot(node, isa), ceil_div(pixels * channels, isa.lanes)
    rows = max(rows for rows, width in tiles(isa, dot, MAX_ROWS, vectors) if width == vectors)
    return tile_cycles(isa, dot, rows, vectors, steps) / (rows * pixels)
