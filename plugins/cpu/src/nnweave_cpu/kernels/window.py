"""Depthwise convolutions and pools: windows that keep channels apart.

Taps that fall in the padding are skipped, so the image needs no border.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Truth, Variable, may_hold
from nnweave.compiler.kernels import Fold, FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.epilogue import finish_rows, finish_tile
from nnweave_cpu.kernels.tile import Sums
from nnweave_cpu.kernels.writer import Writer

MAX_UNROLLED_TAPS = 32
"""A longer row of taps is a loop, for one pixel at a time."""
MAX_HELD_TAPS = 11
"""A row of so many weights stays in registers."""

BAND = 16
"""A tile goes down so many rows in turn, and finds most of its pixels in the nearest cache."""
SLICE_VECTORS = 4


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of an image of `size` pixels."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    pad: Dim

    def span(self, outputs: int) -> int:
        """The distance from the first to the last pixel that neighbouring windows read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation

    def first_pixel(self, k: Writer, output: Index) -> Index:
        return output * self.stride - k.size(self.pad)

    def taps_inside(self, k: Writer, output: Index) -> tuple[Index, Index]:
        """The range of one window's taps that lie in the image."""
        first, step = self.first_pixel(k, output), self.dilation
        start = ceil_div(k.maximum(-first, 0), step)
        stop = ceil_div(k.maximum(k.size(self.size) - first, 0), step)
        return start, k.minimum(stop, self.taps)

    def pixels_inside(self, k: Writer, output: Index) -> tuple[Index, Index]:
        """The range of the image that one window reaches over."""
        first, reach = self.first_pixel(k, output), self.span(1) + 1
        return k.maximum(first, 0), k.minimum(first + reach, k.size(self.size))


class _Rows(NamedTuple):
    """Where one row of windows starts, and the range of its taps that lie in the image."""

    image: Pointer
    top: Index
    start: Index
    stop: Index


class _Tile(NamedTuple):
    """Neighbouring results of one row, which are summed together."""

    x: Index
    pixels: int
    is_inside: bool
    """Whether it is sure to be whole, and its taps need no test against the image's sides."""


