"""Winograd's float convolution, with the products at each point in int16, or crossed."""

from nnweave.compiler import Access, round_up
from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import Dim, float32
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.rounding import RowRounding
from nnweave_cpu.kernels.tile import Sums, crossed_place
from nnweave_cpu.kernels.winograd import Winograd
from nnweave_cpu.kernels.writer import Writer


@dataclass(frozen=True, kw_only=True)
class RoundedWinograd(Winograd):
    """A row is one tile's channels at one point. One that is unfit fails the tile's check."""

    rounding: RowRounding
    column_scales: Access
    """The weights' scales, by panel, point and channel."""
    corrections: Access | None
    """As `CrossedGemm.corrections`, by panel, point and channel, if the products are crossed."""
    filter: Access | None
    """For tiles that fail their check, if `weights` are rounded: floats by panel, tap and depth."""

    @property
    def name(self) -> str:
        return super().name + " crossed" * self.dot.crosses

    @property
    def local_bytes(self) -> Dim:
        """With room for the block's scales, and for one tile in floats."""
        floats = self.blocking.block * self._scales_of_tile + self.blocking.points * self._line
        return super().local_bytes + floats * float32.itemsize

    @property
    def _row(self) -> int:
        return self.rounding.room if self.corrections else super()._row

    @property
    def _scales_of_tile(self) -> int:
        return round_up(self.blocking.points, self.lanes)

    @property
    def _line(self) -> int:
        return round_up(self.depth, self.lanes) | self.lanes

    def _scales(self, k: Writer, tile: Index) -> Pointer:
        first: Pointer = k.local + k.size(super().local_bytes)
        return first.view(float32) + tile * self._scales_of_tile

    def _spread_tile(self, k: Writer, source: Pointer, spread: Pointer, tile: Index) -> None:
        floats = self._scales(k, self.blocking.block)
        self._transform_tile(k, source, floats, self._line, self.lanes)
        target = spread + tile * self._row, self._spread_plane
        points = self.blocking.points
        self.rounding.round(k, points, (floats, self._line), target, self._scales(k, tile))

    def _initial(self, k: Writer, panel: Index, point: Index) -> list[Register]:
        if self.corrections:
            return self._by_column(k, self.corrections, panel, point)
        return super()._initial(k, panel, point)

    def _products(
        self, k: Writer, sums: Sums, top: Pointer, panel: Index, point: Index, tile: Index
    ) -> Sums:
        across = self._by_column(k, self.column_scales, panel, point)
        down = self._scales(k, tile) + point

        def rescaled(r: int, totals: list[Register]) -> list[Register]:
            if self.corrections:
                own = (top + (r * self._row + self.depth)).view(self.dot.accumulator)[0]
                totals = [total - own for total in totals]
            scale = down[r * self._scales_of_tile]
            return [x.astype(float32) * y * scale for x, y in zip(totals, across, strict=True)]

        return [rescaled(r, totals) for r, totals in enumerate(sums)]

    def _by_column(self, k: Writer, numbers: Access, panel: Index, point: Index) -> list[Register]:
        first = k.start(numbers) + (panel * self.blocking.points + point) * self._panel
        return [(first + v * self.lanes).load(self.lanes) for v in range(self.blocking.vectors)]

    def _weight(self, k: Writer, channel: Index, point: Index, depth: Index) -> Register:
        blocking, lanes, panel = self.blocking, self.lanes, self._panel
        if self.filter:
            length = blocking.down.taps * blocking.across.taps * self.depth
            first = self._column(k, self.filter, channel, length)
            return (first + (point * self.depth + depth) * panel).load(lanes)
        level = super()._weight(k, channel, point, crossed_place(k.as_register(depth), self.depth))
        scales = self._column(k, self.column_scales, channel, blocking.points)
        return level * (scales + point * panel).load(lanes) * k.start(self.rounding.factors)[depth]
