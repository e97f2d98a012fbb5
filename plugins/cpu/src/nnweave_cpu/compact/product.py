"""Convolutions and fully connected layers, which gather the windows of a few pixels at a time."""

from functools import reduce
from operator import and_
from typing import NamedTuple

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Truth, Variable, may_hold
from nnweave.compiler.kernels import Scope
from nnweave.ir import Dim, ceil_div
from nnweave.lazy import dataclass
from nnweave_cpu.compact.pinning import in_order, pinned, walking
from nnweave_cpu.compact.rows import RowKernel, fixed
from nnweave_cpu.compact.tiles import Tile
from nnweave_cpu.kernels.writer import Writer

COPIED_TOGETHER = 16


class _Row(NamedTuple):
    image: Pointer
    y: Index
    lines: list[tuple[Pointer, Truth]]
    """From `held_lines`. Without them, a loop finds the line for each row of taps."""


@dataclass(frozen=True)
class Product(RowKernel):
    """Weights are `[groups, tiles of channels, steps, what a step reads]`, less `offset`.

    Windows are gathered as they are stored, with `zero` for the padding. The bias makes up for it.
    """

    weights: Access
    offset: int
    bias: Access
    groups: int
    depth: int
    """The channels of the image that one group reads."""
    zero: int
    tile: Tile

    @property
    def name(self) -> str:
        return f"product {self.down.taps}x{self.across.taps}"

    @property
    def local_bytes(self) -> Dim:
        return self.tile.pixels * self._window_size * self.tile.operand.itemsize

    @property
    def _steps(self) -> int:
        return ceil_div(self.down.taps * self.across.taps * self.depth, self.tile.group)

    @property
    def _window_size(self) -> int:
        return self._steps * self.tile.group

    def emit(self, k: Writer) -> None:
        *_, width, channels = self.space
        tile, columns = self.tile, channels // self.groups
        lanes = tile.lanes if tile.group == 1 else min(k.isa.lanes, tile.channels)
        windows = k.local.view(tile.operand)
        with self.each_row(k, lanes) as (image, y, row):
            is_short = self.down.taps == 1 or self.across.taps * self.depth <= COPIED_TOGETHER
            source = _Row(image, y, self.held_lines(k, image, y) if is_short else [])
            for x, pixels in k.strips(width, tile.pixels):
                assert isinstance(pixels, int)
                with k.loop(self.groups) as group:
                    with k.loop(pixels) as pixel:
                        window = windows + pixel * self._window_size
                        self._gather(k, source, x + pixel, group * self.depth, window)
                    corner = row.shift(row.last_axis - 1, x).shift(row.last_axis, group * columns)
                    for first, count in k.strips(columns, tile.channels):
                        assert isinstance(count, int)
                        sums = self._multiply(k, windows, pixels, [group, first])
                        _finish(k, corner.shift(row.last_axis, first), sums, count)

    def _gather(self, k: Writer, row: _Row, x: Index, channel: Index, window: Pointer) -> None:
        """One pixel's window. Only at the image's edges is each tap tested."""
        across, width, depth = self.across, self.space[-2], self.depth
        *_, by_pixel, by_channel = map(fixed, self.image.strides)
        start, run = across.pixel(x) * by_pixel + channel * by_channel, across.taps * depth
        is_unbroken: Truth = False  # whether a row of taps can be copied in one piece
        if across.taps == 1 or across.dilation * by_pixel == depth * by_channel:
            is_unbroken = across.holds(x, 0, width) & across.holds(x, across.taps - 1, width)
        is_whole: Truth = False  # whether all of them can
        if row.lines and may_hold(is_unbroken):
            is_whole = reduce(and_, (has_line for _, has_line in row.lines), is_unbroken)
            with k.when(is_whole):
                for n, (line, _) in enumerate(row.lines):
                    _copy(k, window + n * run, line + start, by_channel, run)
            if is_whole is True:
                return
        with k.when(_negation(is_whole)), k.loop(self.down.taps) as ky:
            line, has_line = self.line(k, row.image, row.y, ky)
            is_run = False if row.lines else has_line & is_unbroken
            if may_hold(is_run):
                with k.when(is_run):
                    _copy(k, window + ky * run, line + start, by_channel, run)
            with k.when(_negation(is_run)), k.loop(across.taps) as kx:
                tap = line + start + kx * (across.dilation * by_pixel)
                is_inside = has_line & across.holds(x, kx, width)
                with k.when(is_inside):
                    _copy(k, window + ky * run + kx * depth, tap, by_channel, depth)
                with k.when(_negation(is_inside)):
                    _copy(k, window + ky * run + kx * depth, self.zero, 0, depth)

    def _multiply(
        self, k: Writer, windows: Pointer, pixels: int, position: list[Index]
    ) -> list[list[Register]]:
        tile, dtype = self.tile, self.bias.dtype
        bias, weights = k.start(self.bias, position), k.start(self.weights, position)
        initial = [(bias + c).load(tile.lanes) for c in range(0, tile.channels, tile.lanes)]
        sums: list[list[Variable]] = [list(map(k.variable, initial)) for _ in range(pixels)]

        def add(steps: int, factors: Pointer, operands: Pointer) -> None:
            for step in range(0, steps * tile.group, tile.group):
                ws = tile.weights(factors + step * tile.channels, self.offset, dtype)
                for pixel, totals in enumerate(sums):
                    x = tile.operands(operands + (pixel * self._window_size + step), dtype)
                    for total, w in zip(totals, ws, strict=True):
                        total.value = tile.add(total.value, x, w)
                    in_order(totals, tile.has_even_sums)

        turns, rest = divmod(self._steps, tile.unrolled)
        if self._steps < 2 * tile.unrolled:
            turns, rest = 0, self._steps
        stride = tile.unrolled * tile.group
        if turns:
            with walking(k, turns, [weights, windows], [stride * tile.channels, stride]) as at:
                add(tile.unrolled, *at)
        if rest:
            add(
                rest,
                pinned(weights + turns * stride * tile.channels),
                pinned(windows + turns * stride),
            )
        return [[total.value for total in totals] for totals in sums]


def _negation(condition: Truth) -> Truth:
    return ~condition if isinstance(condition, Register) else not condition


def _finish(k: Writer, corner: Scope, sums: list[list[Register]], count: int) -> None:
    lanes, held = corner.lanes, sums[0][0].lanes
    for first in range(0, count, lanes):
        channels = corner.at(corner.last_axis, first, min(lanes, count - first))
        for pixel, totals in enumerate(sums):
            total = totals[first // lanes] if held == lanes else k.vector(totals[first:][:lanes])
            channels.at(corner.last_axis - 1, pixel).finish(total)


def _copy(k: Writer, target: Pointer, source: Pointer | int, stride: int, length: int) -> None:
    """Copy `length` elements from a pointer, or fill them with one number."""
    has_vectors = k.isa.lanes > 1 and stride in (0, 1)
    widest = k.isa.vector_bytes // target.dtype.itemsize if has_vectors else 1
    for start, count in k.strips(length, max(COPIED_TOGETHER, widest)):
        assert isinstance(count, int)
        done = 0
        while done < count:
            lanes = min(widest, 1 << (count - done).bit_length() - 1)
            if isinstance(source, int):
                value = k.constant(source, target.dtype, lanes)
            else:
                value = (source + start * stride + done * stride).load(lanes, stride=stride)
            (target + start + done).store(value.astype(target.dtype))
            done += lanes
