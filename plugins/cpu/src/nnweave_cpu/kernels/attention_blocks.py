"""Attention's two products with a block of keys and values: where they lie, or packed first."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import cast

from nnweave.compiler import CACHE_LINE, Walk, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.ir import Dim, ceil_div, float32, int32, nominal_size, static, uint8
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.attention_rows import Operands
from nnweave_cpu.kernels.tile import Prefetch, Sums, multiply
from nnweave_cpu.kernels.tile_step import Reduction
from nnweave_cpu.kernels.writer import Writer, lanes_in_use
from nnweave_cpu.llvm import primitives

FLOATS = Dot(float32, float32, float32)
MAX_UNROLLED = 4
MAX_PREFETCHED = 1024
"""The most bytes of a key to prefetch. The core finds the rest by itself."""


@dataclass(frozen=True)
class Tiling:
    lanes: int
    height: int
    """The rows of a register tile."""
    key_vectors: int
    value_vectors: int
    """A register tile's width in the product with the keys, and in that with the values."""
    band: int
    """The most rows of an item."""
    block: int
    """The keys that a band takes at a time."""
    packs: bool
    pairs: Dot | None = None
    """The product of int16s, if packed blocks are rounded."""
    scoring: Dot | None = None
    """The multiply-add for scaled queries and keys, if any: `pairs`, or a crossed one."""

    @property
    def panel(self) -> int:
        return self.key_vectors * self.lanes

    @property
    def grain(self) -> int:
        """Blocks of a multiple of this size waste no lanes."""
        return self.panel if self.packs else 2 * self.lanes

    @property
    def score_stride(self) -> int:
        """A product may write a few scores past the block."""
        return self.block + self.lanes

    @property
    def value_panel(self) -> int:
        return self.value_vectors * self.lanes


class Block(ABC):
    """`size` keys and values from `corner` on. The next block, to prefetch, is at `ahead`."""

    def __init__(
        self,
        k: Writer,
        of: Operands,
        tiling: Tiling,
        size: Index,
        corner: Sequence[Index],
        ahead: Sequence[Index],
    ) -> None:
        self._k, self._of, self._tiling, self.size = k, of, tiling, size
        self._keys, self._values = k.start(of.key, corner), k.start(of.value, corner)
        self._next_keys, self._next_values = k.start(of.key, ahead), k.start(of.value, ahead)

    @abstractmethod
    def score(
        self, queries: Sequence[Pointer], scores: Sequence[Pointer], first: Index, stop: Index
    ) -> None:
        """Write each query's products with these keys, and perhaps garbage around them."""

    @abstractmethod
    def weigh(
        self, weights: Sequence[Pointer], first: Index, stop: Index
    ) -> Iterator[tuple[Index, Sums]]:
        """Each row's weighted sum of these values, as tiles with their first columns."""

    def _prefetch(self, index: Index, with_value: bool = True) -> None:
        k, of = self._k, self._of
        tensors = (self._next_keys, of.key, of.width), (self._next_values, of.value, of.value_width)
        for start, access, width in tensors[: 1 + with_value]:
            line = k.advance(start, index, access.strides[-2])
            nbytes = min(nominal_size([width]) * line.dtype.itemsize, MAX_PREFETCHED)
            for offset in range(0, nbytes, CACHE_LINE):
                primitives.prefetch(line.view(uint8) + offset, level=2 if self._tiling.packs else 1)

    def _multiply(
        self,
        rows: Sequence[Pointer],
        steps: Index,
        at: Pointer,
        step: Dim,
        counts: Sequence[Index],
        ahead: Prefetch | None = None,
    ) -> Sums:
        reduction = Reduction(FLOATS, (Walk(cast(Dim, steps), 1),), step)
        zeros = [self._k.constant(0, float32, self._tiling.lanes)] * len(counts)
        unroll = 4 if self._k.isa.by_lane else 1
        return multiply(self._k, reduction, rows, at, counts, zeros, unroll, ahead)


