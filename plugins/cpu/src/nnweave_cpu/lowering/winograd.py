"""Decides where Winograd's convolution pays, and lowers it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Rule, Value, rewrite
from nnweave.ir.dims import ceil_div, maximum
from nnweave.ir.types import float32, float64, int64
from nnweave_cpu.isa import Dot, Isa
from nnweave_cpu.kernels.transforms import MAX_SIZE, Transform
from nnweave_cpu.kernels.winograd import Blocking, Winograd
from nnweave_cpu.lowering.arithmetic import choose_dot, magnitude, real_weights
from nnweave_cpu.lowering.context import Context
from nnweave_cpu.lowering.estimates import FAR_BYTES, Estimate, fetch_cycles, tile_cycles, tiles
from nnweave_cpu.lowering.fusion import Group
from nnweave_cpu.lowering.linear import activations
from nnweave_cpu.lowering.packing import tiled
from nnweave_cpu.lowering.private_ops import WinogradConv
from nnweave_cpu.views import Encoding

MAX_POINTS = 49
"""Rounding errors grow with the points; up to here they stay near 1e-5 of the largest sum."""
MIN_GAIN = 1.2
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
        (x, w, bias), op, y = node.inputs, node.op, node.output
        assert isinstance(op, ops.Conv2D)
        if op.groups != 1 or op.dilations != (1, 1) or w.data is None or not _is_exact_enough(node):
            return None
        channels, height, width, depth = w.data.shape
        down, across = op.strides
        if height * width == 1 or (x.quant and op.strides != (1, 1)):
            return None
        # Moving each stride's pixels into the channels leaves a smaller filter of stride 1.
        window, size = (ceil_div(height, down), ceil_div(width, across)), y.shape[1:3]
        layer = _Layer(
            estimate(y.shape[0]),
            (estimate(size[0]), estimate(size[1])),
            window,
            depth * down * across,
            channels,
            isa.dots[-1] if x.quant else choose_dot(node, isa),
        )
        best = min(_options(layer, isa), key=lambda option: option[0], default=None)
        if best is None or best[0] * MIN_GAIN > _direct_cycles(node, isa, estimate):
            return None
        blocking = best[1]
        needed = [
            (ceil_div(n, t.outputs) * t.outputs + t.taps - 1) * stride
            for n, t, stride in zip(size, (blocking.down, blocking.across), op.strides, strict=True)
        ]
        pads = [
            (before, maximum(total - before - old, 0))
            for (before, _), total, old in zip(op.pads, needed, x.shape[1:3], strict=True)
        ]
        x = compose.pad(b, x, ((0, 0), *pads, (0, 0)))
        if op.strides != (1, 1):
            x = compose.cut(b, x, {1: (0, needed[0], 1), 2: (0, needed[1], 1)})
            w = compose.pad(b, w, ((0, 0), (0, -height % down), (0, -width % across), (0, 0)))
            x, w = (_strides_into_channels(b, value, down, across) for value in (x, w))
        return b.add(WinogradConv(size, blocking), x, w, bias)

    return use_winograd


def lower_winograd(c: Context, group: Group) -> Winograd:
    node, dot = group.head, choose_dot(group.head, c.target.isa)
    (x, w, bias), op, lanes = node.inputs, node.op, c.target.isa.lanes
    assert isinstance(op, WinogradConv) and bias.data is not None
    image = activations(c, node, dot)
    if image.strides[3] != 1:
        image = c.dense_copy(x, image, image.encoding)
    blocking, (channels, _, _, depth) = op.blocking, w.type.static_shape
    # The integer transforms hold halves, one for each axis.
    shift = sum(t.size == 4 for t in (blocking.down, blocking.across)) if x.quant else 0
    matrix = np.kron(blocking.across.for_filter, blocking.down.for_filter) * 2**shift
    taps = real_weights(w).transpose(0, 2, 1, 3).reshape(channels, -1, depth)
    spread = matrix.astype(float64 if x.quant else float32) @ taps
    packed = tiled(spread.astype(dot.weight, copy=False)[None], lanes * blocking.vectors, dot.group)
    return Winograd(
        node.output.shape,
        image.access,
        depth,
        c.constant(packed).access,
        c.constant(np.pad(bias.data, (0, -channels % lanes))).access,
        dot,
        shift,
        lanes,
        blocking,
        c.epilogue(group, Encoding(dot.accumulator)),
    )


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
