"""Attention with a streaming softmax, as in FlashAttention: scores exist only a tile at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from nnweave.compiler import round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.compiler.kernels import Kernel, Scope
from nnweave.ir import Dim, bool_, ceil_div, float32, int32, int64, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.attention_blocks import (
    Block,
    BlockInPlace,
    PackedBlock,
    PackedKeys,
    Tiling,
    greater_magnitude,
)
from nnweave_cpu.kernels.attention_rows import Operands, Split, Tally
from nnweave_cpu.kernels.attention_scaled import RoundedBlock, ScaledBlock
from nnweave_cpu.kernels.writer import Writer

MIN_PART = 256
"""The fewest keys that are worth an item of their own."""
UNDERFLOW = -88.0
"""A score this far below the top has a weight of exactly 0."""


@dataclass(frozen=True)
class Attend(Kernel):
    """An item is a band of rows, with all the keys that they see or with one part of those."""

    operands: Operands
    tiling: Tiling
    tally: Tally
    bands: Dim
    """The number of bands of rows in each matrix."""
    split: Split | None
    skips_masked: bool
    """Whether to look for keys that the masks hide from a whole tile."""
    is_chosen: Dim
    """1 or 0. With dynamic shapes, the number of queries picks one of two kernels."""

    @property
    def name(self) -> str:
        crosses = self.tiling.scoring is not None and self.tiling.scoring.crosses
        return "attention" + " int16" * bool(self.tiling.pairs) + " crossed" * crosses

    @property
    def items(self) -> Dim:
        parts = self.split.parts if self.split else 1
        return self.is_chosen * product(self.operands.matrices) * self.bands * parts

    @property
    def flops(self) -> Dim:
        of = self.operands
        return 2 * self._pairs * of.rows * (of.width + of.value_width)

    @property
    def cycles(self) -> Dim:
        """Reading a key costs as much as multiplying it with some eight rows."""
        of = self.operands
        steps = self._pairs * (of.rows + 8) * (of.width + of.value_width + 24)
        return steps // (2 * self.tiling.lanes)

    @property
    def local_bytes(self) -> Dim:
        return sum(self.rooms(lambda dim: dim)) * float32.itemsize

    @property
    def _pairs(self) -> Dim:
        return self.is_chosen * product(self.operands.matrices) * self.operands.keys

    def rooms(self, size: Callable[[Dim], Any]) -> list[Any]:
        """The floats of local memory for the windows, queries, scores, tallies and packed block."""
        tiling, sums = self.tiling, size(self.tally.width)
        depth = round_up(size(self.operands.width), tiling.lanes)
        rounded = ScaledBlock.room(tiling, depth, sums) if tiling.scoring else 0
        return [
            round_up(4 * tiling.band, 16),
            tiling.band * depth,
            tiling.height * tiling.score_stride,
            0 if self.split else tiling.band * (sums + self.tally.extra),
            tiling.block * (depth + sums) + rounded if tiling.packs else 0,
        ]

    def emit(self, k: Writer) -> None:
        of, tiling = self.operands, self.tiling
        rows, parts = of.count_rows(k), k.size(self.split.parts) if self.split else 1
        bands, held = k.size(self.bands), PackedKeys(k)
        with k.each_item([*k.sizes(of.matrices), bands, parts]) as (*matrix, band, part):
            each = round_up(ceil_div(rows, bands), tiling.height)
            top = band * each
            held.size.value = k.select(band > 0, held.size.value, 0)
            with k.when(top < rows):
                _Band(k, self, matrix, top, k.minimum(each, rows - top)).attend(held, part, parts)


class _Band:
    """Writes the code for `count` rows of a matrix, from `top`."""

    def __init__(
        self, k: Writer, kernel: Attend, matrix: list[Index], top: Index, count: Index
    ) -> None:
        self.k, self.kernel, self.matrix, self.top, self.count = k, kernel, matrix, top, count
        self.of, self.tiling, self.tally = kernel.operands, kernel.tiling, kernel.tally
        self.lanes = 2 * self.tiling.lanes  # gives the core other work while it waits
        self.root = self.of.scope(k, self.lanes).at_leading(matrix)
        self.depth = round_up(k.size(self.of.width), self.tiling.lanes)
        sizes: list[Index] = kernel.rooms(k.size)[:-1]
        rooms: list[Pointer] = [k.local.view(float32) + start for start in (0, *accumulate(sizes))]
        windows, self.queries, self.scores, self.tallies, self.packed = rooms
        self.windows = windows.view(int64)
        self.largest_query = k.variable(k.constant(0, int32, self.tiling.lanes))

    def attend(self, held: PackedKeys, part: Index, parts: Index) -> None:
        k, of, tiling, split = self.k, self.of, self.tiling, self.kernel.split
        if split:
            self.tallies = k.start(split.tallies, [*self.matrix, part, self.top])
        # The last tile's spare rows repeat the last row.
        with k.loop(round_up(self.count, tiling.height)) as row:
            self._begin_row(row)
        first, stop = begin, end = self._seen_by(0, self.count)
        if split:
            each = k.maximum(round_up(ceil_div(stop - first, parts), self.lanes), MIN_PART)
            first += part * each
            stop = k.minimum(first + each, stop)
        # Blocks of like size, so that each can prefetch the next.
        blocks = k.maximum(ceil_div(stop - first, tiling.block), 1)
        size = round_up(ceil_div(stop - first, blocks), tiling.grain)
        with k.loop(blocks) as number:
            start = first + number * size
            with k.when(start < stop):
                following = self._after(k.minimum(start + size, stop), begin, end)
                self._take_block(held, start, k.minimum(stop - start, size), following)
        if not split:
            with k.loop(self.count) as row:
                self.tally.finish(k, of, self._tally_of(row), self._place(row))

    def _after(self, key: Index, begin: Index, end: Index) -> list[Index]:
        """Where this thread is likely to read on: at this key, or else in the next matrix."""
        k, (*outer, last), goes_on = self.k, self.matrix, key < end
        following = k.minimum(last + 1, k.size(self.of.matrices[-1]) - 1)
        return [*outer, k.select(goes_on, last, following), k.select(goes_on, key, begin)]

    def _place(self, row: Index) -> list[Index]:
        return self.of.place(self.k, self.matrix, self.top + row)

    def _tally_of(self, row: Index) -> Pointer:
        return self.tallies + row * (self.k.size(self.tally.width) + self.tally.extra)

    def _begin_row(self, row: Index) -> None:
        k, of, lanes = self.k, self.of, self.tiling.lanes
        place = self._place(k.minimum(row, self.count - 1))
        source, step = k.start(of.query, place), k.size(of.query.strides[-1])
        for index, count in k.strips(k.size(of.width), lanes):
            query = (source + index * step).load(lanes, count, step) * k.parameter(of.scale)
            (self.queries + row * self.depth + index).store(query)
            if self.kernel.skips_masked:
                self.largest_query.value = greater_magnitude(self.largest_query.value, query)
        self.tally.clear(k, self._tally_of(row))
        if of.positions:
            self.windows[2 * row], self.windows[2 * row + 1] = of.window(k, place)

    def _seen_by(self, top: Index, stop: Index) -> tuple[Index, Index]:
        """The range of keys that holds these rows' windows."""
        k, keys = self.k, self.k.size(self.of.keys)
        if not self.of.positions:
            return 0, keys
        first, end = k.variable(keys), k.variable(0)
        with k.loop(stop, start=top) as row:
            first.value = k.minimum(first.value, self.windows[2 * row])
            end.value = k.maximum(end.value, self.windows[2 * row + 1])
        return first.value, end.value

    def _take_block(
        self, held: PackedKeys, start: Index, size: Index, following: list[Index]
    ) -> None:
        k, tiling = self.k, self.tiling
        packed = RoundedBlock if tiling.pairs else ScaledBlock if tiling.scoring else PackedBlock
        kind = packed if tiling.packs else BlockInPlace
        block: Block = kind(k, self.of, tiling, size, [*self.matrix, start], following)
        if isinstance(block, PackedBlock):
            block.pack(self.packed, held, start, self.kernel.skips_masked)
        with k.loop(self.count, step=tiling.height) as top:
            bottom = k.minimum(top + tiling.height, self.count)
            first: Index = 0
            stop = block.size
            if self.of.positions:
                first, stop = (key - start for key in self._seen_by(top, bottom))
                first, stop = k.maximum(first, 0), k.minimum(stop, block.size)
            if self.kernel.skips_masked:
                stop = self._without_masked(top, bottom, start, stop, held.largest.value)
            if isinstance(block, PackedBlock):
                block.prefetch_next(top, self.count)
            with k.when(first < stop):
                self._take_tile(block, top, bottom, start, first, stop)

    def _take_tile(
        self, block: Block, top: Index, bottom: Index, start: Index, first: Index, stop: Index
    ) -> None:
        k, tiling, tally = self.k, self.tiling, self.tally
        rows = range(tiling.height)
        scores = [self.scores + r * tiling.score_stride for r in rows]
        queries = self.queries + top * self.depth
        block.score([queries + r * self.depth for r in rows], scores, first, stop)
        # Two loops, so that the core can begin one row while it waits for another's maximum.
        for step in self._mask, self._exponentiate:
            with k.loop(bottom, start=top) as row:
                line = self.scores + (row - top) * tiling.score_stride
                step(row, line, start, first & -self.lanes, stop)
        for column, sums in block.weigh(scores, first, stop):
            for r, vectors in enumerate(sums):
                kept = self._tally_of(top + r)
                decay = tally.decay(k, kept)[0].splat(tiling.lanes)
                for v, vector in enumerate(vectors):
                    place = kept + column + v * tiling.lanes
                    place.store(numeric.muladd(place.load(tiling.lanes), decay, vector))

    def _scores_of(
        self, row: Index, start: Index, first: Index, stop: Index
    ) -> Iterator[tuple[Index, Index, Scope]]:
        """Loop over a row's keys: each vector's place in the block, its count and its scope."""
        head, query = self._place(row)[-2:]
        axis = len(self.matrix)
        scope = self.root.at(axis, head).at(axis + 1, query)
        for index, count in self.k.strips(stop, self.lanes, start=first):
            yield index, count, scope.at(axis + 2, start + index, count)

    def _mask(self, row: Index, line: Pointer, start: Index, first: Index, stop: Index) -> None:
        """Turn a row's products into scores, and raise its top to their greatest."""
        k, of, tally = self.k, self.of, self._tally_of(row)
        old = self.tally.top(k, tally)[0]
        top = k.variable(old.splat(self.lanes))
        if of.positions:
            low, high = (self.windows[2 * row + n] - start for n in (0, 1))
        for index, count, scope in self._scores_of(row, start, first, stop):
            product = (line + index).load(self.lanes)
            score = scope.compute(product)
            if isinstance(count, Register) or count < self.lanes:
                score = k.select(k.first_lanes(count, self.lanes), score, -math.inf)
            if of.before is not None:
                score = k.select(k.first_lanes(low - index, self.lanes), -math.inf, score)
            if of.after is not None:
                score = k.select(k.first_lanes(high - index, self.lanes), score, -math.inf)
            if score is not product:
                (line + index).store(score)
            top.value = k.maximum(top.value, score)  # NaN reaches the result through the weights
        self.tally.top(k, tally)[0] = numeric.across(top.value, k.maximum)
        self.tally.decay(k, tally)[0] = old

    def _exponentiate(self, row: Index, line: Pointer, _: Index, first: Index, stop: Index) -> None:
        k, tally, lanes = self.k, self._tally_of(row), self.tiling.lanes
        top = self.tally.top(k, tally)[0].splat(self.lanes)
        total, decay = k.variable(top.like(0)), self.tally.decay(k, tally)
        factor = decay[0] = self.of.weight(decay[0], top[0])
        with k.loop(stop, start=first, step=self.lanes) as index:
            weight = self.of.weight((line + index).load(self.lanes), top)
            (line + index).store(weight)
            total.value += weight
        added = total.value.shuffle(range(lanes)) + total.value.shuffle(range(lanes, self.lanes))
        weights = self.tally.weights(k, tally)
        weights.store(numeric.muladd(weights.load(lanes), factor, added))

    def _without_masked(
        self, top: Index, bottom: Index, start: Index, stop: Index, largest: Register
    ) -> Index:
        """Lower `stop` past the last panels of keys, if the masks give them all a weight of 0.

        NaN and infinities pass through masks, so with any in the block or the band all are kept.
        """
        k, panel = self.k, max(self.tiling.panel, self.lanes)
        query = numeric.across(self.largest_query.value, k.maximum).view(float32)
        bound = query * largest * k.as_register(self.depth * 2).astype(float32)
        end, goes_on = k.variable(stop), k.variable(bound < math.inf)
        with k.loop_while(lambda: goes_on.value & (end.value > 0)):
            first = (end.value - 1) & -panel
            counts = k.variable(k.constant(False, bool_, self.lanes))
            with k.loop(bottom, start=top) as row:
                highest = self.tally.top(k, self._tally_of(row))[0]
                for _, count, scope in self._scores_of(row, start, first, end.value):
                    distance = (scope.compute(bound.splat(self.lanes)) - highest) * self.of.beta
                    counts.value |= ~(distance < UNDERFLOW) & k.first_lanes(count, self.lanes)
            goes_on.value = ~numeric.any_lane(counts.value)
            end.value = k.select(goes_on.value, first, end.value)
        return end.value
