"""A formula by itself, which also serves for every copy, fill and gather."""

from collections.abc import Callable
from dataclasses import dataclass

from nnweave.ir import Dim, Shape
from nnweave.ir.dims import ceil_div, product
from nnweave_cpu.isa import Isa
from nnweave_cpu.kernels.formula import Formula, Scope
from nnweave_cpu.kernels.kernel import Kernel, Writer
from nnweave_cpu.views import merge_axes, moved_last

LONG_FORMULA = 20
"""From here, two vectors at a time hide each other's delay."""
ITEM_ELEMENTS = 2048
"""Enough work to hide the divisions that turn an item's number into a position."""


@dataclass(frozen=True)
class Map(Kernel):
    """An item is `chunk` lines of the last axis or, if there is only one, `chunk` elements."""

    space: Shape
    formula: Formula
    lanes: int
    chunk: int

    @staticmethod
    def over(space: Shape, formula: Formula, isa: Isa, estimate: Callable[[Dim], int]) -> "Map":
        space, strides = merge_axes(space, formula.strides, keep_one=True)
        widest = max(step.dtype.itemsize for step in formula.steps)
        lanes = max(isa.lanes * 4 // widest, isa.lanes)

        def cost_per_element(axis: int) -> float:
            scattered = sum(tensor[axis] not in (0, 1) for tensor in strides)
            return scattered + (formula.cost + 2) / min(lanes, estimate(space[axis]))

        along = min(reversed(range(len(space))), key=cost_per_element)
        space = moved_last(space, along)
        formula = formula.with_strides([moved_last(tensor, along) for tensor in strides])
        lanes *= 2 if formula.cost > LONG_FORMULA else 1
        while isinstance(space[-1], int) and lanes >= 2 * space[-1]:
            lanes //= 2
        chunk = ITEM_ELEMENTS if len(space) == 1 else ceil_div(ITEM_ELEMENTS, estimate(space[-1]))
        return Map(space, formula, lanes, chunk)

    @property
    def _chunked_axis(self) -> int:
        return max(len(self.space) - 2, 0)

    @property
    def items(self) -> Dim:
        axis = self._chunked_axis
        return product(self.space[:axis]) * ceil_div(self.space[axis], self.chunk)

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (self.formula.cost + 1) // (2 * self.lanes)

    def emit(self, k: Writer) -> None:
        space, axis, last = k.sizes(self.space), self._chunked_axis, len(self.space) - 1
        root = Scope(k, self.formula, len(space), self.lanes)
        chunks = ceil_div(space[axis], self.chunk)
        with k.each_item([*space[:axis], chunks]) as (*leading, chunk):
            start = chunk * self.chunk
            stop = k.minimum(start + self.chunk, space[axis])
            scope = root.at_leading(leading)
            if axis == last:
                for index, count in k.strips(stop, self.lanes, start, extent=space[last]):
                    scope.at(last, index, count).finish()
            else:
                with k.loop(stop, start) as row:
                    line = scope.at(axis, row)
                    for index, count in k.strips(space[last], self.lanes):
                        line.at(last, index, count).finish()