@dataclass(frozen=True)
class Window(Kernel):
    """The space is `[batch, height, width, channels]`, and an item is one row of it.

    Weights hold, for each vector of channels, the bias and then one vector for each tap.
    """

    space: Shape
    image: Access
    weights: Access | None
    fold: Fold
    down: Slide
    across: Slide
    lanes: int
    pixels: int
    """The width of a tile."""
    epilogue: FusedExpression
    ring: int = 0
    """If not 0, the image is only its latest rows: this many, a power of two."""
    slices: int = 1
    """Into how many items the channels of a row are divided."""

    @property
    def name(self) -> str:
        return f"{'depthwise' if self.weights else 'pool'} {self.down.taps}x{self.across.taps}"

    @property
    def items(self) -> Dim:
        return product(self.space[:2]) * self.slices

    @property
    def flops(self) -> Dim:
        return product(self.space) * self._taps * (2 if self.weights else 1)

    @property
    def cycles(self) -> Dim:
        vectors = product(self.space[:3]) * ceil_div(self.space[3], self.lanes)
        return vectors * (self._taps + self.epilogue.cost) * 2 // 3

    @property
    def _taps(self) -> int:
        return self.down.taps * self.across.taps

    def emit(self, k: Writer) -> None:
        batch, height, width, channels = k.sizes(self.space)
        root = Scope(k, self.epilogue, len(self.space), self.lanes)
        with k.each_run([batch, self.slices, height], BAND) as (n, part, first, stop):
            low, high = self._channels_of(k, part)
            image, scope = k.start(self.image, [n]), root.at(0, n)
            for tile in self._tiles(k, width):
                for channel, count in k.strips(high, self.lanes, start=low, extent=channels):
                    columns = scope.shift(2, tile.x).shift(3, channel)
                    with k.loop(stop, start=first) as y:
                        top = self.down.first_pixel(k, y)
                        rows = _Rows(image, top, *self.down.taps_inside(k, y))
                        sums = self._fold_tile(k, rows, tile, channel, count)
                        self._finish(k, columns.at(1, y), sums, width - tile.x, tile, count)

    def _channels_of(self, k: Writer, part: Index) -> tuple[Index, Index]:
        channels, share = k.size(self.space[3]), SLICE_VECTORS * self.lanes
        if self.slices == 1:
            return 0, channels
        return part * share, k.minimum(part * share + share, channels)

    def _finish(
        self, k: Writer, corner: Scope, sums: Sums, left: Index, tile: _Tile, count: Index
    ) -> None:
        """Run the epilogue on a tile, from whose start the row has `left` pixels."""
        if tile.is_inside or isinstance(left, int):
            finish_tile(k, corner, sums, [count])
        else:
            finish_rows(k, corner, sums, [count], rows=k.minimum(left, tile.pixels))

    def _tiles(self, k: Writer, width: Index) -> Iterator[_Tile]:
        """Cover a row. The caller writes its code once for each tile that this gives."""
        across, pixels = self.across, self.pixels

        def is_inside(x: Index) -> Truth:
            first = across.first_pixel(k, x)
            return (
                (first >= 0)
                & (first + across.span(pixels) < k.size(across.size))
                & (x + pixels <= width)
            )

        if across.taps > MAX_UNROLLED_TAPS:
            with k.loop(width) as x:
                yield _Tile(x, pixels=1, is_inside=True)
        elif isinstance(width, int) and self._has_few_edges(width):
            inner = []
            for x in range(0, width, pixels):
                if is_inside(x):
                    inner.append(x)
                else:
                    yield _Tile(x, min(pixels, width - x), is_inside=False)
            if inner:
                with k.loop(inner[-1] + 1, start=inner[0], step=pixels) as x:
                    yield _Tile(x, pixels, is_inside=True)
        else:
            with k.loop(width, step=pixels) as x:
                inside = is_inside(k.as_register(x))
                assert isinstance(inside, Register)
                with k.when(inside):
                    yield _Tile(x, pixels, is_inside=True)
                with k.when(~inside):
                    yield _Tile(x, pixels, is_inside=False)

    def _has_few_edges(self, width: int) -> bool:
        """Whether the tiles at the edges are known, and few enough for each to get its own code.

        At most two tiles reach over the left side and five over the right, whatever the stride.
        """
        size, pad = self.across.size, self.across.pad
        if not (isinstance(size, int) and isinstance(pad, int)):
            return False
        overhang = self.across.span(width) - pad - size
        return pad <= 2 * self.pixels and overhang < 4 * self.pixels

    def _fold_tile(self, k: Writer, rows: _Rows, tile: _Tile, channel: Index, count: Index) -> Sums:
        """The tile's results for `count` channels from `channel` on."""
        across, lanes = self.across, self.lanes
        _, by_row, by_pixel, by_channel = self.image.strides
        weights = k.start(self.weights) + channel * (1 + self._taps) if self.weights else None
        initial = weights.load(lanes) if weights else self.fold.identity(k, lanes)
        sums = [k.variable(initial) for _ in range(tile.pixels)]
        left = across.first_pixel(k, tile.x)
        corner = k.advance(k.advance(rows.image, left, by_pixel), channel, by_channel)
        with k.loop(rows.stop, start=rows.start) as ky:
            row = rows.top + ky * self.down.dilation
            line = k.advance(corner, row & (self.ring - 1) if self.ring else row, by_row)
            row_weights = weights + ky * (across.taps * lanes) + lanes if weights else None

            def read(column: Index) -> Register:
                pixel = k.advance(line, column, by_pixel)
                return self.fold.read(pixel, lanes, count, k.size(by_channel))

            def weight(kx: Index) -> Register | None:
                return (row_weights + kx * lanes).load(lanes) if row_weights else None

            if across.taps > MAX_UNROLLED_TAPS:
                start, stop = across.taps_inside(k, tile.x)
                with k.loop(stop, start=start) as kx:
                    self.fold.add_tap(sums[0], read(kx * across.dilation), weight(kx))
            else:
                self._fold_unrolled(k, tile, left, sums, read, weight)
        return [[total.value] for total in sums]

    def _fold_unrolled(
        self,
        k: Writer,
        tile: _Tile,
        left: Index,
        sums: list[Variable],
        read: Callable[[Index], Register],
        weight: Callable[[Index], Register | None],
    ) -> None:
        """One row of taps. Each column is read once, for all the pixels whose windows have it."""
        taps, size = self.across.taps, k.size(self.across.size)
        held = [weight(kx) for kx in range(taps)] if taps <= MAX_HELD_TAPS else []
        for column, uses in self._uses(tile.pixels).items():
            is_present = tile.is_inside or (left + column >= 0) & (left + column < size)
            if may_hold(is_present):
                with k.when(is_present):
                    value = read(column)
                    for pixel, kx in uses:
                        self.fold.add_tap(sums[pixel], value, held[kx] if held else weight(kx))

    def _uses(self, pixels: int) -> dict[int, list[tuple[int, int]]]:
        """For each column that a tile reads, the pixels and taps that take it."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(pixels):
            for kx in range(self.across.taps):
                column = pixel * self.across.stride + kx * self.across.dilation
                uses.setdefault(column, []).append((pixel, kx))
        return dict(sorted(uses.items()))
