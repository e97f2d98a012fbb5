"""The cost model that picks Winograd's transforms and blocks, or the direct convolution."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache

from nnweave import ops
from nnweave.compiler.lowering import Estimate
from nnweave.ir import Node, ceil_div, float32, int16
from nnweave.lazy import dataclass
from nnweave_cpu.isa import CROSSED_FLOATS, Dot, Isa
from nnweave_cpu.kernels.transforms import MAX_SIZE, Transform
from nnweave_cpu.kernels.winograd import Blocking
from nnweave_cpu.lowering.arithmetic import choose_dot
from nnweave_cpu.lowering.estimates import fetch_cycles, shares_last, tile_cycles, tiles
from nnweave_cpu.lowering.rounding import (
    MAX_DEPTH,
    MIN_GAIN,
    RESCALING_CYCLES,
    product_cycles,
    rounding_cycles,
)
from nnweave_cpu.lowering.tiling import SHALLOW_STEPS, ProductSize

MAX_POINTS = 49
"""Rounding errors grow with the points; up to here they stay near 1e-5 of the largest sum."""
MIN_BLOCK = 24
"""The image tiles in an item that use each weight often enough to hide fetching it."""
SHALLOW_BLOCK = 16
"""Tiles of an item, where few input channels make short sums."""
MAX_HEIGHT = 11
"""The most rows in a register tile."""

_transform = cache(Transform)
"""So that each one's matrices are worked out once."""


@dataclass(frozen=True)
class _Layer:
    """A convolution without strides or dilations, at its typical size."""

    batch: int
    size: tuple[int, int]
    window: tuple[int, int]
    depth: int
    channels: int
    dot: Dot
    is_scaled: bool = False
    """Whether it is a float layer whose rows `dot` needs scaled."""

    @property
    def is_rounded(self) -> bool:
        return self.is_scaled and self.dot.rounds


def best_blocking(
    node: Node, isa: Isa, estimate: Estimate, min_gain: float, pairs: Dot | None = None
) -> Blocking | None:
    """The fastest way, if it is `min_gain` times as fast as the direct convolution.

    Both may use `pairs`, the product of a float layer that is rounded to 16 bits.
    """
    layer = _typical_layer(node, isa, estimate)
    cycles, blocking = _best_option(layer, isa)
    direct = _direct_cycles(node, isa, estimate)
    in_int16 = pairs and pairs.weight == int16  # the transforms amplify float16's errors too much
    crosses = isa.core.has_spare_adders and layer.dot.weight == float32 and layer.depth % 2 == 0
    for dot in filter(None, (CROSSED_FLOATS if crosses else None, pairs if in_int16 else None)):
        scaled, other = _best_option(replace(layer, dot=dot, is_scaled=True), isa)
        if scaled * MIN_GAIN < cycles:
            cycles, blocking = scaled, other
    if pairs:
        _, height, width, depth = node.inputs[1].type.static_shape
        size = ProductSize.of(node.output.shape, 0, estimate)
        direct = min(direct, product_cycles(isa, pairs, size, height, width * depth) * MIN_GAIN)
    return blocking if cycles * min_gain <= direct else None


@lru_cache(256)
def _best_option(layer: _Layer, isa: Isa) -> tuple[float, Blocking | None]:
    return min(_options(layer, isa), key=lambda option: option[0], default=(math.inf, None))


def _typical_layer(node: Node, isa: Isa, estimate: Estimate) -> _Layer:
    """Strides move pixels into the channels, and dilations move them into the batch."""
    (x, w, _), op = node.inputs, node.op_as(ops.Conv2D)
    channels, height, width, depth = w.type.static_shape
    batch, rows, columns, _ = map(estimate, node.output.shape)
    return _Layer(
        batch=batch * math.prod(op.dilations),
        size=(ceil_div(rows, op.dilations[0]), ceil_div(columns, op.dilations[1])),
        window=(ceil_div(height, op.strides[0]), ceil_div(width, op.strides[1])),
        depth=depth * math.prod(op.strides),
        channels=channels,
        dot=isa.dots[-1] if x.quant else choose_dot(node, isa),
    )


