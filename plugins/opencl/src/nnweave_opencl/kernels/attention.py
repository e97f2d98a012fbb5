"""Attention with a streaming softmax, which never writes its scores to memory."""

import math
from typing import TypeAlias

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Variable, mathlib, numeric
from nnweave.compiler.kernels import AttentionOperands, Scope
from nnweave.compiler.rules import FusedAttention
from nnweave.ir import Dim, ceil_div, float32, int64, product
from nnweave.lazy import dataclass
from nnweave_opencl.kernels.writer import GpuKernel, Writer

ROWS = 4
"""Queries that share each load of a key or a value."""
_FAR = 1 << 33
"""A position beyond this sees what one at this does."""

_Row: TypeAlias = list[Index]
"""The position of one head's query."""


@dataclass(frozen=True)
class Attention(AttentionOperands, GpuKernel):
    """A work-group takes `ROWS` queries of one matrix through the keys, block by block.

    Each thread scores one key of a block. Then the threads lie along the values, in several
    slices that each take a share of the block. The lanes of a score are the rows.
    """

    width: int
    value_width: int
    op: FusedAttention
    lanes: int
    """The lanes in a load of keys or values."""
    threads: int

    @property
    def items(self) -> Dim:
        return product(self.matrices) * ceil_div(self.share * self.queries, ROWS) * self.threads

    @property
    def flops(self) -> Dim:
        scores = product((*self.matrices, self.share, self.queries, self.keys))
        return 2 * scores * (self.width + self.value_width)

    def emit(self, k: Writer) -> None:
        share, queries = k.sizes((self.share, self.queries))
        count = share * queries
        *matrix, block = k.work_group(
            [*k.sizes(self.matrices), ceil_div(count, ROWS)], self.threads
        )

        def row_at(number: Index) -> _Row:
            query, head = k.position(k.minimum(block * ROWS + number, count - 1), [queries, share])
            return [*matrix, head, query]

        shared_queries = k.local_array(float32, ROWS * self.width)
        with k.shared_loop(ROWS * self.width, k.thread, self.threads) as index:
            number, column = k.divmod(index, self.width)
            shared_queries[index] = k.start(self.query, [*row_at(number), column]).load()
        k.barrier()
        results, slices = self._attend(k, [*map(row_at, range(ROWS))], shared_queries)
        k.barrier()
        size = ROWS * self.value_width
        with k.shared_loop(size, k.thread, self.threads) as index:
            number, column = k.divmod(index, self.value_width)
            with k.when(block * ROWS + number < count):
                total = results[index]
                for part in range(1, slices):
                    total += (results + index)[part * size]
                k.start(self.result, [*row_at(number), column]).store(total)

    def _attend(self, k: Writer, rows: list[_Row], queries: Pointer) -> tuple[Pointer, int]:
        """Each slice's share of the results, in local memory, and the number of slices."""
        lanes, vectors = self.lanes, self.value_width // self.lanes
        across = min(vectors, self.threads)
        slices, (part, x) = self.threads // across, k.divmod(k.thread, across)
        columns = [x + first for first in range(0, vectors, across)]
        sums = [[k.variable(k.constant(0, float32, lanes)) for _ in rows] for _ in columns]
        top, total = self._before_any_key(k, rows)
        starts, stops = self._windows(k, rows)
        start, stop = numeric.across(starts, k.minimum), numeric.across(stops, k.maximum)
        weights = k.local_array(float32, self.threads * ROWS)

        with k.loop(stop, start=start, step=self.threads) as first:
            key = first + k.thread
            scores = self._scores(k, rows, k.minimum(key, stop - 1), queries)
            scores = k.select((starts <= key) & (stops > key), scores, -math.inf)
            shrink, powers = self._absorb(k, scores, top, total)
            (weights + k.thread * ROWS).store(powers)
            k.barrier()
            for column in sums:
                for r, variable in enumerate(column):
                    variable.value *= shrink[r]
            taken = k.select(part < slices, k.minimum(stop - first, self.threads), 0)
            with k.loop(taken, start=part, step=slices, unroll=8) as index:
                weight = (weights + index * ROWS).load(ROWS)
                for vector, column in zip(columns, sums, strict=True):
                    place = first + index, k.minimum(vector, vectors - 1) * lanes
                    value = self._load(k, self.value, rows, *place)
                    for r, variable in enumerate(column):
                        variable.value = numeric.muladd(value, weight[r], variable.value)

        whole = k.combined(total.value, Register.__add__, self.threads)
        is_defined = whole > 0 if self.op.if_undefined == "zero weights" else k.size(self.keys) > 0
        scale = k.select(is_defined, 1.0 / whole, 0)
        is_zero = whole.equals(0) & (self.op.if_undefined == "zero if masked")
        results = k.local_array(float32, slices * ROWS * self.value_width)
        for vector, column in zip(columns, sums, strict=True):
            with k.when((part < slices) & (vector < vectors)):
                for r, variable in enumerate(column):
                    row = results + (part * ROWS + r) * self.value_width
                    (row + vector * lanes).store(k.select(is_zero[r], 0, variable.value * scale[r]))
        return results, slices

    def _absorb(
        self, k: Writer, scores: Register, top: Variable, total: Variable
    ) -> tuple[Register, Register]:
        """Update the top score and the sum. Gives a factor for earlier sums, and the weights."""
        numbers = k.select(scores.is_nan(), -math.inf, scores)  # the sum passes a NaN on
        old = top.value
        top.value = new = k.maximum(old, k.combined(numbers, k.maximum, self.threads))
        level = k.select(new.equals(-math.inf), 0, new)
        shrink, powers = (mathlib.softmax_weight(x - level, self.op.beta) for x in (old, scores))
        total.value = numeric.muladd(total.value, shrink, powers)
        if self.op.if_undefined == "zero weights":
            shrink, powers = (k.select(x.is_nan(), 0, x) for x in (shrink, powers))
        return shrink, powers

    def _before_any_key(self, k: Writer, rows: list[_Row]) -> tuple[Variable, Variable]:
        """The greatest score, and this thread's share of the sum of the weights."""
        zeros = k.constant(0, float32, ROWS)
        if not self.sinks:
            return k.variable(zeros.like(-math.inf)), k.variable(zeros)
        sinks = k.vector([k.start(self.sinks, row).load() for row in rows])
        return k.variable(sinks), k.variable(
            k.select((sinks > -math.inf) & (k.thread < 1), 1, zeros)
        )

    def _windows(self, k: Writer, rows: list[_Row]) -> tuple[Register, Register]:
        """The first key that each row sees, and the one after its last."""
        keys = k.as_register(k.size(self.keys))

        def edge(distance: int) -> Register:
            assert self.positions
            positions = k.vector([k.start(self.positions, row).load() for row in rows])
            places = numeric.clamp(positions, -_FAR, _FAR) + distance
            return numeric.clamp(places, 0, keys.astype(int64)).astype(keys.dtype)

        before, after = self.op.before, self.op.after
        start = keys.like(0) if before is None else edge(-before)
        return start.splat(ROWS), (keys if after is None else edge(after + 1)).splat(ROWS)

    def _scores(self, k: Writer, rows: list[_Row], key: Index, queries: Pointer) -> Register:
        sums = [k.variable(k.constant(0, float32, self.lanes)) for _ in rows]
        with k.loop(self.width, step=self.lanes, unroll=16) as column:
            numbers = self._load(k, self.key, rows, key, column)
            for r, total in enumerate(sums):
                query = (queries + column + r * self.width).load(self.lanes)
                total.value = numeric.muladd(query, numbers, total.value)
        root = Scope(k, self.scores, len(self.matrices) + 3, 1)
        products = (numeric.across(x.value, Register.__add__) * self.op.scale for x in sums)
        scopes = (root.at_leading([*row, key]) for row in rows)
        return k.vector(list(map(Scope.compute, scopes, products)))

    def _load(
        self, k: Writer, access: Access, rows: list[_Row], key: Index, column: Index
    ) -> Register:
        start = k.start(access, [*rows[0][:-2], key, column])
        return start.load(self.lanes, stride=k.size(access.strides[-1])).astype(float32)