class BlockInPlace(Block):
    """Reads keys and values in place, for few rows. Their widths must be static and dense."""

    def score(
        self, queries: Sequence[Pointer], scores: Sequence[Pointer], first: Index, stop: Index
    ) -> None:
        k, lanes, together = self._k, self._tiling.lanes, self._tiling.key_vectors
        with k.loop(stop, start=first, step=together) as index:
            places = [k.minimum(index + n, stop - 1) for n in range(together)]
            keys = [k.advance(self._keys, place, self._of.key.strides[-2]) for place in places]
            for n in range(together):
                self._prefetch(index + n, not self._values_adjoin)
            sums = [[k.variable(k.constant(0, float32, lanes)) for _ in keys] for _ in queries]
            for column, count in self._vectors_of_a_key():
                loaded = [(key + column).load(lanes, count).astype(float32) for key in keys]
                for query, totals in zip(queries, sums, strict=True):
                    factor = (query + column).load(lanes)
                    for key, total in zip(loaded, totals, strict=True):
                        total.value = numeric.muladd(key, factor, total.value)
            folded = numeric.sum_of_each([total.value for totals in sums for total in totals])
            for r, row in enumerate(scores):
                vector, lane = divmod(r * together, lanes)
                (row + index).store(folded[vector].shuffle(range(lane, lane + together)))

    def weigh(
        self, weights: Sequence[Pointer], first: Index, stop: Index
    ) -> Iterator[tuple[Index, Sums]]:
        k, step, rows = self._k, self._of.value.strides[-2], [row + first for row in weights]
        values = k.advance(self._values, first, step)
        for column, count in k.strips(k.size(self._of.value_width), self._tiling.value_panel):
            assert isinstance(count, int)
            counts = lanes_in_use(count, self._tiling.lanes)
            ahead = None
            if self._values_adjoin:  # each tile asks for its share of the next block
                share = self._next_values + column * self.size
                ahead = Prefetch(share.view(uint8), count * share.dtype.itemsize)
            yield column, self._multiply(rows, stop - first, values + column, step, counts, ahead)

    @property
    def _values_adjoin(self) -> bool:
        return self._of.value.strides[-2] == self._of.value_width

    def _vectors_of_a_key(self) -> Iterator[tuple[Index, Index]]:
        (width,), lanes = static([self._of.width]), self._tiling.lanes
        if width > MAX_UNROLLED * lanes:
            return self._k.strips(width, lanes)
        return zip(range(0, width, lanes), lanes_in_use(width, lanes), strict=True)


class PackedKeys:
    """Which keys of the current matrix a thread has packed."""

    def __init__(self, k: Writer) -> None:
        self.start, self.size = k.variable(0), k.variable(0)
        self.largest = k.variable(k.constant(0, float32))
        """The largest magnitude among them and their values, or NaN. Measured only on request."""


