"""An expression by itself, which also serves for every copy, fill and gather."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from nnweave.compiler.kernels import FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer

MAX_COPY_COST = 2
MIN_PASSED_ITEM = 512
"""Enough elements to hide dividing an item's number by sizes that are not known."""
MIN_PASSED_VECTORS = 4
"""A shorter line is mostly its last strip, which is cheaper where its length is known."""


@dataclass(frozen=True)
class Map(Kernel):
    """An item is `chunk` lines of the last axis or, if there is only one, `chunk` elements."""

    space: Shape
    expression: FusedExpression
    lanes: int
    chunk: Dim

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

    def generalized(self, passed: Callable[[Dim], Dim]) -> Self:
        """Models have many copies and fills of borders, and nearly all differ in their sizes."""
        item = product(self.space[-2:])
        has_small_items = len(self.space) > 2 and isinstance(item, int) and item < MIN_PASSED_ITEM
        if self.expression.cost > MAX_COPY_COST or has_small_items:
            return self
        *leading, width = self.space
        is_short = isinstance(width, int) and (width < MIN_PASSED_VECTORS * self.lanes)
        is_scattered = any(strides[-1] not in (0, 1) for strides in self.expression.strides)
        space = (*map(passed, leading), width if is_short or is_scattered else passed(width))
        expression = self.expression.generalized(len(leading), passed)
        return replace(self, space=space, expression=expression, chunk=passed(self.chunk))

    def emit(self, k: Writer) -> None:
        space, axis, last = k.sizes(self.space), self._chunked_axis, len(self.space) - 1
        root = Scope(k, self.expression, len(space), self.lanes)
        length = k.size(self.chunk)
        with k.each_item([*space[:axis], ceil_div(space[axis], length)]) as (*leading, chunk):
            start = chunk * length
            stop = k.minimum(start + length, space[axis])
            scope = root.at_leading(leading)
            if axis == last:
                for index, count in k.strips(stop, self.lanes, start=start, extent=space[last]):
                    scope.at(last, index, count).finish()
            else:
                with k.loop(stop, start=start) as row:
                    line = scope.at(axis, row)
                    for index, count in k.strips(space[last], self.lanes):
                        line.at(last, index, count).finish()
