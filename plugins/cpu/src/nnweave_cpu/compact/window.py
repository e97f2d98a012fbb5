"""Depthwise convolutions and pools, for one vector of channels and a few pixels at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Truth, Variable
from nnweave.compiler.kernels import Fold
from nnweave.ir import ceil_div
from nnweave.lazy import dataclass
from nnweave_cpu.compact.pinning import in_order, pinned
from nnweave_cpu.compact.rows import Axis, RowKernel
from nnweave_cpu.kernels.writer import Writer

MAX_UNROLLED_TAPS = 5
"""The most taps along one axis that are unrolled."""
MAX_EDGE_TILES = 3


@dataclass(frozen=True)
class Filter:
    """Weights are `[vectors of channels, taps, lanes]`, less `offset`.

    The weights and the bias are both indexed by a vector's first channel.
    """

    weights: Access
    offset: int
    bias: Access


class _Tile(NamedTuple):
    """Neighbouring results of one row. At the image's sides, `x` is a Python integer."""

    x: Index
    pixels: int


class _Block(NamedTuple):
    """A tile's sums for `used` channels from `channel` on."""

    tile: _Tile
    channel: Index
    used: Index
    totals: Sequence[Variable]
    weights: Pointer | None


def _edges(across: Axis, width: int, pixels: int) -> list[int]:
    """The starts of the tiles that are short, or reach over a side of the image."""
    return [
        x
        for x in range(0, width, pixels)
        if x + pixels > width
        or across.pixel(x) < 0
        or across.pixel(x + pixels - 1, across.taps - 1) >= across.size
    ]


def tile_width(across: Axis, width: int, most: int) -> int:
    """0 where the code for tiles would be long, and a loop is to test each tap instead."""
    pixels = ceil_div(width, ceil_div(width, most))
    is_short = len(_edges(across, width, pixels)) <= MAX_EDGE_TILES
    return pixels if is_short and across.taps <= MAX_UNROLLED_TAPS else 0


@dataclass(frozen=True)
class PixelWindow(RowKernel):
    """Taps outside the image read `padding`: enough pixels for a tile, all of them `neutral`."""

    fold: Fold
    filter: Filter | None
    neutral: float
    padding: Access
    lanes: int
    pixels: int
    """The width of a tile, from `tile_width`."""

    @property
    def name(self) -> str:
        return f"{'depthwise' if self.filter else 'pool'} {self.down.taps}x{self.across.taps}"

    def emit(self, k: Writer) -> None:
        with self.each_row(k, self.lanes) as (image, y, row):
            lines = self.held_lines(k, image, y) if self.pixels else []
            for tile in self._tiles(k):
                held = [self._start(k, *line, tile) for line in lines]
                corner = row.shift(row.last_axis - 1, tile.x)
                for channel, count in k.strips(self.space[-1], self.lanes):
                    totals = [k.variable(x) for x in [self._initial(k, channel)] * tile.pixels]
                    weights = k.start(self.filter.weights, [channel]) if self.filter else None
                    block = _Block(tile, channel, count, totals, weights)
                    for ky, start in enumerate(held):
                        self._add_row(k, block, start, ky)
                    if not held:
                        with k.loop(self.down.taps) as tap:
                            self._add_line(k, block, self.line(k, image, y, tap), tap)
                    channels = corner.at(row.last_axis, channel, count)
                    for pixel, total in enumerate(totals):
                        channels.at(row.last_axis - 1, pixel).finish(total.value)

    def _add_line(self, k: Writer, block: _Block, source: tuple[Pointer, Truth], ky: Index) -> None:
        tile, (line, has_line) = block.tile, source
        if self.pixels:
            self._add_row(k, block, self._start(k, line, has_line, tile), ky)
            return
        with k.loop(self.across.taps) as kx:
            is_inside = has_line & self.across.holds(tile.x, kx, self.space[-2])
            tap = self._start(k, line, is_inside, tile, kx) + block.channel
            x = self.fold.read(tap, self.lanes, block.used)
            self.fold.add_tap(block.totals[0], x, self._weight(block.weights, ky, kx))

    def _tiles(self, k: Writer) -> Iterator[_Tile]:
        """Cover a row. The caller writes its code once for each tile that this gives."""
        width, pixels = self.space[-2], self.pixels or 1
        edges = _edges(self.across, width, pixels) if self.pixels else []
        for edge in edges:
            yield _Tile(edge, min(pixels, width - edge))
        if inner := [x for x in range(0, width, pixels) if x not in edges]:
            with k.loop(inner[-1] + 1, start=inner[0], step=pixels) as x:
                yield _Tile(x, pixels)

    def _start(
        self, k: Writer, line: Pointer, is_inside: Truth, tile: _Tile, kx: Index = 0
    ) -> Pointer:
        """Where a tile's first tap of a row is read."""
        inside = k.advance(line, self.across.pixel(tile.x, kx), self.image.strides[-2])
        if isinstance(is_inside, Register):
            return k.either(is_inside, inside, k.start(self.padding))
        return inside if is_inside else k.start(self.padding)

    def _initial(self, k: Writer, channel: Index) -> Register:
        if self.filter:
            return k.start(self.filter.bias, [channel]).load(self.lanes)
        return self.fold.identity(k, self.lanes)

    def _weight(self, weights: Pointer | None, ky: Index, kx: Index) -> Register | None:
        if not (weights and self.filter):
            return None
        at = weights + ky * (self.across.taps * self.lanes) + kx * self.lanes
        w = at.load(self.lanes).astype(self.fold.dtype)
        return w + self.filter.offset if self.filter.offset else w

    def _add_row(self, k: Writer, block: _Block, start: Pointer, ky: Index) -> None:
        """Each column is read once, for all the pixels whose windows have it."""
        tile, channel, count, totals, weights = block
        across, start, left = self.across, pinned(start + channel), self.across.pixel(tile.x)
        held = [self._weight(weights, ky, kx) for kx in range(across.taps)]
        uses: dict[int, list[tuple[Variable, Register | None]]] = {}
        for pixel, total in enumerate(totals):
            for kx, w in enumerate(held):
                uses.setdefault(pixel * across.stride + kx * across.dilation, []).append((total, w))
        for column in sorted(uses):
            if not isinstance(left, int) or 0 <= left + column < across.size:
                at = k.advance(start, column, self.image.strides[-2])
                x = self.fold.read(at, self.lanes, count)
            elif self.filter:  # whose bias counts on every tap
                x = k.constant(self.neutral, self.fold.dtype, self.lanes)
            else:
                continue
            for total, w in uses[column]:
                self.fold.add_tap(total, x, w)
            in_order([total for total, _ in uses[column]])
