"""An expression that reads one tensor across its lines, a square at a time through registers."""

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.compiler.kernels import FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.epilogue import finish_rows, finish_tile
from nnweave_cpu.kernels.writer import Writer

BLOCK = 64
"""An item has so many rows and columns, whose cache lines stay near until they are used up."""


@dataclass(frozen=True)
class Transpose(Kernel):
    """The space is `[..., rows, columns]`. In `source`, neighbouring rows lie side by side."""

    space: Shape
    source: Access
    lanes: int
    expression: FusedExpression

    @property
    def items(self) -> Dim:
        *leading, rows, columns = self.space
        return product(leading) * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK)

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (self.expression.cost + 8) // (2 * self.lanes)

    def emit(self, k: Writer) -> None:
        *outer, rows, columns = k.sizes(self.space)
        lanes = self.lanes
        root = Scope(k, self.expression, len(self.space), lanes)
        with k.each_item([*outer, ceil_div(rows, BLOCK), ceil_div(columns, BLOCK)]) as item:
            *position, row_block, column_block = item
            top, left = row_block * BLOCK, column_block * BLOCK
            bottom, right = k.minimum(top + BLOCK, rows), k.minimum(left + BLOCK, columns)
            scope = root.at_leading(position)
            for row, height in k.strips(bottom, lanes, start=top, extent=rows):
                for column, width in k.strips(right, lanes, start=left, extent=columns):
                    first = k.start(self.source, [*position, row, column])
                    tile = [[line] for line in self._square(k, first, height, width)]
                    corner = scope.shift(len(outer), row).shift(len(outer) + 1, column)
                    if isinstance(height, int):
                        finish_tile(k, corner, tile[:height], [width])
                    else:
                        finish_rows(k, corner, tile, [width], height)

    def _square(self, k: Writer, first: Pointer, height: Index, width: Index) -> list[Register]:
        """The rows of the square at `first`. Columns past `width` repeat the last one."""
        stride = self.source.strides[-1]
        starts = (k.advance(first, k.minimum(n, width - 1), stride) for n in range(self.lanes))
        return numeric.transposed([start.load(self.lanes, height) for start in starts])
