"""Decides where Winograd's convolution pays, and brings those layers into its form."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Rule, Shape, Value, rewrite
from nnweave.ir.dims import ceil_div, maximum
from nnweave.ir.types import float32, int64
from nnweave.ops.window import NO_PADS
from nnweave_cpu.isa import Dot, Isa
from nnweave_cpu.kernels.transforms import MAX_SIZE, Transform
from nnweave_cpu.kernels.winograd import Blocking
from nnweave_cpu.lowering.arithmetic import choose_dot, magnitude, real_weights
from nnweave_cpu.lowering.estimates import FAR_BYTES, Estimate, fetch_cycles, tile_cycles, tiles
from nnweave_cpu.lowering.private_ops import WinogradConv
from nnweave_cpu.runtime.memory import round_up

MAX_POINTS = 49
"""Rounding errors grow with the points; up to here they stay near 1e-5 of the largest sum."""
MIN_GAIN = 1.2
MIN_DILATED_GAIN = 1.5
"""It has to pay for taking the image apart and putting it together."""
MIN_BLOCK = 24
"""Enough uses of each weight to hide fetching it."""


@dataclass(frozen=True)
class _Layer:
    """A convolution of stride 1, at its typical size."""

    batch: int
    size: tuple[int, int]
    window: tuple[int, int]
    depth: int
    channels: int
    dot: Dot


def winograd_rule(isa: Isa, estimate: Estimate) -> Rule:
    @rewrite(ops.Conv2D)
    def use_winograd(b: Builder, node: Node) -> Value | None:
        (x, w, _), op = node.inputs, node.op
        assert isinstance(op, ops.Conv2D)
        if op.groups != 1 or w.data is None or w.shape[1:3] == (1, 1) or not _is_exact_enough(node):
            return None
        is_dilated = op.dilations != (1, 1)
        if op.strides != (1, 1) and (x.quant or is_dilated):
            return None
        options = _options(_typical_layer(node, isa, estimate), isa)
        cycles, blocking = min(options, key=lambda option: option[0], default=(0, None))
        gain = MIN_DILATED_GAIN if is_dilated else MIN_GAIN
        if blocking is None or cycles * gain > _direct_cycles(node, isa, estimate):
            return None
        return _by_phases(b, node) if is_dilated else _on_whole_tiles(b, node, blocking)

    return use_winograd


def _typical_layer(node: Node, isa: Isa, estimate: Estimate) -> _Layer:
    """Strides move pixels into the channels, and dilations move them into the batch."""
    (x, w, _), op = node.inputs, node.op
    assert isinstance(op, ops.Conv2D)
    channels, height, width, depth = w.type.static_shape
    batch, rows, columns, _ = map(estimate, node.output.shape)
    return _Layer(
        batch * math.prod(op.dilations),
        (ceil_div(rows, op.dilations[0]), ceil_div(columns, op.dilations[1])),
        (ceil_div(height, op.strides[0]), ceil_div(width, op.strides[1])),
        depth * math.prod(op.strides),
        channels,
        isa.dots[-1] if x.quant else choose_dot(node, isa),
    )


def _padded_to(b: Builder, x: Value, op: ops.Conv2D, size: Shape) -> Value:
    """The image with its padding before it, and enough after it to have this size."""
    pads = [
        (before, maximum(total - before - old, 0))
        for (before, _), total, old in zip(op.pads, size, x.shape[1:3], strict=True)
    ]
    return compose.pad(b, x, ((0, 0), *pads, (0, 0)))


def _cropped(b: Builder, x: Value, size: Shape) -> Value:
    return compose.cut(b, x, {1: (0, size[0], 1), 2: (0, size[1], 1)})


def _on_whole_tiles(b: Builder, node: Node, blocking: Blocking) -> Value:
    (x, w, bias), op, size = node.inputs, node.op, node.output.shape[1:3]
    assert isinstance(op, ops.Conv2D)
    needed = tuple(
        (round_up(n, t.outputs) + t.taps - 1) * stride
        for n, t, stride in zip(size, (blocking.down, blocking.across), op.strides, strict=True)
    )
    x = _padded_to(b, x, op, needed)
    if op.strides != (1, 1):
        (down, across), (_, height, width, _) = op.strides, w.type.static_shape
        w = compose.pad(b, w, ((0, 0), (0, -height % down), (0, -width % across), (0, 0)))
        x, w = (_strides_into_channels(b, t, down, across) for t in (_cropped(b, x, needed), w))
    return b.add(WinogradConv(size, blocking), x, w, bias)


def _by_phases(b: Builder, node: Node) -> Value:
    """The pixels at one offset within the dilation are an image for an undilated filter."""
    (x, w, bias), op, (batch, *size, channels) = node.inputs, node.op, node.output.shape
    assert isinstance(op, ops.Conv2D)
    down, across = op.dilations
    rows, columns = ceil_div(size[0], down), ceil_div(size[1], across)
    tall, wide, depth = rows + w.shape[1] - 1, columns + w.shape[2] - 1, x.shape[3]
    needed = tall * down, wide * across
    x = _cropped(b, _padded_to(b, x, op, needed), needed)
    x = compose.reshape_to(b, x, (batch, tall, down, wide, across, depth))
    x = compose.transpose(b, x, (0, 2, 4, 1, 3, 5))
    x = compose.reshape_to(b, x, (batch * down * across, tall, wide, depth))
    y = b.add(replace(op, dilations=(1, 1), pads=NO_PADS), x, w, bias)
    y = compose.reshape_to(b, y, (batch, down, across, rows, columns, channels))
    y = compose.transpose(b, y, (0, 3, 1, 4, 2, 5))
    y = compose.reshape_to(b, y, (batch, rows * down, columns * across, channels))
    return _cropped(b, y, tuple(size))


def _is_exact_enough(node: Node) -> bool:
    x, w, _ = node.inputs
    if not x.quant:
        return bool(x.dtype == float32 and np.isfinite(real_weights(w)).all())
    if node.output.quant or x.dtype.itemsize > 1 or w.dtype.itemsize > 1:
        return False
    greatest = np.abs(real_weights(w).astype(int64)).sum((1, 2, 3)).max() * magnitude(x.type)
    return bool(4 * greatest < 2**31)


def _strides_into_channels(b: Builder, x: Value, down: int, across: int) -> Value:
    batch, height, width, depth = x.shape
    rows, columns = height // down, width // across
    blocks = compose.reshape_to(b, x, (batch, rows, down, columns, across * depth))
    moved = compose.transpose(b, blocks, (0, 1, 3, 2, 4))
    return compose.reshape_to(b, moved, (batch, rows, columns, down * across * depth))


def _direct_cycles(node: Node, isa: Isa, estimate: Estimate) -> float:
    dot, (channels, *taps) = choose_dot(node, isa), node.inputs[1].type.static_shape
    steps, vectors = np.prod(taps) / dot.group, ceil_div(channels, isa.lanes)
    pixels = estimate(node.output.type.size) / channels
    work = pixels * vectors / 12 * tile_cycles(isa, dot, 6, 2, steps)
    return max(work, fetch_cycles(steps * dot.group * channels * dot.weight.itemsize))


def _transforms(taps: int, dot: Dot) -> list[Transform]:
    if taps == 1:
        return [Transform(1, 1)]
    if dot.accumulator.kind != "f":
        return [Transform(2, 3)] if taps == 3 else []  # the one whose integers stay small
    return [Transform(outputs, taps) for outputs in range(2, MAX_SIZE - taps + 2)]


def _options(layer: _Layer, isa: Isa) -> Iterator[tuple[float, Blocking]]:
    """Each way to run the layer, with its estimated cycles."""
    dot, vectors = layer.dot, ceil_div(layer.channels, isa.lanes)
    steps = ceil_div(layer.depth, dot.group)
    for down, across in itertools.product(*(_transforms(taps, dot) for taps in layer.window)):
        points = down.size * across.size
        count = (
            layer.batch
            * ceil_div(layer.size[0], down.outputs)
            * ceil_div(layer.size[1], across.outputs)
        )
        if points > MAX_POINTS or (points > MAX_SIZE and MAX_SIZE in (down.size, across.size)):
            continue
        moved = ceil_div(steps, isa.lanes) + vectors
        transforms = count * moved * (points * (1.5 + max(down.size, across.size) / 4) + 12)
        room = max(FAR_BYTES // (points * layer.depth * dot.activation.itemsize), MIN_BLOCK)
        for height, width in tiles(isa, dot, min(count, 6), vectors):
            rows, panels = ceil_div(count, height), ceil_div(vectors, width)
            blocks = ceil_div(rows, max(min(room, 2 * MIN_BLOCK) // height, 1))
            work = rows * panels * points * tile_cycles(isa, dot, height, width, steps)
            size = points * layer.depth * panels * width * isa.lanes * dot.weight.itemsize
            fetching = fetch_cycles(size)
            cycles = transforms + max(work, fetching) + min(work, fetching) / 2
            yield cycles, Blocking(down, across, height, width, ceil_div(rows, blocks) * height)
