"""An expression by itself, which also serves for every copy, fill and gather."""

from nnweave.compiler.kernels import FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer


@dataclass(frozen=True)
class Map(Kernel):
    """An item is `chunk` lines of the last axis or, if there is only one, `chunk` elements."""

    space: Shape
    expression: FusedExpression
    lanes: int
    chunk: int

    @property
    def _chunked_axis(self) -> int:
        return max(len(self.space) - 2, 0)

    @property
    def items(self) -> Dim:
        axis = self._chunked_axis
        return product(self.space[:axis]) * ceil_div(self.space[axis], self.chunk)

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (self.expression.cost + 1) // (2 * self.lanes)

    def emit(self, k: Writer) -> None:
        space, axis, last = k.sizes(self.space), self._chunked_axis, len(self.space) - 1
        root = Scope(k, self.expression, len(space), self.lanes)
        chunks = ceil_div(space[axis], self.chunk)
        with k.each_item([*space[:axis], chunks]) as (*leading, chunk):
            start = chunk * self.chunk
            stop = k.minimum(start + self.chunk, space[axis])
            scope = root.at_leading(leading)
            if axis == last:
                for index, count in k.strips(stop, self.lanes, start=start, extent=space[last]):
                    scope.at(last, index, count).finish()
            else:
                with k.loop(stop, start=start) as row:
                    line = scope.at(axis, row)
                    for index, count in k.strips(space[last], self.lanes):
                        line.at(last, index, count).finish()
