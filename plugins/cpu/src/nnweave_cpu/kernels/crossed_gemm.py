"""A product in which the adders do a quarter of the multipliers' work.

By Winograd's identity, `a * u + b * v = (a + v) * (b + u) - a * b - u * v`. The last two terms
belong to one row and to one column, so they are summed only once. The additions lose no digits
provided that activations and weights are alike in size, so both are scaled to a mean square near 1.
In int16 the identity is exact, provided that the additions do not overflow.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from nnweave.compiler import Access, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.ir import DType, float32, int32
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.gemm import Panel
from nnweave_cpu.kernels.rounded_gemm import RoundedGemm
from nnweave_cpu.kernels.rounding import RowRounding
from nnweave_cpu.kernels.tile import CROSSED_TURN, Sums
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives

_CHAINS = 4
MAX_CROSSED_WEIGHT = 2**13
"""In int16. Activations get the rest of the range."""


@dataclass(frozen=True)
class RowBalancing(RowRounding):
    """A scaled row stays in float32. After it comes the sum of its crossed pairs' products."""

    @property
    def dtype(self) -> DType:
        return float32

    @property
    def norm(self) -> float:
        return math.sqrt(self.depth)

    @property
    def room(self) -> int:
        """An odd number of vectors, so that a tile's rows do not share cache sets."""
        return round_up(self.depth + self.lanes, self.lanes) | self.lanes

    def write(self, k: Writer, row: Pointer, inverse: Register, target: Pointer) -> None:
        lanes = self.lanes
        sums = [k.variable(inverse.like(0)) for _ in range(_CHAINS)]
        for place, vectors in self.vectors(k, row, _CHAINS):
            for v, unscaled in enumerate(vectors):
                x = unscaled * inverse
                (target + place + v * lanes).store(x)
                neighbours = x.shuffle([lane ^ 1 for lane in range(lanes)])
                sums[v].value = numeric.muladd(x, neighbours, sums[v].value)
        target[self.depth] = _of_crossed_steps(reduce(Register.__add__, (x.value for x in sums)))


@dataclass(frozen=True)
class CrossedRounding(RowRounding):
    """After a row in int16 comes the sum of its crossed pairs' products, as an int32."""

    @property
    def norm(self) -> float:
        return super().norm - MAX_CROSSED_WEIGHT

    @property
    def room(self) -> int:
        return round_up(self.depth + self.lanes, 2 * self.lanes) | 2 * self.lanes

    def write(self, k: Writer, row: Pointer, inverse: Register, target: Pointer) -> None:
        total = k.variable(k.constant(0, int32, self.lanes))
        for place, levels in self.levels(k, row, inverse):
            (target + place).store(levels)
            x = levels.resized(2 * self.lanes)
            neighbours = x.shuffle([lane ^ 2 for lane in range(x.lanes)])
            total.value = primitives.dot(total.value, x, neighbours, may_saturate=False)
        (target + self.depth).view(int32).store(_of_crossed_steps(total.value))


def _of_crossed_steps(by_step: Register) -> Register:
    return numeric.across(by_step.shuffle(range(0, by_step.lanes, CROSSED_TURN)), Register.__add__)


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

    def weight_at(self, first: Pointer, depth: Index, lane: Index) -> Register:
        if first.dtype != float32:
            return super().weight_at(first, depth, lane)
        return (first + depth * self.tiling.panel + lane).load(self.tiling.lanes)
