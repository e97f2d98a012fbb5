"""Matrix products and dense convolutions, each with a fused element-wise epilogue."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from nnweave.compiler import CACHE_LINE, Access, Local
from nnweave.compiler.dsl import Index, Pointer, Register, may_hold
from nnweave.compiler.kernels import FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product, static, uint8
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.epilogue import finish_rows, finish_tile, is_long
from nnweave_cpu.kernels.tile import MAX_UNROLL, Prefetch, Repeats, Sums, multiply, without_gaps
from nnweave_cpu.kernels.tile_step import Reduction
from nnweave_cpu.kernels.writer import Writer, lanes_in_use
from nnweave_cpu.llvm import primitives

Span: TypeAlias = tuple[Index, Index]

MAIN_UNROLL = 3
"""Steps per turn of the tallest tile's loop, where multiplies do not go by lane."""
MAX_PREFETCHERS = 16
"""The more tiles share the fetching of the next panel, the less they wait for memory."""
DEEP_SUM = 64
"""The steps of a sum from which passing a tile's results through the stack costs nothing."""


@dataclass(frozen=True)
class Tiling:
    lanes: int
    heights: tuple[int, ...]
    """Rows per tile, falling. Each is used for as long as it fits."""
    vectors: int
    """Vectors per tile; the columns that they cover are a panel."""
    chunk: int
    """Rows per item."""
    by_panel: bool = False
    """Whether an item has one panel instead of all. A panel then serves all lines in turn."""
    prefetch: int = 0
    """The most bytes of the next panel to ask for at each step."""
    prefetches_results: bool = False
    """Whether a tile first asks for the lines that its epilogue will read or write."""
    shares_last: bool = False
    """Whether two rows share the vector of the last few columns."""

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


@dataclass(frozen=True)
class Excess:
    """Steps to repeat with more weights. The last strides of both go from panel to panel."""

    positions: Access
    weights: Access


@dataclass(frozen=True)
class Panel:
    """The columns that a tile covers, in one line of matrices."""

    line: Sequence[Index]
    """The position on the leading axes."""
    column: Index
    counts: list[Index]
    """The lanes in use, for each vector."""

    @property
    def corner(self) -> list[Index]:
        return [*self.line, 0, self.column]