class PackedBlock(Block):
    """Float32 copies as panels, `[panels, width, keys]` and `[panels, keys, width]`."""

    def pack(self, room: Pointer, held: PackedKeys, start: Index, measures: bool) -> None:
        """Copy the block into `room`, unless the band before has left it there."""
        k, of, tiling = self._k, self._of, self._tiling
        self._depth = round_up(k.size(of.width), tiling.lanes)
        self._key_panels, self._value_panels = room, room + self._depth * tiling.block
        self._is_new = ~(held.start.value.equals(start) & held.size.value.equals(self.size))
        with k.when(self._is_new):
            held.start.value, held.size.value = start, self.size
            self._largest = k.variable(k.constant(0, int32, tiling.lanes)) if measures else None
            *_, by_key, by_column = of.key.strides
            keys = self._keys, (k.size(of.width), self.size), (by_column, by_key)
            self._copy(*keys, self._key_panels, tiling.panel, self._depth)
            values = self._values, (self.size, k.size(of.value_width)), of.value.strides[-2:]
            self._copy(*values, self._value_panels, tiling.value_panel, tiling.block)
            if self._largest:
                held.largest.value = numeric.across(self._largest.value, k.maximum).view(float32)

    def score(
        self, queries: Sequence[Pointer], scores: Sequence[Pointer], first: Index, stop: Index
    ) -> None:
        k, lanes, panel = self._k, self._tiling.lanes, self._tiling.panel
        for index, width in self._key_tiles(first, stop):
            keys = self._key_panels + (index & -panel) * self._depth + (index & (panel - 1))
            sums = self._multiply(queries, k.size(self._of.width), keys, panel, [lanes] * width)
            for row, vectors in zip(scores, sums, strict=True):
                for v, vector in enumerate(vectors):
                    (row + index + v * lanes).store(vector)

    def _key_tiles(self, first: Index, stop: Index) -> Iterator[tuple[Index, int]]:
        """Loop over tiles that cover these keys: the first key of each, and its vectors."""
        lanes, panel = self._tiling.lanes, self._tiling.panel
        # Single vectors are slower, so they take only a rest of up to half a panel.
        middle = (stop + (panel // 2 - 1)) & -panel
        for start, end, step in (first & -panel, middle, panel), (middle, stop, lanes):
            with self._k.loop(end, start=start, step=step) as index:
                yield index, step // lanes

    def prefetch_next(self, row: Index, rows: Index) -> None:
        """Prefetch a share of the next block, for the tile that starts at `row` of `rows`."""
        k, of, tiling = self._k, self._of, self._tiling
        if of.key.strides[-1] == of.value.strides[-1] == 1:
            each = k.minimum(ceil_div(self.size, rows), 2)
            stop = k.minimum((row + tiling.height) * each, self.size)
            with k.when(self._is_new), k.loop(stop, start=row * each) as key:
                self._prefetch(key)

    def weigh(
        self, weights: Sequence[Pointer], first: Index, stop: Index
    ) -> Iterator[tuple[Index, Sums]]:
        k, panel, rows = self._k, self._tiling.value_panel, [row + first for row in weights]
        counts = lanes_in_use(panel, self._tiling.lanes)
        with k.loop(k.size(self._of.value_width), step=panel) as column:
            values = self._value_panels + column * self._tiling.block + first * panel
            yield column, self._multiply(rows, stop - first, values, panel, counts)

    def _copy(
        self,
        source: Pointer,
        shape: tuple[Index, Index],
        strides: Sequence[Dim],
        target: Pointer,
        panel: int,
        height: Index,
    ) -> None:
        """Copy a matrix that is dense along either axis into panels of `height` rows."""
        k, lanes, (rows, columns), (down, across) = self._k, self._tiling.lanes, shape, strides

        def corner(row: Index, column: Index) -> Pointer:
            within = column % panel
            return target + ((column - within) * height + within) + row * panel

        if across == 1:
            with k.loop(rows) as row:
                for column, count in k.strips(columns, lanes):
                    vector = self._read(k.advance(source, row, down) + column, count)
                    corner(row, column).store(vector)
            return
        with k.loop(columns, step=lanes) as column:
            picked = (k.minimum(column + n, columns - 1) for n in range(lanes))
            lines = [k.advance(source, line, across) for line in picked]
            for row, count in k.strips(rows, lanes):
                square, place = [self._read(x + row, count) for x in lines], corner(row, column)
                for n, vector in enumerate(numeric.transposed(square)):
                    (place + n * panel).store(vector)

    def _read(self, source: Pointer, count: Index) -> Register:
        vector = source.load(self._tiling.lanes, count).astype(float32)
        if self._largest:
            self._largest.value = greater_magnitude(self._largest.value, vector)
        return vector


def greater_magnitude(bits: Register, x: Register) -> Register:
    """Magnitudes are compared as integers, among which NaN are the greatest."""
    return x.k.maximum(bits, numeric.absolute(x).view(int32))
