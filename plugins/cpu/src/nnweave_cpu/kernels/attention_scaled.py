"""Attention's products on scaled operands: crossed, or in int16 for `precision="fast"`.

Each query, key and value has a scale of its own, so a token that is masked coarsens no other.
Where one holds an infinity or an outlier, its block or tile is computed plainly.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import cast

from nnweave.compiler import Walk, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.ir import Dim, bool_, ceil_div, float32, int16, int32, static
from nnweave_cpu.kernels.attention_blocks import PackedBlock, PackedKeys, Tiling, greater_magnitude
from nnweave_cpu.kernels.crossed_gemm import row_correction
from nnweave_cpu.kernels.rounding import ROUNDER, low_halves, norm_limit
from nnweave_cpu.kernels.tile import Sums, crossed_place, multiply
from nnweave_cpu.kernels.tile_step import Reduction
from nnweave_cpu.llvm import primitives

_LEAST_SQUARE = 2.0**-110
"""Sums of squares start here: above all that underflows, and far below any score that counts."""
_RANGE = 2.0**30
"""Norms and values must be below this to be rounded."""
_MAX_CROSSED_SCORE = 256
"""The most that a query's norm times a key's may be: a crossed score's error grows with it."""
_FEW_LEVELS = 16
"""A value has an outlier if its typical element is rounded to fewer levels than this."""


