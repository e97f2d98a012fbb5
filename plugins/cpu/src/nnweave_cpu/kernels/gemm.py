"""Matrix products and dense convolutions, with a formula as their epilogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnweave.ir import Dim, Shape
from nnweave.ir.dims import ceil_div, product
from nnweave.ir.types import uint8
from nnweave_cpu.dsl import Index, Pointer, Value, primitives
from nnweave_cpu.kernels.epilogue import finish_tile, is_long
from nnweave_cpu.kernels.formula import Formula, Scope
from nnweave_cpu.kernels.kernel import Kernel, Writer
from nnweave_cpu.kernels.tile import MAX_UNROLL, Prefetch, Reduction, Repeats, multiply
from nnweave_cpu.views import Access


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
    """Bytes of the next panel to ask for at each step."""

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


@dataclass(frozen=True)
class Gemm(Kernel):
    """The space is `[..., rows, columns]`.

    If `packed`, each panel's weights lie together and are padded to whole vectors, as is the bias.
    """

    space: Shape
    activations: Access
    weights: Access
    bias: Access | None
    packed: bool
    reduction: Reduction
    tiling: Tiling
    formula: Formula
    excess: tuple[Access, Access] | None = None
    """The positions and weights of steps to repeat. Their last strides go from panel to panel."""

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
        return 2 * product(self.space) * self._steps * self.reduction.dot.group

    @property
    def cycles(self) -> Dim:
        vectors = product(self.space[:-1]) * ceil_div(self.space[-1], self.tiling.lanes)
        slowdown = 2 if self.tiling.heights[0] == 1 else 1
        return vectors * (self._steps * slowdown + self.formula.cost) // 2

    @property
    def _steps(self) -> Dim:
        return product(count for count, _ in self.reduction.loops)

    @property
    def _epilogue_lanes(self) -> int:
        """A long formula takes several vectors at once, which hide each other's delay."""
        together = self.tiling.vectors if is_long(self.formula) else 1
        return self.tiling.lanes * (4 if together > 2 else together)

    def emit(self, k: Writer) -> None:
        tiling = self.tiling
        *outer, rows, columns = k.sizes(self.space)
        root = Scope(k, self.formula, len(self.space), self._epilogue_lanes)
        panels = ceil_div(columns, tiling.panel) if tiling.by_panel else 1
        chunks = ceil_div(rows, tiling.chunk)
        with k.each_item([chunks, panels, *outer] if tiling.by_panel else [*outer, chunks]) as item:
            chunk, panel, *position = item if tiling.by_panel else (item[-1], 0, *item[:-1])
            scope, first = root.at_leading(position), chunk * tiling.chunk
            last = k.minimum(first + tiling.chunk, rows)
            left = panel * tiling.panel
            right = k.minimum(left + tiling.panel, columns) if tiling.by_panel else columns
            for column, counts in self._panels(k, left, right, columns):
                self._emit_panel(k, scope, position, first, last, column, counts)

    def _panels(
        self, k: Writer, left: Index, right: Index, columns: Index
    ) -> Iterator[tuple[Index, list[Index]]]:
        """Each panel's first column, and how many lanes of each of its vectors are in use."""
        lanes = self.tiling.lanes
        for column, count in k.strips(right, self.tiling.panel, left, extent=columns):
            if isinstance(count, int):
                yield column, [min(lanes, count - start) for start in range(0, count, lanes)]
            else:
                with k.loop(right, column, lanes) as start:
                    yield start, [k.minimum(right - start, lanes)]

    def _emit_panel(
        self,
        k: Writer,
        scope: Scope,
        position: Sequence[Index],
        first: Index,
        last: Index,
        column: Index,
        counts: list[Index],
    ) -> None:
        tiling, row_axis = self.tiling, len(position)
        weights = k.start(self.weights, [*position, 0, column])
        loaded = [tiling.lanes] * len(counts) if self.packed else counts
        place = [*position, 0, column // tiling.panel]
        repeats = Repeats(*(k.start(part, place) for part in self.excess)) if self.excess else None
        scope = scope.shift(row_axis + 1, column)
        start = first
        for height in tiling.heights:
            stop = last - (last - start) % height
            if (start < stop) is False:
                continue
            with k.loop(stop, start, height) as row:
                top = k.start(self.activations, [*position, row])
                rows = [k.advance(top, r, self.activations.strides[-2]) for r in range(height)]
                if not k.isa.fits(self.reduction.dot, height + 1, len(counts)):
                    primitives.vacate_registers(k)
                main = height == tiling.heights[0]
                sums = multiply(
                    k,
                    self.reduction,
                    rows,
                    weights,
                    loaded,
                    self._initial(k, [*position, 0, column], len(counts)),
                    unroll=MAX_UNROLL if k.isa.by_lane else 3 if main else 1,
                    prefetch=self._prefetch(k, weights, (row - first) // height) if main else None,
                    repeats=repeats,
                )
                finish_tile(k, scope.shift(row_axis, row), sums, counts)
            start = stop

    def _initial(self, k: Writer, position: Sequence[Index], vectors: int) -> list[Value]:
        lanes = self.tiling.lanes
        if self.bias is None:
            return [k.constant(0, self.reduction.dot.accumulator, lanes)] * vectors
        bias = k.start(self.bias, position)
        return [(bias + v * lanes).load(lanes) for v in range(vectors)]

    def _prefetch(self, k: Writer, weights: Pointer, tile: Index) -> Prefetch | None:
        """Each tile of a panel asks for its share of the next panel."""
        if not (step := self.tiling.prefetch):
            return None
        steps, stride = self._steps, self.reduction.weight_step
        assert isinstance(steps, int) and isinstance(stride, int)
        following = k.advance(weights, self.tiling.panel, self.weights.strides[-1])
        share = k.minimum(tile, (stride * weights.dtype.itemsize - 1) // step)
        return Prefetch(following.view(uint8) + share * (steps * step), step)
