"""Decides where Winograd's convolution pays, and brings those layers into its form."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.compiler import round_up
from nnweave.compiler.lowering import real_weights
from nnweave.integer import magnitude
from nnweave.ir import (
    Builder,
    Node,
    Rule,
    Shape,
    Value,
    ceil_div,
    float32,
    int64,
    maximum,
    rewrite,
    symbols_of,
)
from nnweave.ops import NO_PADS
from nnweave.passes import sum_meets_edge
from nnweave_cpu.kernels.winograd import Blocking
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.crossing import needs_plain_sums
from nnweave_cpu.lowering.private_ops import WidenedConv, WinogradConv
from nnweave_cpu.lowering.rounding import crossed_if_faster, rounding_dot
from nnweave_cpu.lowering.tiling import ProductSize
from nnweave_cpu.lowering.winograd_costs import best_blocking

MIN_GAIN = 1.2
MIN_DILATED_GAIN = 1.5
"""Higher, to pay for taking the image apart into phases and putting it together again."""


def winograd_rule(c: CpuContext) -> Rule:
    isa, estimate = c.target.isa, c.estimate
    largest = _largest_twins(c)

    @rewrite(ops.Conv2D)
    def use_winograd(b: Builder, node: Node) -> Value | None:
        (x, w, _), op = node.inputs, node.op_as(ops.Conv2D)
        if op.groups != 1 or w.data is None or w.shape[1:3] == (1, 1):
            return None
        if not (_fits_int32(node) if x.quant else c.winograd and _tolerates_rounding(node)):
            return None
        is_dilated = op.dilations != (1, 1)
        if op.strides != (1, 1) and (x.quant or is_dilated):
            return None
        gain = MIN_DILATED_GAIN if is_dilated else MIN_GAIN
        typical = largest.get(node, node)
        if pairs := rounding_dot(c, node):
            size = ProductSize.of(typical.output.shape, 0, estimate)
            pairs = crossed_if_faster(pairs, isa, size, 1, w.data.shape[3] * math.prod(op.strides))
        blocking = best_blocking(typical, isa, estimate, gain, pairs)
        if blocking is None:
            return None
        return _by_phases(b, node) if is_dilated else _on_whole_tiles(b, node, blocking)

    return use_winograd


def _largest_twins(c: CpuContext) -> dict[Node, Node]:
    """For each light layer on an image of dynamic size, the largest that differs only in that size.

    The levels of a pyramid share one kernel if all are planned as that one, which has most of the
    work. Heavy filters are left out, since on a small image their fetching decides.
    """
    twins: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in c.graph.all_nodes():
        if isinstance(node.op, ops.Conv2D) and symbols_of(node.output.shape[1:3]):
            x, w, _ = node.inputs
            if w.data is not None and w.data.nbytes <= c.target.isa.core.far_bytes // 4:
                twins[node.op, x.dtype, w.type].append(node)
    largest: dict[Node, Node] = {}
    for nodes in twins.values():
        largest |= dict.fromkeys(nodes, max(nodes, key=lambda n: c.estimate(n.output.type.size)))
    return largest


def _tolerates_rounding(node: Node) -> bool:
    """Errors of either sign must do no harm: a sum of squares, say, must not turn negative."""
    x, w, _ = node.inputs
    if x.dtype != float32 or isinstance(node.op, WidenedConv) or sum_meets_edge(node.output):
        return False
    weights = real_weights(w)
    if not np.isfinite(weights).all():
        return False
    return not needs_plain_sums(weights)


def _fits_int32(node: Node) -> bool:
    """Integer sums come out four times too large."""
    x, w, _ = node.inputs
    if node.output.quant or x.dtype.itemsize > 1 or w.dtype.itemsize > 1:
        return False
    greatest = np.abs(real_weights(w).astype(int64)).sum((1, 2, 3)).max() * magnitude(x.type)
    return bool(4 * greatest < 2**31)


def _on_whole_tiles(b: Builder, node: Node, blocking: Blocking) -> Value:
    (x, w, bias), op = node.inputs, node.op_as(ops.Conv2D)
    size = node.output.shape[1:3]
    transforms = (blocking.down, blocking.across)
    needed = tuple(
        (round_up(extent, transform.outputs) + transform.taps - 1) * stride
        for extent, transform, stride in zip(size, transforms, op.strides, strict=True)
    )
    x = _padded_to(b, x, op, needed)
    _, height, width, _ = w.type.static_shape
    if op.strides != (1, 1):
        down, across = op.strides
        w = compose.pad(b, w, ((0, 0), (0, -height % down), (0, -width % across), (0, 0)))
        x = _strides_into_channels(b, _cropped(b, x, needed), down, across)
        w = _strides_into_channels(b, w, down, across)
    return b.add(WinogradConv(size, blocking, (height, width), op.strides), x, w, bias)


def _by_phases(b: Builder, node: Node) -> Value:
    """The pixels at one offset within the dilation are an image for an undilated filter.

    These images go into the batch, and the rule then meets the undilated convolution.
    """
    (x, w, bias), op = node.inputs, node.op_as(ops.Conv2D)
    batch, height, width, channels = node.output.shape
    depth = x.shape[3]
    down, across = op.dilations
    rows, columns = ceil_div(height, down), ceil_div(width, across)
    input_rows, input_columns = rows + w.shape[1] - 1, columns + w.shape[2] - 1

    needed = (input_rows * down, input_columns * across)
    x = _cropped(b, _padded_to(b, x, op, needed), needed)
    x = compose.reshape_to(b, x, (batch, input_rows, down, input_columns, across, depth))
    x = compose.transpose(b, x, (0, 2, 4, 1, 3, 5))
    x = compose.reshape_to(b, x, (batch * down * across, input_rows, input_columns, depth))

    y = b.add(replace(op, dilations=(1, 1), pads=NO_PADS), x, w, bias)

    y = compose.reshape_to(b, y, (batch, down, across, rows, columns, channels))
    y = compose.transpose(b, y, (0, 3, 1, 4, 2, 5))
    y = compose.reshape_to(b, y, (batch, rows * down, columns * across, channels))
    return _cropped(b, y, (height, width))


def _strides_into_channels(b: Builder, x: Value, down: int, across: int) -> Value:
    batch, height, width, depth = x.shape
    rows, columns = height // down, width // across
    blocks = compose.reshape_to(b, x, (batch, rows, down, columns, across * depth))
    moved = compose.transpose(b, blocks, (0, 1, 3, 2, 4))
    return compose.reshape_to(b, moved, (batch, rows, columns, down * across * depth))


def _padded_to(b: Builder, x: Value, op: ops.Conv2D, size: Shape) -> Value:
    """The image with its padding before it, and enough after it to have this size."""
    pads = [
        (before, maximum(total - before - old, 0))
        for (before, _), total, old in zip(op.pads, size, x.shape[1:3], strict=True)
    ]
    return compose.pad(b, x, ((0, 0), *pads, (0, 0)))


def _cropped(b: Builder, x: Value, size: Shape) -> Value:
    return compose.cut(b, x, {1: (0, size[0], 1), 2: (0, size[1], 1)})
