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
from nnweave_cpu.kernels.tile import Sums, crossed_place
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives


@dataclass(frozen=True)
class CrossedRounding(RowRounding):
    """Stores each row's `row_correction` after the row."""

    @property
    def room(self) -> int:
        """An odd number of vectors, so that a tile's rows do not share cache sets."""
        width = self.lanes * self.dot.group
        return round_up(self.depth + width, width) | width

    def complete(self, k: Writer, rows: Index, first: Pointer, stride: Dim) -> None:
        depth = self.depth + k.size(self.more)
        with k.loop(rows) as number:
            row = k.advance(first, number, stride)
            (row + depth).view(self.dot.accumulator).store(row_correction(k, self.dot, row, depth))


def row_correction(k: Writer, dot: Dot, row: Pointer, depth: Index) -> Register:
    """The sum of `a * b` over a row's crossed steps. It may read a vector past the row."""
    lanes = k.isa.lanes
    total, following = k.variable(k.constant(0, dot.accumulator, lanes)), [*range(1, lanes), 0]
    for step, count in k.strips(depth // dot.group // 3 * 3, lanes // 3 * 3):
        x = (row + step * dot.group).load(lanes * dot.group)
        y = x.view(dot.accumulator).shuffle(following).view(dot.activation)
        added = primitives.dot(total.value, x, y, may_saturate=False)
        is_whole = isinstance(count, int) and count == lanes // 3 * 3
        total.value = (
            added if is_whole else k.select(k.first_lanes(count, lanes), added, total.value)
        )
    firsts = [*range(0, lanes - 2, 3)]
    padded = firsts + [lanes] * (lanes // 2 - len(firsts))
    return numeric.across(total.value.shuffle(padded), Register.__add__)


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
            scale = down[r]
            own = (pairs + r * self.rounding.room).view(self.corrections.dtype)[0]
            return [
                numeric.muladd((total - own).astype(float32) * factor, scale, bias)
                for total, factor, bias in zip(sums[r], across, biases, strict=True)
            ]

        return [rescaled(r) for r in range(len(sums))]

    def weight_at(self, first: Pointer, depth: Index, lane: Index) -> Register:
        depth, group = first.k.as_register(depth), self.reduction.dot.group
        place = crossed_place(depth // group, self.rounding.depth // group)
        return super().weight_at(first, place * group + depth % group, lane)