class ScaledBlock(PackedBlock):
    """Scaled copies of the keys follow the panels in floats. The widths are static and even."""

    @staticmethod
    def room(tiling: Tiling, depth: Index, sums: Index) -> Index:
        """The floats of local memory that it needs beyond those of a `PackedBlock`."""
        return tiling.block * ((depth + sums) // 2 + 3 if tiling.pairs else depth + 3) + 16

    def pack(self, room: Pointer, held: PackedKeys, start: Index, measures: bool) -> None:
        super().pack(room, held, start, measures)
        k, tiling = self._k, self._tiling
        assert tiling.scoring
        self._dot = tiling.scoring
        self._width, self._value_width = static([self._of.width, self._of.value_width])
        sums = round_up(self._value_width, tiling.value_panel)
        self._key_scales = self._value_panels + sums * tiling.block
        self._value_scales = self._key_scales + tiling.block
        self._corrections = (self._value_scales + tiling.block).view(self._dot.accumulator)
        self._longest_key = (self._corrections + tiling.block).view(float32)
        self._scaled_keys = (self._longest_key + 16).view(self._dot.weight)
        with k.when(self._is_new):
            self._longest_key[0] = self._scale_keys()

    @property
    def _norm(self) -> float:
        """The norm of a scaled query or key. Crossing adds their elements, so must not overflow."""
        if not self._dot.rounds:
            return math.sqrt(self._width)
        return norm_limit(self._width) / (1 + self._dot.crosses)

    def score(
        self, queries: Sequence[Pointer], scores: Sequence[Pointer], first: Index, stop: Index
    ) -> None:
        k, dot, lanes, panel = self._k, self._dot, self._tiling.lanes, self._tiling.panel
        depth = round_up(self._width, lanes)
        rows = [k.stack_array(dot.activation, depth + dot.group * lanes) for _ in queries]
        scales = self._scale_rows(queries, rows, 0, depth, lanes, self._norm)
        longest = reduce(Register.__add__, scales) * (self._norm / len(rows))
        is_fit = (longest < _RANGE) & (self._longest_key[0] < _RANGE)
        if not dot.rounds:
            is_fit &= longest * self._longest_key[0] < _MAX_CROSSED_SCORE
        with k.when(is_fit):
            extras = [row_correction(k, dot, x, self._width) if dot.crosses else None for x in rows]
            reduction = Reduction(
                dot, (Walk(self._width // dot.group, dot.group),), dot.group * panel
            )
            for index, vectors in self._key_tiles(first, stop):
                keys = self._scaled_keys + (index & -panel) * depth
                keys += (index & (panel - 1)) * dot.group
                initial, across = (
                    [(by_key + index + v * lanes).load(lanes) for v in range(vectors)]
                    for by_key in (self._corrections, self._key_scales)
                )
                sums = multiply(k, reduction, rows, keys, [lanes] * vectors, initial, unroll=1)
                for row, totals, scale, extra in zip(scores, sums, scales, extras, strict=True):
                    for v, total in enumerate(totals):
                        product = (total if extra is None else total - extra).astype(float32)
                        (row + index + v * lanes).store(product * across[v] * scale)
        with k.when(~is_fit):
            super().score(queries, scores, first, stop)

    def _scale_rows(
        self,
        rows: Sequence[Pointer],
        targets: Sequence[Pointer],
        start: Index,
        stop: Index,
        step: int,
        limit: float,
        factors: Pointer | None = None,
    ) -> list[Register]:
        """Multiply rows by `factors` and scale each to a norm of `limit`. Gives their scales."""
        k, lanes = self._k, self._tiling.lanes

        def read(index: Index) -> Iterator[list[Register]]:
            places = [index + offset for offset in range(0, step, lanes)]
            by = [(factors + place).load(lanes) if factors else None for place in places]
            for row in rows:
                vectors = zip(((row + place).load(lanes) for place in places), by, strict=True)
                yield [x if factor is None else x * factor for x, factor in vectors]

        squares = [k.variable(k.constant(_LEAST_SQUARE, float32, lanes)) for _ in rows]
        with k.loop(stop, start=start, step=step) as index:
            for total, vectors in zip(squares, read(index), strict=True):
                for x in vectors:
                    total.value = numeric.muladd(x, x, total.value)
        totals = numeric.sum_of_each([total.value for total in squares])
        steps = [numeric.sqrt(total) * (1 / limit) for total in totals]
        scales, inverses = (
            [vectors[r // lanes][r % lanes] for r in range(len(rows))]
            for vectors in (steps, [1 / x for x in steps])
        )
        with k.loop(stop, start=start, step=step) as index:
            for target, inverse, vectors in zip(targets, inverses, read(index), strict=True):
                if target.dtype == int16:
                    whole = [numeric.muladd(x, inverse, ROUNDER) for x in vectors]
                    (target + index).store(low_halves(whole))
                else:
                    (target + index).store(vectors[0] * inverse)
        return scales

    def _scale_keys(self) -> Register:
        """Scale each key by its L2 norm. Gives the greatest norm, or NaN."""
        k, dot, lanes, panel = self._k, self._dot, self._tiling.lanes, self._tiling.panel
        steps, longest = self._width // dot.group, k.variable(k.constant(0, int32, lanes))
        with k.loop(self.size, step=lanes) as key:
            within = key & (panel - 1)
            floats = self._key_panels + (key - within) * self._depth + within
            scaled = self._scaled_keys + (key - within) * self._depth + within * dot.group

            def at(step: Index) -> Pointer:
                return scaled + step * (panel * dot.group)

            total = k.variable(k.constant(_LEAST_SQUARE, float32, lanes))
            with k.loop(self._width, step=2) as row:
                x, y = ((floats + (row + n) * panel).load(lanes) for n in (0, 1))
                total.value += numeric.muladd(x, x, y * y)
            norm = numeric.sqrt(total.value)
            longest.value = greater_magnitude(longest.value, norm)
            (self._key_scales + key).store(norm * (1 / self._norm))
            inverse = self._norm / norm
            with k.loop(steps) as step:
                xs = [
                    (floats + (step * dot.group + n) * panel).load(lanes) for n in range(dot.group)
                ]
                level = _paired(xs[0], inverse, xs[1], inverse) if dot.rounds else xs[0] * inverse
                at(crossed_place(k.as_register(step), steps) if dot.crosses else step).store(
                    level.view(dot.weight)
                )
            crossed = k.variable(k.constant(0, dot.accumulator, lanes))
            if dot.crosses:
                with k.loop(steps // 3) as step:
                    u, v = (at(step + n).load(lanes * dot.group) for n in (0, steps // 3))
                    crossed.value = primitives.dot(crossed.value, u, v, may_saturate=False)
            (self._corrections + key).store(-crossed.value)
        return numeric.across(longest.value, k.maximum).view(float32)


class RoundedBlock(ScaledBlock):
    """A `ScaledBlock` whose values are rounded to int16 too."""

    def pack(self, room: Pointer, held: PackedKeys, start: Index, measures: bool) -> None:
        super().pack(room, held, start, measures)
        self._values_are_fit = (self._longest_key + 1).view(bool_)
        self._value_pairs = self._scaled_keys + self._depth * self._tiling.block
        with self._k.when(self._is_new):
            self._values_are_fit[0] = self._round_values()

    def weigh(
        self, weights: Sequence[Pointer], first: Index, stop: Index
    ) -> Iterator[tuple[Index, Sums]]:
        k, tiling, panel = self._k, self._tiling, self._tiling.value_panel
        with k.when(self._values_are_fit[0]):
            # The weights that fill up the first and last pair of vectors are 0.
            start, rounded = first & -2 * tiling.lanes, [row.view(int16) for row in weights]
            step, factors = 2 * tiling.lanes, self._value_scales
            scales = self._scale_rows(
                weights, rounded, start, stop, step, norm_limit(tiling.block), factors
            )
            rows, steps = [row + start for row in rounded], ceil_div(stop - start, 2)
            with k.loop(self._value_width, step=panel) as column:
                values = self._value_pairs + column * tiling.block + start * panel
                sums = self._multiply_pairs(rows, steps, values, panel, tiling.value_vectors)
                yield column, [[x * s for x in row] for row, s in zip(sums, scales, strict=True)]
        with k.when(~self._values_are_fit[0]):
            yield from super().weigh(weights, first, stop)

    def _multiply_pairs(
        self, rows: Sequence[Pointer], steps: Index, at: Pointer, panel: int, vectors: int
    ) -> Sums:
        k, lanes = self._k, self._tiling.lanes
        assert self._tiling.pairs
        reduction = Reduction(self._tiling.pairs, (Walk(cast(Dim, steps), 2),), 2 * panel)
        zeros = [k.constant(0, int32, lanes)] * vectors
        sums = multiply(k, reduction, rows, at, [lanes] * vectors, zeros, unroll=1)
        return [[total.astype(float32) for total in row] for row in sums]

    def _round_values(self) -> Register:
        """Scale each value by its largest element, keeping a column's L2 norm under 2**16."""
        k, tiling, lanes = self._k, self._tiling, self._tiling.lanes
        limit, panel = (2**16 - 1) / math.sqrt(tiling.block) - 1, tiling.value_panel
        places = [
            (column - column % panel) * tiling.block + column % panel
            for column in range(0, self._value_width, lanes)
        ]
        are_fit = k.variable(k.constant(True, bool_))
        with k.loop(round_up(self.size, 2 * lanes), start=self.size & -lanes, step=lanes) as key:
            (self._value_scales + key).store(k.constant(0, float32, lanes))

        def measured(key: Index) -> tuple[list[Register], Register]:
            vectors = [(self._value_panels + key * panel + place).load(lanes) for place in places]
            bits = reduce(greater_magnitude, vectors, k.constant(0, int32, lanes))
            largest = numeric.across(bits, k.maximum).view(float32)
            scale = self._value_scales[key] = k.maximum(largest, 1 / _RANGE) * (1 / limit)
            enough = scale * (2 * _FEW_LEVELS)
            sizes = reduce(
                Register.__add__, (k.minimum(numeric.absolute(x), enough) for x in vectors)
            )
            is_even = numeric.across(sizes, Register.__add__) >= enough * (self._value_width / 2)
            are_fit.value &= (is_even & (largest < _RANGE)) | largest.equals(0)
            return vectors, 1 / scale

        with k.loop(self.size, step=2) as key:
            xs, x_inverse = measured(key)
            ys, y_inverse = measured(k.minimum(key + 1, self.size - 1))
            for place, x, y in zip(places, xs, ys, strict=True):
                pairs = self._value_pairs + key * panel + (place + place % panel)
                pairs.view(int32).store(_paired(x, x_inverse, y, y_inverse))
        return are_fit.value


def _paired(x: Register, x_inverse: Register, y: Register, y_inverse: Register) -> Register:
    """Scale and round `x` and `y`, to a pair of int16 in each lane."""
    low = numeric.muladd(x, x_inverse, ROUNDER).view(int32)
    return (low & 0xFFFF) | (numeric.muladd(y, y_inverse, ROUNDER).view(int32) << 16)
