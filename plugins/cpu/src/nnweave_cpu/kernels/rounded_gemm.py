"""A float product that is computed on scaled rows, in int16 or float16."""

from collections.abc import Callable, Sequence

from nnweave.compiler import Access, Local, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.compiler.kernels import Scope
from nnweave.ir import Dim, bool_, float32, int32, minimum, uint8
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.epilogue import finish_tile
from nnweave_cpu.kernels.gemm import Gemm, Panel, Span
from nnweave_cpu.kernels.rounding import RowRounding
from nnweave_cpu.kernels.tile import Sums
from nnweave_cpu.kernels.writer import Writer

OWN_ROWS, OWN_SCALES = Local(-1), Local(-2)
"""Thread-local places for the rows and scales of an item that rounds its own rows."""


@dataclass(frozen=True, kw_only=True)
class RoundedGemm(Gemm):
    """`activations` are the rounded rows of `floats`. The bias stays a float."""

    floats: Access
    rounding: RowRounding
    row_scales: Access
    column_scales: Access

    @property
    def local_bytes(self) -> Dim:
        if self.activations.address != OWN_ROWS:
            return 0
        row_bytes = self.rounding.room * self.rounding.dtype.itemsize
        return self._own_rows * (row_bytes + float32.itemsize)

    @property
    def _own_rows(self) -> Dim:
        return round_up(minimum(self.space[-2], self.tiling.chunk), 32)

    def emit_item(
        self, k: Writer, scope: Scope, line: Sequence[Index], rows: Span, columns: Span
    ) -> None:
        top, bottom = rows
        if self.activations.address == OWN_ROWS:
            self._round_rows(k, line, top, bottom)
        super().emit_item(k, scope, line, rows, columns)
        lanes, scales = self.tiling.lanes, k.start(self.row_scales, line)
        unfit = k.variable(k.constant(False, bool_, lanes))
        for row, count in k.strips(bottom - top, lanes):
            unfit.value |= (scales + top + row).load(lanes, count).is_nan()
        with k.when(numeric.any_lane(unfit.value)), k.loop(bottom, start=top) as row:  # noqa: SIM117
            with k.when(scales[row].is_nan()):
                self._redo_in_floats(k, scope.shift(len(line), row), [*line, row], columns)

    def _round_rows(self, k: Writer, line: Sequence[Index], top: Index, bottom: Index) -> None:
        room, scales = self.rounding.room, k.local.view(float32)
        most = round_up(k.minimum(k.size(self.space[-2]), self.tiling.chunk), 32)
        rounded = (scales + most).view(self.rounding.dtype)
        source = k.start(self.floats, [*line, top]), self.floats.strides[-2]
        self.rounding.round(k, bottom - top, source, (rounded, room), scales)
        k.places[OWN_SCALES] = (scales + -top).view(uint8)
        k.places[OWN_ROWS] = (rounded + top * -room).view(uint8)

    def sums(
        self, k: Writer, panel: Panel, row: Index, multiplied: Callable[[Sequence[Register]], Sums]
    ) -> Sums:
        lanes = self.tiling.lanes
        sums = multiplied(
            [k.constant(0, self.reduction.dot.accumulator, lanes)] * len(panel.counts)
        )
        across, biases = self.by_column(k, panel, self.column_scales), self.biases(k, panel)
        down = k.start(self.row_scales, [*panel.line, row])

        def rescaled(totals: Sequence[Register], scale: Register) -> list[Register]:
            return [
                numeric.muladd(total.astype(float32) * factor, scale, bias)
                for total, factor, bias in zip(totals, across, biases, strict=True)
            ]

        return [rescaled(totals, down[r]) for r, totals in enumerate(sums)]

    def _redo_in_floats(
        self, k: Writer, scope: Scope, position: Sequence[Index], columns: Span
    ) -> None:
        """Overwrite one row's results. No weight is rounded to 0, so infinities keep their sign."""
        assert self.bias
        rounding, lanes, panel = self.rounding, self.tiling.lanes, self.tiling.panel
        left, right = columns
        for column, count in k.strips(right, lanes, start=left, extent=k.size(self.space[-1])):
            lane = column % panel
            weights = k.start(self.weights) + (column - lane) * rounding.depth
            scales = (k.start(self.column_scales) + column).load(lanes)
            total = k.variable((k.start(self.bias) + column).load(lanes))
            with rounding.each_run(k, k.start(self.floats, position)) as (floats, first):  # noqa: SIM117
                with k.loop(rounding.run) as n:
                    factor = k.start(rounding.factors)[first + n]
                    weight = self.weight_at(weights, first + n, lane) * scales * factor
                    total.value = numeric.muladd(weight, floats[n], total.value)
            finish_tile(k, scope.shift(len(position), column), [[total.value]], [count])

    def weight_at(self, first: Pointer, depth: Index, lane: Index) -> Register:
        """A vector of the panel that starts at `first`, as floats."""
        depth, tiling = first.k.as_register(depth), self.tiling
        if first.dtype.kind == "f":
            return (first + depth * tiling.panel + lane).load(tiling.lanes).astype(float32)
        pairs = (first + (depth & -2) * tiling.panel + 2 * lane).view(int32).load(tiling.lanes)
        return (pairs << ((~depth & 1) * 16).astype(int32) >> 16).astype(float32)
