"""Winograd's float convolution, with the products at each point in int16."""

from nnweave.compiler import Access, round_up
from nnweave.compiler.dsl import Index, Pointer
from nnweave.ir import Dim, float32
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.rounding import RowRounding
from nnweave_cpu.kernels.tile import Sums
from nnweave_cpu.kernels.winograd import Winograd
from nnweave_cpu.kernels.writer import Writer


@dataclass(frozen=True, kw_only=True)
class RoundedWinograd(Winograd):
    """A row is one tile's channels at one point. One that is unfit fails the tile's check."""

    rounding: RowRounding
    column_scales: Access
    """By panel, point and channel."""
    filter: Access
    """In floats, by panel, tap and depth. Only tiles that fail their check read it."""

    @property
    def local_bytes(self) -> Dim:
        """It adds the block's scales, and one tile in floats."""
        floats = self.blocking.block * self._scales_of_tile + self.blocking.points * self._line
        return super().local_bytes + floats * float32.itemsize

    @property
    def _scales_of_tile(self) -> int:
        return round_up(self.blocking.points, self.lanes)

    @property
    def _line(self) -> int:
        return round_up(self.depth, self.lanes) | self.lanes

    def _scales(self, k: Writer, tile: Index) -> Pointer:
        return (k.local + k.size(super().local_bytes)).view(float32) + tile * self._scales_of_tile

    def _spread_tile(self, k: Writer, source: Pointer, spread: Pointer, tile: Index) -> None:
        floats = self._scales(k, self.blocking.block)
        self._transform_tile(k, source, floats, self._line, self.lanes)
        target = spread + tile * self._row, self._spread_plane
        points = self.blocking.points
        self.rounding.round(k, points, (floats, self._line), target, self._scales(k, tile))

    def _products(self, k: Writer, sums: Sums, panel: Index, point: Index, tile: Index) -> Sums:
        lanes = self.lanes
        scales = k.start(self.column_scales) + (panel * self.blocking.points + point) * self._panel
        across = [(scales + v * lanes).load(lanes) for v in range(self.blocking.vectors)]
        first = self._scales(k, tile) + point
        down = (first[r * self._scales_of_tile] for r in range(len(sums)))
        return [
            [total.astype(float32) * x * y for total, x in zip(row, across, strict=True)]
            for row, y in zip(sums, down, strict=True)
        ]

    def _filter(self, k: Writer, first_channel: Index) -> Pointer:
        taps = self.blocking.down.taps * self.blocking.across.taps
        return k.start(self.filter) + first_channel * (taps * self.depth)
