"""Scales rows of floats, each by a factor of its own, and rounds them to int16 or float16.

For int16 a row is scaled to an L2 norm under 2**15, and a channel's weights to one under 2**16. By
the Cauchy-Schwarz inequality, no int32 sum of their products can then overflow. So too in float16.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Self

from nnweave.compiler import Access, Walk, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.compiler.kernels import Kernel, Number
from nnweave.ir import Dim, DType, Shape, bool_, ceil_div, float32, int16, product, static
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.writer import Writer, lanes_in_use

_LEAST_SQUARE = 2.0**-80
"""Below this, the squares that underflow could be a noticeable part of a row's sum."""
ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest whole number in the low 16 bits."""
_CHAINS = 4
_LONG_ROW = 3
"""Strips of `_CHAINS` vectors."""
_FLOATS_TOGETHER = 4096
"""Short rows are measured many at a time, so that their square roots hide each other's delay."""


@dataclass(frozen=True)
class RowRounding:
    """A row is what `loops` visit: runs of neighbouring floats, each padded to an even length.

    A row that no scale suits, as it holds an infinity or is extremely large or small, gets NaN as
    its scale. Its product must be computed in floats.
    """

    loops: tuple[Walk, ...]
    factors: Access
    """One for each place in a rounded row, which is multiplied by it first."""
    lanes: int
    dot: Dot
    norm: float | Number
    """The L2 norm that each row is scaled to."""
    more: Dim = 0
    """By so many floats a row of one run is longer than `loops` say. It fills whole strips."""

    @property
    def dtype(self) -> DType:
        return self.dot.activation

    @property
    def runs(self) -> int:
        return math.prod(static([loop.extent for loop in self.loops[:-1]]))

    @property
    def run(self) -> int:
        return static([self.loops[-1].extent])[0]

    @property
    def depth(self) -> int:
        """The length of a rounded row."""
        return self.runs * round_up(self.run, 2)

    @property
    def room(self) -> int:
        """What a row takes, with the spare lanes of its last vector. Long ones avoid cache sets."""
        size = self.depth - round_up(self.run, 2) + round_up(self.run, self.lanes)
        return size + 32 if size % 256 == 0 else size

    @contextmanager
    def each_run(self, k: Writer, row: Pointer) -> Iterator[tuple[Pointer, Index]]:
        """Gives the run's floats, and its place in the rounded row."""
        outer = self.loops[:-1]
        with k.loop(self.runs) as number:
            position = k.position(number, [k.size(loop.extent) for loop in outer])
            for index, loop in zip(position, outer, strict=True):
                row = k.advance(row, index, loop.stride)
            yield row, number * round_up(self.run, 2)

    def round(
        self,
        k: Writer,
        rows: Index,
        source: tuple[Pointer, Dim],
        target: tuple[Pointer, Dim],
        scales: Pointer,
    ) -> None:
        """Round `rows` rows. Both tensors come with a row stride. Scales fill whole vectors."""
        lanes = self.lanes
        together = lanes * max(min(_FLOATS_TOGETHER // (lanes * self.depth), _CHAINS), 1)
        wanted = k.parameter(self.norm) if isinstance(self.norm, Number) else self.norm
        squares, inverses = (k.stack_array(float32, n * together) for n in (lanes, 1))
        with k.loop(rows, step=together) as top:
            count, unfit = k.minimum(rows - top, together), k.variable(k.constant(False, bool_))

            def floats(row: Index) -> Pointer:
                return k.advance(source[0], top + row, source[1])

            with k.loop(count) as row:
                (squares + row * lanes).store(self._squares(k, floats(row)))
            with k.loop(count, step=lanes) as row:
                partial = [(squares + (row + r) * lanes).load(lanes) for r in range(lanes)]
                (total,) = numeric.sum_of_each(partial)
                total = k.select(k.first_lanes(count - row, lanes), total, 1)
                is_fit, norm = (total > _LEAST_SQUARE) & (total < math.inf), numeric.sqrt(total)
                (inverses + row).store(k.select(is_fit, wanted / norm, 0))
                (scales + top + row).store(k.select(is_fit, norm * (1 / wanted), 0))
                unfit.value |= numeric.any_lane(~is_fit)
            with k.loop(count) as row:
                rounded = k.advance(target[0], top + row, target[1])
                self.write(k, floats(row), inverses[row].splat(lanes), rounded)
            self.complete(k, count, k.advance(target[0], top, target[1]), target[1])
            with k.when(unfit.value), k.loop(count) as row, k.when(inverses[row].equals(0)):
                is_zero = self._is_zero(k, floats(row))
                scales[top + row] = k.select(is_zero, k.constant(0, float32), math.nan)

    def vectors(self, k: Writer, row: Pointer, most: int) -> Iterator[tuple[Index, list[Register]]]:
        """Loop over a row times its factors, a few vectors at a time. Spare lanes are zero."""
        lanes = self.lanes
        with self.each_run(k, row) as (floats, place):
            factors = k.start(self.factors) + place
            for start, count in k.strips(self.run + k.size(self.more), most * lanes, 0, self.run):
                assert isinstance(count, int)
                vectors = [
                    (floats + start + v * lanes).load(lanes, used)
                    * (factors + start + v * lanes).load(lanes)
                    for v, used in enumerate(lanes_in_use(count, lanes))
                ]
                yield place + start, vectors

    def _squares(self, k: Writer, row: Pointer) -> Register:
        chains = _CHAINS if self.depth > 2 * _CHAINS * self.lanes else 1
        sums = [k.variable(k.constant(0, float32, self.lanes)) for _ in range(chains)]
        for _, vectors in self.vectors(k, row, _CHAINS):
            for v, x in enumerate(vectors):
                sums[v % chains].value = numeric.muladd(x, x, sums[v % chains].value)
        return reduce(Register.__add__, (total.value for total in sums))

    def write(self, k: Writer, row: Pointer, inverse: Register, target: Pointer) -> None:
        for place, vectors in self.vectors(k, row, _CHAINS):
            if self.dtype == int16:
                whole = [numeric.muladd(x, inverse, ROUNDER) for x in vectors]
                for v in range(0, len(whole), 2):
                    (target + place + v * self.lanes).store(low_halves(whole[v : v + 2]))
            else:
                for v, x in enumerate(vectors):
                    (target + place + v * self.lanes).store((x * inverse).astype(self.dtype))

    def complete(self, k: Writer, rows: Index, first: Pointer, stride: Dim) -> None:
        """Add what the product needs beside these rounded rows."""

    def _is_zero(self, k: Writer, row: Pointer) -> Register:
        found = k.variable(k.constant(False, bool_, self.lanes))
        for _, (x,) in self.vectors(k, row, 1):
            found.value |= ~x.equals(0)
        return ~numeric.any_lane(found.value)


def norm_limit(depth: int) -> float:
    """The norm to scale a row to: 2**15, less what rounding may add."""
    return 2**15 - 16 - math.sqrt(depth) / 2


def low_halves(vectors: Sequence[Register]) -> Register:
    """The int16s in one or two vectors of floats to which `ROUNDER` has been added."""
    first, last = vectors[0].view(int16), vectors[-1].view(int16)
    return first.shuffle(range(0, len(vectors) * first.lanes, 2), last)


@dataclass(frozen=True)
class RoundRows(Kernel):
    """The space is `[..., rows]`. An item has as many rows as a vector has lanes."""

    space: Shape
    source: Access
    target: Access
    scales: Access
    rounding: RowRounding

    @property
    def name(self) -> str:
        return f"round rows to {self.rounding.dtype}"

    @property
    def items(self) -> Dim:
        return product(self.space[:-1]) * ceil_div(self.space[-1], self.rounding.lanes)

    @property
    def cycles(self) -> Dim:
        return product(self.space) * 3 * ceil_div(self.rounding.depth, self.rounding.lanes)

    def generalized(self, passed: Callable[[Dim], Dim]) -> Self:
        """Long rows loop anyway, so those that end in the same short strip share their code."""
        rounding, strip = self.rounding, _CHAINS * self.rounding.lanes
        if len(rounding.loops) > 1 or rounding.run < _LONG_ROW * strip:
            return self
        assert not isinstance(rounding.norm, Number)
        run = _LONG_ROW * strip + rounding.run % strip
        norm, more = Number(rounding.norm, float32), passed(rounding.run - run)
        source, target, scales = (
            x.with_strides(tuple(map(passed, x.strides[: len(self.space)])))
            for x in (self.source, self.target, self.scales)
        )
        rounding = replace(rounding, loops=(Walk(run, 1),), norm=norm, more=more)
        return type(self)(tuple(map(passed, self.space)), source, target, scales, rounding)

    def emit(self, k: Writer) -> None:
        *outer, rows = k.sizes(self.space)
        lanes = self.rounding.lanes
        with k.each_item([*outer, ceil_div(rows, lanes)]) as (*line, band):
            corner = [*line, band * lanes]
            source, target = (
                (k.start(x, corner), x.strides[len(line)]) for x in (self.source, self.target)
            )
            count = k.minimum(rows - corner[-1], lanes)
            self.rounding.round(k, count, source, target, k.start(self.scales, corner))
