"""Rows of a table that stays packed in panels."""

from typing import Any

from nnweave.compiler.kernels.expression import checked_index
from nnweave.compiler.kernels.kernel import Kernel
from nnweave.compiler.kernels.panels import QUAD, PanelLayout, PanelReader
from nnweave.compiler.views import Access
from nnweave.ir import Dim, Shape, product
from nnweave.ir.types import int64
from nnweave.lazy import dataclass


@dataclass(frozen=True, kw_only=True)
class PanelLookUp(Kernel):
    """The space is `[..., depth]`, and an item is one index."""

    space: Shape
    indices: Access
    table: Access
    layout: PanelLayout
    rows: int
    result: Access
    converts_halves: bool
    lanes: int
    """For a table of floats in panels of one row, which are read along the depth."""

    @property
    def name(self) -> str:
        return f"look up {self.layout}"

    @property
    def items(self) -> Dim:
        return product(self.space[:-1])

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (1 if self.layout.width == 1 else 4)

    def emit(self, k: Any) -> None:
        layout, (*leading, depth) = self.layout, k.sizes(self.space)
        with k.each_item(leading) as position:
            index = checked_index(k, k.start(self.indices, position)[0].astype(int64), self.rows)
            panel = k.start(self.table) + index // layout.width * layout.panel_bytes
            channel = (index % layout.width).astype(k.index_dtype)
            row = k.start(self.result, position)
            stride = k.size(self.result.strides[-1])
            if layout.floats and layout.width == 1:
                reader = PanelReader(layout, self.lanes, self.converts_halves)
                for start, count in k.strips(depth, self.lanes):
                    weights = reader.floats(panel, layout.floats, start)
                    (row + start * stride).store(weights, count, stride)
                return
            for run in PanelReader(layout, 1, self.converts_halves).runs(panel):
                scaling = run.parameters(channel)
                with k.loop(layout.run // QUAD) as quad:
                    start = run.number * layout.run + quad * QUAD
                    for step, weight in enumerate(run.weights(channel, quad, scaling)):
                        with k.when(depth == layout.depth or start + step < depth):
                            (row + (start + step) * stride).store(weight)
