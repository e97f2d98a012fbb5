"""Attention with a streaming softmax, which never writes its scores to memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nnweave import composites
from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Variable, mathlib, numeric
from nnweave.compiler.kernels import FusedExpression, Scope
from nnweave.ir import Dim, bool_, ceil_div, float32, int64
from nnweave_opencl.kernels.writer import GpuKernel, Writer

ROWS = 4
"""Queries that share each load of a key or a value."""
_FAR = 1 << 33
"""A position beyond this sees what one at this does."""


class _Row(NamedTuple):
    """One head's query."""

    batch: Index
    head: Index
    query: Index


@dataclass(frozen=True)
class Attention(GpuKernel):
    """A work-group takes `ROWS` queries of one group of heads through the keys, block by block.

    Each thread scores one key of a block. Then the threads lie along the values, in several
    slices that each take a share of the block. All tensors have four axes, as the operator's.
    """

    op: composites.Attention
    batches: Dim
    groups: Dim
    heads: Dim
    """In each group."""
    queries: Dim
    keys: Dim
    width: int
    value_width: int
    tensors: tuple[Access, ...]
    """The operator's inputs."""
    lanes: int
    """Of the loads of keys and values."""
    threads: int
    epilogue: FusedExpression

    @property
    def items(self) -> Dim:
        blocks = ceil_div(self.heads * self.queries, ROWS)
        return self.batches * self.groups * blocks * self.threads

    @property
    def flops(self) -> Dim:
        scores = self.batches * self.groups * self.heads * self.queries * self.keys
        return 2 * scores * (self.width + self.value_width)

    def emit(self, k: Writer) -> None:
        batches, groups, heads, queries = k.sizes(
            (self.batches, self.groups, self.heads, self.queries)
        )
        count = heads * queries
        batch, group, block = k.work_group([batches, groups, ceil_div(count, ROWS)], self.threads)

        def row_at(number: Index) -> _Row:
            query, head = k.position(k.minimum(block * ROWS + number, count - 1), [queries, heads])
            return _Row(batch, group * heads + head, query)

        shared_queries = k.local_array(float32, ROWS * self.width)
        with k.shared_loop(ROWS * self.width, k.thread, self.threads) as index:
            number, column = k.position(index, [ROWS, self.width])
            shared_queries[index] = k.start(self.tensors[0], [*row_at(number), column]).load()
        k.barrier()
        rows = [row_at(number) for number in range(ROWS)]
        results, slices = self._attend(k, rows, [batch, group], shared_queries)
        k.barrier()
        size = ROWS * self.value_width
        with k.shared_loop(size, k.thread, self.threads) as index:
            number, column = k.position(index, [ROWS, self.value_width])
            with k.when(block * ROWS + number < count):
                total = results[index]
                for part in range(1, slices):
                    total += (results + index)[part * size]
                Scope(k, self.epilogue, 4, 1).at_leading([*row_at(number), column]).finish(total)

    def _attend(
        self, k: Writer, rows: list[_Row], group: list[Index], queries: Pointer
    ) -> tuple[Pointer, int]:
        """Each slice's share of the results, in local memory, and the number of slices.

        The lanes of a score, and of all that comes from it, are the rows.
        """
        lanes, vectors = self.lanes, self.value_width // self.lanes
        across = min(vectors, self.threads)
        slices = self.threads // across
        part, x = k.divmod(k.thread, across)
        columns = [x + first for first in range(0, vectors, across)]
        sums = [[k.variable(k.constant(0, float32, lanes)) for _ in rows] for _ in columns]
        top, total = self._before_any_key(k, rows)
        starts, stops = self._windows(k, rows)
        start, stop = numeric.across(starts, k.minimum), numeric.across(stops, k.maximum)
        weights = k.local_array(float32, self.threads * ROWS)

        with k.loop(stop, start=start, step=self.threads) as first:
            key = first + k.thread
            scores = self._scores(k, rows, group, k.minimum(key, stop - 1), queries)
            scores = k.select((starts <= key) & (stops > key), scores, -math.inf)
            numbers = k.select(scores.is_nan(), -math.inf, scores)  # the sum passes a NaN on
            old = top.value
            top.value = new = k.maximum(old, k.combined(numbers, k.maximum, self.threads))
            level = k.select(new.equals(-math.inf), 0, new)
            shrink, powers = (mathlib.exp_of_negative(y - level) for y in (old, scores))
            total.value = numeric.muladd(total.value, shrink, powers)
            (weights + k.thread * ROWS).store(powers)
            k.barrier()
            for column in sums:
                for r, variable in enumerate(column):
                    variable.value *= shrink[r]
            taken = k.select(part < slices, k.minimum(stop - first, self.threads), 0)
            with k.loop(taken, start=part, step=slices, unroll=8) as index:
                weight = (weights + index * ROWS).load(ROWS)
                for vector, column in zip(columns, sums, strict=True):
                    place = [*group, first + index, k.minimum(vector, vectors - 1) * lanes]
                    value = k.start(self.tensors[2], place).load(lanes).astype(float32)
                    for r, variable in enumerate(column):
                        variable.value = numeric.muladd(value, weight[r], variable.value)

        whole = k.combined(total.value, Register.__add__, self.threads)
        is_zero = whole.equals(0) & (self.op.zero_if_masked or k.size(self.keys) < 1)
        scale, results = 1.0 / whole, k.local_array(float32, slices * ROWS * self.value_width)
        for vector, column in zip(columns, sums, strict=True):
            with k.when((part < slices) & (vector < vectors)):
                for r, variable in enumerate(column):
                    place_of_row = results + (part * ROWS + r) * self.value_width + vector * lanes
                    place_of_row.store(k.select(is_zero[r], 0, variable.value * scale[r]))
        return results, slices

    def _before_any_key(self, k: Writer, rows: list[_Row]) -> tuple[Variable, Variable]:
        """The greatest score, and this thread's share of the sum of the powers."""
        _, sinks, _ = self.op.split(self.tensors[3:])
        zeros = k.constant(0, float32, ROWS)
        if not sinks:
            return k.variable(zeros.like(-math.inf)), k.variable(zeros)
        return k.variable(_of_rows(k, sinks, rows)), k.variable(k.select(k.thread < 1, 1, zeros))

    def _windows(self, k: Writer, rows: list[_Row]) -> tuple[Register, Register]:
        """The first key that each row sees, and the one after its last."""
        positions, _, _ = self.op.split(self.tensors[3:])
        keys = k.as_register(k.size(self.keys))

        def edge(distance: int) -> Register:
            assert positions
            position = numeric.clamp(_of_rows(k, positions, rows), -_FAR, _FAR)
            return numeric.clamp(position + distance, 0, keys.astype(int64)).astype(keys.dtype)

        before, after = self.op.before, self.op.after
        start = keys.like(0) if before is None else edge(-before)
        return start.splat(ROWS), (keys if after is None else edge(after + 1)).splat(ROWS)

    def _scores(
        self, k: Writer, rows: list[_Row], group: list[Index], key: Index, queries: Pointer
    ) -> Register:
        op, lanes = self.op, self.lanes
        sums = [k.variable(k.constant(0, float32, lanes)) for _ in rows]
        with k.loop(self.width, step=lanes, unroll=16) as column:
            numbers = k.start(self.tensors[1], [*group, key, column]).load(lanes).astype(float32)
            for r, total in enumerate(sums):
                query = (queries + column + r * self.width).load(lanes)
                total.value = numeric.muladd(query, numbers, total.value)
        scores = k.vector([numeric.across(total.value, Register.__add__) for total in sums])
        scores *= op.scale
        if op.softcap:
            scores = mathlib.tanh(scores / op.softcap) * op.softcap
        masks = [_of_rows(k, mask, rows, key) for mask in op.split(self.tensors[3:])[2]]
        for mask in masks:
            scores = scores if mask.dtype == bool_ else scores + mask
        for mask in masks:
            if mask.dtype == bool_:
                scores = k.select(mask, scores, -math.inf)
            elif op.zero_if_masked:
                scores = k.select(mask.equals(-math.inf), mask, scores)
        return scores


def _of_rows(k: Writer, access: Access, rows: list[_Row], key: Index = 0) -> Register:
    return k.vector([k.start(access, [*row, key]).load() for row in rows])
