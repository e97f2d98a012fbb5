"""Products with weights that stay packed in panels, and look-ups of their rows."""

import math

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, may_hold
from nnweave.compiler.kernels import (
    FusedExpression,
    Kernel,
    PanelLayout,
    Scope,
)
from nnweave.ir import Dim, Shape, ceil_div, float32, product
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.panel_operand import OperandLayout
from nnweave_cpu.kernels.panel_source import PanelSource, UnpackedScales, UnpackedWeights
from nnweave_cpu.kernels.panel_tile import PanelTile
from nnweave_cpu.kernels.writer import Writer

_BYTES_PER_CYCLE = 8
"""What one core gets from memory."""


@dataclass(frozen=True, kw_only=True)
class PanelProduct(Kernel):
    """The space is `[..., channels]`. An item is one panel, for a chunk of the rows.

    A panel comes from memory once for each chunk, and stays in the cache for its further tiles.
    """

    space: Shape
    activations: Access
    operand: OperandLayout
    weights: Access
    layout: PanelLayout
    dot: Dot | None
    heights: tuple[int, ...]
    """Rows per tile, rising. The lowest that covers the rest is used, and may read spare rows."""
    chunk: int
    epilogue: FusedExpression

    @property
    def name(self) -> str:
        activations = "int8" if self.dot else "float32"
        return f"packed gemm {self.heights[-1]}x{self.layout.width} {self.layout} by {activations}"

    @property
    def items(self) -> Dim:
        chunks = ceil_div(product(self.space[:-1]), self.chunk)
        return chunks * ceil_div(self.space[-1], self.layout.width)

    @property
    def flops(self) -> Dim:
        return 2 * product(self.space) * self.layout.depth

    @property
    def cycles(self) -> Dim:
        fetching = self.items * self.layout.panel_bytes // _BYTES_PER_CYCLE
        return fetching + self.flops // (self.layout.width * (6 if self.dot else 2))

    @property
    def local_bytes(self) -> Dim:
        return self._shared_source.local_bytes(self.layout)

    @property
    def _shared_source(self) -> type[PanelSource]:
        """Where the tallest tiles read their weights. An item may have many of them."""
        rows = product(self.space[:-1])
        if isinstance(rows, int) and rows <= self.heights[-1]:
            return PanelSource
        if self.dot:
            return UnpackedScales if self.layout.factor_bits else PanelSource
        return PanelSource if self.layout.floats else UnpackedWeights

    def emit(self, k: Writer) -> None:
        layout, tallest, (*leading, channels) = self.layout, self.heights[-1], k.sizes(self.space)
        rows = math.prod(leading)
        results = k.stack_array(float32, tallest * layout.width)
        root = Scope(k, self.epilogue, len(self.space), layout.width)
        extents = [ceil_div(rows, self.chunk), ceil_div(channels, layout.width)]
        with k.each_item(extents) as (chunk, number):
            panel = k.start(self.weights) + number * layout.panel_bytes
            top = chunk * self.chunk
            bottom = k.minimum(top + self.chunk, rows)
            packed, shared = PanelSource(k, layout, panel), self._shared_source(k, layout, panel)
            with k.when(bottom - top > (0, *self.heights)[-2]):
                shared.unpack()
            with k.loop(bottom, start=top, step=tallest) as row:
                first = k.start(self.activations) + row * self.operand.row_bytes
                count = k.minimum(bottom - row, tallest)
                for lower, height in zip((0, *self.heights), self.heights, strict=False):
                    if may_hold(fits := (count > lower) & (count <= height)):
                        with k.when(fits):
                            source = shared if height == tallest else packed
                            PanelTile(source, self.operand, self.dot, height).multiply(
                                first, results
                            )
                self._finish(k, root, results, row, count, number * layout.width)

    def _finish(
        self, k: Writer, root: Scope, results: Pointer, top: Index, rows: Index, channel: Index
    ) -> None:
        width, (*leading, channels) = self.layout.width, k.sizes(self.space)
        is_whole = isinstance(channels, int) and channels % width == 0
        count = width if is_whole else k.minimum(channels - channel, width)
        columns = root.at(len(leading), channel, count)
        with k.loop(rows) as row:
            scope = columns.at_leading(k.position(top + row, leading))
            scope.finish((results + row * width).load(width))
