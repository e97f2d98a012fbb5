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

    @property
    def name(self) -> str:
        return f"look up {self.layout}"

    @property
    def items(self) -> Dim:
        return product(self.space[:-1])

    @property
    def cycles(self) -> Dim:
        return 4 * product(self.space)

    def emit(self, k: Any) -> None:
        layout, (*leading, depth) = self.layout, k.sizes(self.space)
        with k.each_item(leading) as position:
            index = checked_index(k, k.start(self.indices, position)[0].astype(int64), self.rows)
            index = index.astype(k.index_dtype)
            panel = k.start(self.table) + index // layout.width * layout.panel_bytes
            channel, row = index % layout.width, k.start(self.result, position)
            for run in PanelReader(layout, 1, self.converts_halves).runs(panel):
                parameters = run.parameters(channel)
                with k.loop(layout.run // QUAD) as quad:
                    start = run.number * layout.run + quad * QUAD
                    for step, weight in enumerate(run.weights(channel, quad, parameters)):
                        with k.when(depth == layout.depth or start + step < depth):
                            k.advance(row, start + step, self.result.strides[-1]).store(weight)
