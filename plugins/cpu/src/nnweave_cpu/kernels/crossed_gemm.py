"""A product in which the adders do a third of the multipliers' work.

By Winograd's identity, `a * u + b * v = (a + v) * (b + u) - a * b - u * v`. The last two terms
belong to one row and to one column, so they are summed only once. The additions lose no digits
provided that activations and weights are alike in size, so both are scaled to a mean square near 1.
In int16 the identity is exact, provided that the additions do not overflow.
"""

from collections.abc import Callable, Sequence

from nnweave.compiler import Access, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.ir import Dim, float32
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.gemm import Panel
from nnweave_cpu.kernels.rounded_gemm import RoundedGemm
from nnweave_cpu.kernels.rounding import RowRounding
from nnweave_cpu.kernels.tile import Sums
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives


@dataclass(frozen=True)
class CrossedRounding(RowRounding):
    """After a row comes its excess."""

    @property
    def room(self) -> int:
        """An odd number of vectors, so that a tile's rows do not share cache sets."""
        width = self.lanes * self.dot.group
        return round_up(max(self.depth + self.lanes, 3 * width), width) | width

    def complete(self, k: Writer, rows: Index, first: Pointer, stride: Dim) -> None:
        with k.loop(rows) as number:
            row = k.advance(first, number, stride)
            (row + self.depth).view(self.dot.accumulator).store(
                excess(k, self.dot, row, self.depth)
            )


def excess(k: Writer, dot: Dot, row: Pointer, depth: int) -> Register:
    """The product of a row's first third with its second. It may read a vector past those."""
    lanes = k.isa.lanes
    third, width = depth // dot.group // 3 * dot.group, lanes * dot.group
    total = k.variable(k.constant(0, dot.accumulator, lanes))
    for place, count in k.strips(third, width):
        a, b = ((row + place + n).load(width) for n in (0, third))
        added = primitives.dot(total.value, a, b, may_saturate=False)
        total.value = k.select(k.first_lanes(count // dot.group, lanes), added, total.value)
    return numeric.across(total.value, Register.__add__)


@dataclass(frozen=True, kw_only=True)
class CrossedGemm(RoundedGemm):
    corrections: Access
    """For each column, minus the sum of its crossed pairs' products."""

    @property
    def name(self) -> str:
        return f"{super().name} crossed"

    def sums(
        self, k: Writer, panel: Panel, row: Index, multiplied: Callable[[Sequence[Register]], Sums]
    ) -> Sums:
        sums = multiplied(self.by_column(k, panel, self.corrections))
        across, biases = self.by_column(k, panel, self.column_scales), self.biases(k, panel)
        down = k.start(self.row_scales, [*panel.line, row])
        pairs = k.start(self.activations, [*panel.line, row]) + self.rounding.depth

        def rescaled(r: int) -> list[Register]:
            scale, excess = (
                down[r],
                (pairs + r * self.rounding.room).view(self.corrections.dtype)[0],
            )
            return [
                numeric.muladd((total - excess).astype(float32) * factor, scale, bias)
                for total, factor, bias in zip(sums[r], across, biases, strict=True)
            ]

        return [rescaled(r) for r in range(len(sums))]
