"""Depthwise convolutions and pools: windows that keep channels apart.

Taps that fall in the padding are skipped, so the image needs no border.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nnweave.ir import Dim, Shape
from nnweave.ir.dims import ceil_div, product
from nnweave_cpu.dsl import Index, Pointer, Truth, Value, Variable, primitives
from nnweave_cpu.kernels.epilogue import finish_rows, finish_tile
from nnweave_cpu.kernels.fold import Fold
from nnweave_cpu.kernels.formula import Formula, Scope
from nnweave_cpu.kernels.kernel import Kernel, Writer
from nnweave_cpu.kernels.tile import Sums
from nnweave_cpu.views import Access

MAX_UNROLLED_TAPS = 32
MAX_HELD_TAPS = 11
"""A row of so many weights stays in registers."""


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of an image of `size` pixels."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    pad: Dim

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
        first, reach = self.first_pixel(k, output), (self.taps - 1) * self.dilation + 1
        return k.maximum(first, 0), k.minimum(first + reach, k.size(self.size))


class _Rows(NamedTuple):
    """Where one row of windows starts, and the range of its taps that lie in the image."""

    image: Pointer
    top: Index
    start: Index
    stop: Index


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
    formula: Formula
    ring: int = 0
    """If not 0, the image is only its latest rows: this many, a power of two."""

    @property
    def name(self) -> str:
        return f"{'depthwise' if self.weights else 'pool'} {self.down.taps}x{self.across.taps}"

    @property
    def items(self) -> Dim:
        return product(self.space[:2])

    @property
    def flops(self) -> Dim:
        return product(self.space) * self._taps * (2 if self.weights else 1)

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (self._taps + self.formula.cost) // self.lanes * 2 // 3

    @property
    def _taps(self) -> int:
        return self.down.taps * self.across.taps

    def emit(self, k: Writer) -> None:
        batch, height, width, channels = k.sizes(self.space)
        root = Scope(k, self.formula, 4, self.lanes)
        with k.each_item([batch, height]) as (n, y):
            row = root.at_leading([n, y])
            top = self.down.first_pixel(k, y)
            rows = _Rows(k.start(self.image, [n]), top, *self.down.taps_inside(k, y))
            for x, pixels, inside in self._tiles(k, width):
                for channel, count in k.strips(channels, self.lanes):
                    sums = self._fold_tile(k, rows, x, pixels, inside, channel, count)
                    corner = row.shift(2, x).shift(3, channel)
                    if inside or isinstance(width - x, int):
                        finish_tile(k, corner, sums, [count])
                    else:
                        finish_rows(k, corner, sums, [count], k.minimum(width - x, pixels))

    def _tiles(self, k: Writer, width: Index) -> Iterator[tuple[Index, int, bool]]:
        """Each tile's first column and width, and whether all its taps are sure to be inside."""
        across, pixels = self.across, self.pixels
        reach = (pixels - 1) * across.stride + (across.taps - 1) * across.dilation

        def is_inside(x: Index) -> Truth:
            first = across.first_pixel(k, x)
            return (first >= 0) & (first + reach < k.size(across.size)) & (x + pixels <= width)

        if across.taps > MAX_UNROLLED_TAPS:
            with k.loop(width) as x:
                yield x, 1, True
        elif isinstance(width, int) and self._has_few_edges(width):
            starts = range(0, width, pixels)
            inner = [x for x in starts if is_inside(x)]
            yield from ((x, min(pixels, width - x), False) for x in starts if not is_inside(x))
            if inner:
                with k.loop(inner[-1] + 1, inner[0], pixels) as x:
                    yield x, pixels, True
        else:
            with k.loop(width, step=pixels) as x:
                inside = is_inside(k.unify(x)[0])
                assert isinstance(inside, Value)
                with k.when(inside):
                    yield x, pixels, True
                with k.when(~inside):
                    yield x, pixels, False

    def _has_few_edges(self, width: int) -> bool:
        """Whether the tiles at the edges are known, and few enough for each to get its own code."""
        across, size, pad = self.across, self.across.size, self.across.pad
        last = (width - 1) * across.stride + (across.taps - 1) * across.dilation
        return (
            isinstance(size, int)
            and isinstance(pad, int)
            and pad <= 2 * self.pixels
            and last - pad < size + 4 * self.pixels
        )

    def _fold_tile(
        self,
        k: Writer,
        rows: _Rows,
        x: Index,
        pixels: int,
        inside: bool,
        channel: Index,
        count: Index,
    ) -> Sums:
        across, lanes, strides = self.across, self.lanes, self.image.strides
        weights = k.start(self.weights) + channel * (1 + self._taps) if self.weights else None
        initial = weights.load(lanes) if weights else self.fold.identity(k, lanes)
        sums = [k.variable(initial) for _ in range(pixels)]
        first = across.first_pixel(k, x)
        corner = k.advance(k.advance(rows.image, first, strides[2]), channel, strides[3])
        with k.loop(rows.stop, rows.start) as ky:
            row = rows.top + ky * self.down.dilation
            line = k.advance(corner, row & self.ring - 1 if self.ring else row, strides[1])
            taps = weights + ky * (across.taps * lanes) + lanes if weights else None

            def read(column: Index) -> Value:
                at = k.advance(line, column, strides[2])
                return self.fold.read(at, lanes, count, k.size(strides[3]))

            def weight(kx: Index) -> Value | None:
                return (taps + kx * lanes).load(lanes) if taps else None

            if across.taps > MAX_UNROLLED_TAPS:
                start, stop = across.taps_inside(k, x)
                with k.loop(stop, start) as tap:
                    self._add(sums[0], read(tap * across.dilation), weight(tap))
            else:
                held = {kx: weight(kx) for kx in range(across.taps) if across.taps <= MAX_HELD_TAPS}
                for column, uses in self._uses(pixels).items():
                    present = inside or (first + column >= 0) & (
                        first + column < k.size(across.size)
                    )
                    if present is not False:
                        with k.when(present):
                            value = read(column)
                            for pixel, kx in uses:
                                self._add(sums[pixel], value, held[kx] if held else weight(kx))
        return [[total.value] for total in sums]

    def _uses(self, pixels: int) -> dict[int, list[tuple[int, int]]]:
        """For each column that a tile reads, the pixels and taps that take it."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(pixels):
            for kx in range(self.across.taps):
                column = pixel * self.across.stride + kx * self.across.dilation
                uses.setdefault(column, []).append((pixel, kx))
        return dict(sorted(uses.items()))

    def _add(self, total: Variable, value: Value, weight: Value | None) -> None:
        if weight is None:
            total.value = self.fold.combine(total.value, value)
        else:
            total.value = primitives.muladd(value, weight, total.value)