@dataclass(frozen=True, kw_only=True)
class Gemm(Kernel):
    """The space is `[..., rows, columns]`. An item is a chunk of rows, for one panel or all."""

    space: Shape
    activations: Access
    weights: Access
    bias: Access | None = None
    """The bias, padded to whole vectors."""
    reduction: Reduction
    tiling: Tiling
    epilogue: FusedExpression
    packed: bool = False
    """Whether each panel's weights lie together, padded to whole vectors."""
    excess: Excess | None = None
    has_gaps: bool = False
    """Whether packed weights of -0.0 stand for no weight at all."""

    @property
    def name(self) -> str:
        return f"gemm {self.tiling.heights[0]}x{self.tiling.panel} {self.reduction.dot.activation}"

    @property
    def items(self) -> Dim:
        *leading, rows, columns = self.space
        panels = ceil_div(columns, self.tiling.panel) if self.tiling.by_panel else 1
        return product(leading) * ceil_div(rows, self.tiling.chunk) * panels

    @property
    def flops(self) -> Dim:
        return 2 * product(self.space) * self.reduction.steps * self.reduction.dot.group

    @property
    def cycles(self) -> Dim:
        vectors = product(self.space[:-1]) * ceil_div(self.space[-1], self.tiling.lanes)
        slowdown = 2 if self.tiling.heights[0] == 1 else 1
        return vectors * (self.reduction.steps * slowdown + self.epilogue.cost) // 2

    @property
    def _epilogue_lanes(self) -> int:
        """A long epilogue takes several vectors at once, which hide each other's delay."""
        lanes, vectors = self.tiling.lanes, self.tiling.vectors
        if not is_long(self.epilogue):
            return lanes
        return lanes * (vectors if vectors <= 2 else 4)  # a power of two

    @property
    def _has_slight_epilogue(self) -> bool:
        """Whether a loop over the tile's rows saves code, and costs nothing beside the sum."""
        steps = self.reduction.steps
        return self.epilogue.cost > 2 and (not isinstance(steps, int) or steps >= DEEP_SUM)

    def emit(self, k: Writer) -> None:
        tiling = self.tiling
        *outer, rows, columns = k.sizes(self.space)
        root = Scope(k, self.epilogue, len(self.space), self._epilogue_lanes)
        panels = ceil_div(columns, tiling.panel) if tiling.by_panel else 1
        chunks = ceil_div(rows, tiling.chunk)
        with k.each_item([chunks, panels, *outer] if tiling.by_panel else [*outer, chunks]) as item:
            if tiling.by_panel:
                chunk, first_panel, *line = item
            else:
                *line, chunk = item
                first_panel = 0
            scope = root.at_leading(line)
            top = chunk * tiling.chunk
            bottom = k.minimum(top + tiling.chunk, rows)
            left = first_panel * tiling.panel
            right = k.minimum(left + tiling.panel, columns) if tiling.by_panel else columns
            self.emit_item(k, scope, line, (top, bottom), (left, right))

    def emit_item(
        self, k: Writer, scope: Scope, line: Sequence[Index], rows: Span, columns: Span
    ) -> None:
        for panel in self._panels(k, line, *columns):
            self._emit_panel(k, scope, panel, *rows)

    def _panels(
        self, k: Writer, line: Sequence[Index], left: Index, right: Index
    ) -> Iterator[Panel]:
        """Whole panels, then the rest: one vector at a time if its width is not known."""
        lanes, columns = self.tiling.lanes, k.size(self.space[-1])
        for column, count in k.strips(right, self.tiling.panel, start=left, extent=columns):
            if isinstance(count, int):
                yield Panel(line, column, lanes_in_use(count, lanes))
            else:
                with k.loop(right, start=column, step=lanes) as start:
                    yield Panel(line, start, [k.minimum(right - start, lanes)])

    def _emit_panel(self, k: Writer, scope: Scope, panel: Panel, top: Index, bottom: Index) -> None:
        tiling = self.tiling
        row_axis, vectors = len(panel.line), len(panel.counts)
        weights = k.start(self.weights, panel.corner)
        repeats = self._repeats(k, panel)
        prefetch = self._prefetcher(k, weights, (bottom - top) // tiling.heights[0])
        scope = scope.shift(row_axis + 1, panel.column)
        is_last = tiling.shares_last and panel.counts[-1] != tiling.lanes
        reduction = replace(self.reduction, shares_last=is_last)
        start = top
        for height in tiling.heights:
            stop = bottom - (bottom - start) % height
            if not may_hold(start < stop):
                continue
            is_main = height == tiling.heights[0]
            unroll = MAIN_UNROLL if is_main else 1
            with k.loop(stop, start=start, step=height) as row:
                first = k.start(self.activations, [*panel.line, row])
                rows = [k.advance(first, r, self.activations.strides[-2]) for r in range(height)]
                if is_main and tiling.prefetches_results:
                    self._prefetch_results(k, panel, row, height)
                if not k.isa.fits(self.reduction.dot, height + 1, vectors):
                    primitives.vacate_registers(k)
                multiplied = partial(
                    multiply,
                    k,
                    reduction,
                    rows,
                    weights,
                    [tiling.lanes] * vectors if self.packed else panel.counts,
                    unroll=MAX_UNROLL if k.isa.by_lane else unroll,
                    prefetch=prefetch((row - top) // height) if is_main and prefetch else None,
                    repeats=repeats,
                )
                sums = self.sums(k, panel, row, multiplied)
                if self.has_gaps:
                    initial = self.biases(k, panel)
                    sums = without_gaps(k, sums, self.reduction, rows, weights, initial)
                if self._has_slight_epilogue and height > 1:
                    finish_rows(k, scope.shift(row_axis, row), sums, panel.counts, height)
                else:
                    finish_tile(k, scope.shift(row_axis, row), sums, panel.counts)
            start = stop

    def sums(
        self, k: Writer, panel: Panel, row: Index, multiplied: Callable[[Sequence[Register]], Sums]
    ) -> Sums:
        """Compute the tile at `row`. `multiplied` adds the products to a row of initial values."""
        return multiplied(self.biases(k, panel))

    def biases(self, k: Writer, panel: Panel) -> list[Register]:
        lanes, vectors = self.tiling.lanes, len(panel.counts)
        if self.bias is None:
            return [k.constant(0, self.reduction.dot.accumulator, lanes)] * vectors
        return self.by_column(k, panel, self.bias)

    def by_column(self, k: Writer, panel: Panel, numbers: Access) -> list[Register]:
        """The panel's part of a tensor that is padded to whole vectors."""
        first, lanes = k.start(numbers, panel.corner), self.tiling.lanes
        return [(first + v * lanes).load(lanes) for v in range(len(panel.counts))]

    def _repeats(self, k: Writer, panel: Panel) -> Repeats | None:
        place = [*panel.line, 0, panel.column // self.tiling.panel]
        if self.excess is None:
            return None
        return Repeats(k.start(self.excess.positions, place), k.start(self.excess.weights, place))

    def _prefetch_results(self, k: Writer, panel: Panel, top: Index, height: int) -> None:
        for access in (step.access for step in self.epilogue.steps if step.access):
            down, across = access.strides[-2:]
            if across == 1 and down != 0 and not isinstance(access.address, Local):
                corner = k.start(access, [*panel.line, top, panel.column])
                width = len(panel.counts) * self.tiling.lanes * access.dtype.itemsize
                with k.loop(height) as row:
                    for offset in range(0, width, CACHE_LINE):
                        primitives.prefetch(k.advance(corner, row, down).view(uint8) + offset)

    def _prefetcher(
        self, k: Writer, weights: Pointer, tiles: Index
    ) -> Callable[[Index], Prefetch] | None:
        """Gives each of so many tiles, by its number, a share of the next panel to ask for."""
        if not (most := self.tiling.prefetch):
            return None
        steps, step = static([self.reduction.steps, self.reduction.weight_step])
        step *= weights.dtype.itemsize
        following = k.advance(weights, self.tiling.panel, self.weights.strides[-1]).view(uint8)
        shares: Index = ceil_div(step, most)
        if not isinstance(self.space[-2], int):
            shares = k.minimum(k.maximum(tiles, shares), MAX_PREFETCHERS)
        each: Index = (step + shares - 1) // shares
        return lambda tile: Prefetch(
            following + k.minimum(tile, shares - 1) * (steps * each), most, each
        )
