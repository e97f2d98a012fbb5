"""What attention's kernels share: the operands, each query's running softmax, and its end.

A row is one query of one head. The rows of a matrix share their keys, and count the heads fastest.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, mathlib, numeric
from nnweave.compiler.kernels import AttentionOperands, Kernel, Number, Scope
from nnweave.compiler.rules import IfUndefined
from nnweave.ir import MAX_EXTENT, Dim, float32, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer

LOWEST = float(np.finfo(float32).min)
"""A top score starts here, since minus infinity less itself would be NaN."""


@dataclass(frozen=True)
class Operands(AttentionOperands):
    """The operands, with the attributes of the `FusedAttention`."""

    scale: Number
    beta: float
    before: int | None
    after: int | None
    if_undefined: IfUndefined

    @property
    def rows(self) -> Dim:
        return self.share * self.queries

    def count_rows(self, k: Writer) -> Index:
        return k.size(self.share) * k.size(self.queries)

    def place(self, k: Writer, matrix: Sequence[Index], row: Index) -> list[Index]:
        query, head = k.position(row, k.sizes([self.queries, self.share]))
        return [*matrix, head, query]

    def window(self, k: Writer, place: Sequence[Index]) -> tuple[Index, Index]:
        """The first key that a row sees, and the one after its last."""
        keys = k.size(self.keys)
        if self.positions is None:
            return 0, keys
        position = numeric.clamp(k.start(self.positions, place)[0], -4 * MAX_EXTENT, 4 * MAX_EXTENT)
        first = 0 if self.before is None else numeric.clamp(position - self.before, 0, keys)
        stop = keys if self.after is None else numeric.clamp(position + self.after + 1, 0, keys)
        return first, stop

    def scope(self, k: Writer, lanes: int) -> Scope:
        return Scope(k, self.scores, len(self.matrices) + 3, lanes)

    def weight(self, score: Register, top: Register) -> Register:
        return mathlib.softmax_weight(score - top, self.beta)


@dataclass(frozen=True)
class Tally:
    """The layout of a row's softmax so far: weighted values, their weights, and the top score.

    The weights are relative to the top, and are summed in `lanes` lanes.
    """

    width: Dim
    """The width of the values, rounded up to whole vectors."""
    lanes: int

    @property
    def extra(self) -> int:
        """The floats that follow the values."""
        return self.lanes + max(self.lanes, 2)

    def weights(self, k: Writer, tally: Pointer) -> Pointer:
        return tally + k.size(self.width)

    def top(self, k: Writer, tally: Pointer) -> Pointer:
        return self.weights(k, tally) + self.lanes

    def decay(self, k: Writer, tally: Pointer) -> Pointer:
        """Holds the top before a tile, and then the factor that older sums owe to the new one."""
        return self.top(k, tally) + 1

    def clear(self, k: Writer, tally: Pointer) -> None:
        with k.loop(k.size(self.width) + self.extra, step=self.lanes) as index:
            (tally + index).store(k.constant(0, float32, self.lanes))
        self.top(k, tally)[0] = LOWEST

    def absorb(self, k: Writer, of: Operands, tally: Pointer, other: Pointer) -> None:
        """Add the same row's tally over other keys."""
        tops = self.top(k, tally)[0], self.top(k, other)[0]
        top = self.top(k, tally)[0] = k.maximum(*tops)
        factors = of.weight(k.vector(tops), top)
        with k.loop(k.size(self.width) + self.lanes, step=self.lanes) as index:
            own, added = ((x + index).load(self.lanes) for x in (tally, other))
            (tally + index).store(numeric.muladd(own, factors[0], added * factors[1]))

    def finish(self, k: Writer, of: Operands, tally: Pointer, place: Sequence[Index]) -> None:
        """Write a row's result."""
        total = numeric.across(self.weights(k, tally).load(self.lanes), Register.__add__)
        if of.sinks is None:
            scale = k.variable(1.0 / total)
        else:
            tops = self.top(k, tally)[0], k.start(of.sinks, place)[0]
            factors = of.weight(k.vector(tops), k.maximum(*tops))
            scale = k.variable(factors[0] / numeric.muladd(total, factors[0], factors[1]))
        with k.when(~(total > 0)), k.when(self._gets_zeros(k, of, place)):
            self.clear(k, tally)
            scale.value = 1
            if of.if_undefined == "zero weights":
                _add_zero_times_values(k, of, tally, place[:-2])
        result = k.start(of.result, place)
        for index, count in k.strips(k.size(of.value_width), self.lanes):
            (result + index).store((tally + index).load(self.lanes) * scale.value, count)

    def _gets_zeros(self, k: Writer, of: Operands, place: Sequence[Index]) -> Register | bool:
        """Whether a row whose softmax is NaN gives zeros. One without keys always does."""
        if of.if_undefined == "zero weights":
            return True
        if of.if_undefined == "nan":
            return k.size(of.keys) < 1
        first, stop = of.window(k, place)
        row, seen = of.scope(k, 1).at_leading(place), k.variable(0)
        with k.loop(stop, start=first) as key:
            mask = row.at(len(place), key, 1).compute(k.constant(0, float32))
            seen.value = k.select(mask.equals(-math.inf), seen.value, 1)
        return seen.value.equals(0)


def _add_zero_times_values(k: Writer, of: Operands, sums: Pointer, matrix: Sequence[Index]) -> None:
    with k.loop(k.size(of.keys)) as key, k.loop(k.size(of.value_width)) as index:
        sums[index] += k.start(of.value, [*matrix, key, index])[0].astype(float32) * 0.0


@dataclass(frozen=True)
class Split:
    """The keys in use are divided among `parts` items, which leave their tallies in memory."""

    parts: Dim
    tallies: Access
    """Over `[*matrices, parts, rows]`."""


@dataclass(frozen=True)
class MergeParts(Kernel):
    """An item is a row. Here, as in `Attend`, there are none unless `is_chosen` is 1."""

    operands: Operands
    tally: Tally
    split: Split
    is_chosen: Dim

    @property
    def name(self) -> str:
        return "attention merge"

    @property
    def items(self) -> Dim:
        return self.is_chosen * product(self.operands.matrices) * self.operands.rows

    @property
    def cycles(self) -> Dim:
        return self.items * self.split.parts * 40

    def emit(self, k: Writer) -> None:
        of = self.operands
        with k.each_item([*k.sizes(of.matrices), of.count_rows(k)]) as (*matrix, row):
            tally = k.start(self.split.tallies, [*matrix, 0, row])
            with k.loop(k.size(self.split.parts), start=1) as part:
                self.tally.absorb(k, of, tally, k.start(self.split.tallies, [*matrix, part, row]))
            self.tally.finish(k, of, tally, of.place(k, matrix, row))