def _direct_cycles(node: Node, isa: Isa, estimate: Estimate) -> float:
    dot = choose_dot(node, isa)
    channels, *taps = node.inputs[1].type.static_shape
    steps = math.prod(taps) / dot.group
    pixels = estimate(node.output.type.size) / channels
    height, width = 6, 2  # a usual tile
    count = pixels * ceil_div(channels, isa.lanes) / (height * width)
    multiplying = count * tile_cycles(isa, dot, height, width, steps)
    return max(multiplying, fetch_cycles(isa, steps * dot.group * channels * dot.weight.itemsize))


def _options(layer: _Layer, isa: Isa) -> Iterator[tuple[float, Blocking]]:
    """Each way to run the layer, with its estimated cycles."""
    dot = layer.dot
    vectors, steps = ceil_div(layer.channels, isa.lanes), ceil_div(layer.depth, dot.group)
    scaled = dot if layer.is_scaled else None
    transformed_depth = layer.depth if layer.is_scaled else steps
    for down, across in _transform_pairs(layer):
        points = down.size * across.size
        rows, columns = layer.size
        image_tiles = layer.batch * ceil_div(rows, down.outputs) * ceil_div(columns, across.outputs)
        transformed_vectors = image_tiles * (ceil_div(transformed_depth, isa.lanes) + vectors)
        transforming = transformed_vectors * _transform_cycles(down, across)
        if layer.is_scaled:
            rescaling = points * vectors * RESCALING_CYCLES
            transforming += image_tiles * (rounding_cycles(isa, points, 1, layer.depth) + rescaling)
        tiles_in_cache = isa.core.far_bytes // (points * layer.depth * dot.activation.itemsize)
        largest_block = min(max(tiles_in_cache, MIN_BLOCK), 2 * MIN_BLOCK)
        if steps <= 2 * SHALLOW_STEPS:  # storing the products is the limit, so keep them near
            largest_block = SHALLOW_BLOCK

        widest = min(vectors, 2) if steps <= SHALLOW_STEPS else vectors
        for height, width in tiles(isa, dot, min(image_tiles, MAX_HEIGHT), widest):
            bands, panels = ceil_div(image_tiles, height), ceil_div(vectors, width)
            multiplying = bands * panels * points * tile_cycles(isa, dot, height, width, steps)
            weights = points * layer.depth * panels * width * isa.lanes
            fetching = fetch_cycles(isa, weights * dot.weight.itemsize)
            # Half of the shorter one hides behind the longer.
            cycles = transforming + max(multiplying, fetching) + min(multiplying, fetching) / 2
            blocks = ceil_div(bands, largest_block // height)
            block = ceil_div(bands, blocks) * height
            shares = panels == 1 and shares_last(isa, dot, layer.channels, width)
            yield cycles, Blocking(down, across, height, width, block, scaled, shares)


def _transform_pairs(layer: _Layer) -> Iterator[tuple[Transform, Transform]]:
    """The transforms down and across that are accurate enough together."""
    for down, across in itertools.product(*(_transforms(n, layer) for n in layer.window)):
        points = down.size * across.size
        has_largest = MAX_SIZE in (down.size, across.size)  # which serves only 1-D filters
        if points > (MAX_SIZE if has_largest else MAX_POINTS):
            continue
        growth = down.amplification * across.amplification if layer.is_rounded else 0
        if layer.depth * growth**2 <= MAX_DEPTH:  # as the longest direct sum is
            yield down, across


def _transforms(taps: int, layer: _Layer) -> list[Transform]:
    if taps == 1:
        return [Transform(outputs=1, taps=1)]
    if layer.dot.accumulator.kind != "f" and not layer.is_rounded:
        # Only F(2, 3) keeps integers small.
        return [Transform(outputs=2, taps=3)] if taps == 3 else []
    return [_transform(n, taps, layer.is_rounded) for n in range(2, MAX_SIZE - taps + 2)]


def _transform_cycles(down: Transform, across: Transform) -> float:
    """The cycles for one vector of one image tile: moves, additions and loop overhead."""
    per_point = 1.5 + max(down.size, across.size) / 4
    return down.size * across.size * per_point + 12
