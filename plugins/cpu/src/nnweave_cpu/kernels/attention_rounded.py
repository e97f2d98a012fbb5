"""Attention's two products in int16, for `precision="fast"`.

Each query, key and value has a scale of its own, so a token that is masked coarsens no other.
Where one holds an infinity or an outlier, its block or tile is computed in floats.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import cast

from nnweave.compiler import Walk, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.ir import Dim, bool_, ceil_div, float32, int16, int32, static
from nnweave_cpu.kernels.attention_blocks import Held, PackedBlock, Tiling, greater_magnitude
from nnweave_cpu.kernels.rounding import ROUNDER, low_halves, norm_limit
from nnweave_cpu.kernels.tile import Sums, multiply
from nnweave_cpu.kernels.tile_step import Reduction

_LEAST_SQUARE = 2.0**-110
"""Sums of squares start here: above all that underflows, and far below any score that counts."""
_RANGE = 2.0**30
"""Of the norms and values that are rounded."""
_FEW_LEVELS = 16
"""A value whose elements typically get fewer has an outlier."""


class RoundedBlock(PackedBlock):
    """Int16 copies of the panels follow those in floats. The widths are static and even."""

    @staticmethod
    def room(tiling: Tiling, depth: Index, sums: Index) -> Index:
        """In floats, for what it adds."""
        return tiling.block * ((depth + sums) // 2 + 2) + 16

    def pack(self, room: Pointer, held: Held, start: Index, measures: bool) -> None:
        super().pack(room, held, start, measures)
        k, tiling = self._k, self._tiling
        self._width, self._value_width = static([self._of.width, self._of.value_width])
        sums = round_up(self._value_width, tiling.value_panel)
        self._key_scales = self._value_panels + sums * tiling.block
        self._value_scales = self._key_scales + tiling.block
        self._are_fit = (self._value_scales + tiling.block).view(bool_)
        self._key_pairs = (self._value_scales + tiling.block + 16).view(int16)
        self._value_pairs = self._key_pairs + self._depth * tiling.block
        with k.when(self._is_new):
            self._are_fit[0], self._are_fit[1] = self._round_keys(), self._round_values()

    def score(
        self, queries: Sequence[Pointer], scores: Sequence[Pointer], first: Index, stop: Index
    ) -> None:
        k, lanes, panel = self._k, self._tiling.lanes, self._tiling.panel
        depth = round_up(self._width, lanes)
        rounded = [k.stack_array(int16, depth) for _ in queries]
        scales = self._round_rows(queries, rounded, 0, depth, lanes)
        is_fit = self._are_fit[0] & (reduce(Register.__add__, scales) * 2**15 < _RANGE)
        with k.when(is_fit):
            for index, vectors in self._key_tiles(first, stop):
                keys = self._key_pairs + (index & -panel) * depth + (index & (panel - 1)) * 2
                sums = self._multiply_pairs(rounded, self._width // 2, keys, panel, vectors)
                across = [
                    (self._key_scales + index + v * lanes).load(lanes) for v in range(vectors)
                ]
                for row, totals, scale in zip(scores, sums, scales, strict=True):
                    for v, total in enumerate(totals):
                        (row + index + v * lanes).store(total * across[v] * scale)
        with k.when(~is_fit):
            super().score(queries, scores, first, stop)

    def weigh(
        self, weights: Sequence[Pointer], first: Index, stop: Index
    ) -> Iterator[tuple[Index, Sums]]:
        k, tiling, panel = self._k, self._tiling, self._tiling.value_panel
        with k.when(self._are_fit[1]):
            # The weights that fill up the first and last pair of vectors are 0.
            start, rounded = first & -2 * tiling.lanes, [row.view(int16) for row in weights]
            step, factors = 2 * tiling.lanes, self._value_scales
            scales = self._round_rows(weights, rounded, start, stop, step, factors)
            rows, steps = [row + start for row in rounded], ceil_div(stop - start, 2)
            with k.loop(self._value_width, step=panel) as column:
                values = self._value_pairs + column * tiling.block + start * panel
                sums = self._multiply_pairs(rows, steps, values, panel, tiling.value_vectors)
                yield column, [[x * s for x in row] for row, s in zip(sums, scales, strict=True)]
        with k.when(~self._are_fit[1]):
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

    def _round_rows(
        self,
        rows: Sequence[Pointer],
        targets: Sequence[Pointer],
        start: Index,
        stop: Index,
        step: int,
        factors: Pointer | None = None,
    ) -> list[Register]:
        """A tile's rows times `factors`, all in one loop. Gives their scales."""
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
        limit = norm_limit(max(self._width, self._tiling.block))
        totals = numeric.sum_of_each([total.value for total in squares])
        steps = [numeric.sqrt(total) * (1 / limit) for total in totals]
        scales, inverses = (
            [vectors[r // lanes][r % lanes] for r in range(len(rows))]
            for vectors in (steps, [1 / x for x in steps])
        )
        with k.loop(stop, start=start, step=step) as index:
            for target, inverse, vectors in zip(targets, inverses, read(index), strict=True):
                whole = [numeric.muladd(x, inverse, ROUNDER) for x in vectors]
                (target + index).store(low_halves(whole))
        return scales

    def _round_keys(self) -> Register:
        """Each by its L2 norm. Gives whether all are fit for it."""
        k, lanes, panel = self._k, self._tiling.lanes, self._tiling.panel
        is_unfit = k.variable(k.constant(False, bool_, lanes))
        with k.loop(self.size, step=lanes) as key:
            within = key & (panel - 1)
            floats = self._key_panels + (key - within) * self._depth + within
            pairs = (self._key_pairs + (key - within) * self._depth).view(int32) + within
            total = k.variable(k.constant(_LEAST_SQUARE, float32, lanes))
            with k.loop(self._width, step=2) as row:
                x, y = ((floats + (row + n) * panel).load(lanes) for n in (0, 1))
                total.value += numeric.muladd(x, x, y * y)
            norm = numeric.sqrt(total.value)
            is_unfit.value |= ~(norm < _RANGE)
            scale = norm * (1 / norm_limit(self._width))
            (self._key_scales + key).store(scale)
            inverse = 1 / scale
            with k.loop(self._width // 2) as pair:
                x, y = ((floats + (2 * pair + n) * panel).load(lanes) for n in (0, 1))
                (pairs + pair * panel).store(_paired(x, inverse, y, inverse))
        return ~numeric.any_lane(is_unfit.value)

    def _round_values(self) -> Register:
        """Each by its largest element, so far that a column's L2 norm stays under 2**16."""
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
            (xs, x_inverse), (ys, y_inverse) = (
                measured(key),
                measured(k.minimum(key + 1, self.size - 1)),
            )
            for place, x, y in zip(places, xs, ys, strict=True):
                pairs = self._value_pairs + key * panel + (place + place % panel)
                pairs.view(int32).store(_paired(x, x_inverse, y, y_inverse))
        return are_fit.value


def _paired(x: Register, x_inverse: Register, y: Register, y_inverse: Register) -> Register:
    """Both rounded, as a pair of int16 in each lane."""
    low = numeric.muladd(x, x_inverse, ROUNDER).view(int32)
    return (low & 0xFFFF) | (numeric.muladd(y, y_inverse, ROUNDER).view(int32) << 16)
