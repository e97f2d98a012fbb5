"""Walks decision trees without branching, several at a time so that their loads overlap.

Features become integer keys in the same order, and a test is one unsigned comparison. A node is
four words: the first key that passes, how many do, its feature and its children. Siblings'
words alternate, so that a test's result, 0 or 1, is added to the place of the children.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.compiler.kernels import Fold, Kernel
from nnweave.ir import Array, Dim, DType, ceil_div, int64
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer

LOW, SPAN, FEATURE, CHILDREN = 0, 2, 4, 6
"""A leaf has the place of its weights, no span, feature 0 and itself. Real features start at 1."""
PAIR_WORDS = 8
WALKS = 8
"""Walks side by side: enough to hide a step's latency, and few enough for x86-64's registers."""


def keys_of(numbers: Array) -> Array:
    """Integers that compare as the numbers do. Both zeros give 0, and NaN follows infinity."""
    sizes = np.minimum(abs(numbers).view(f"i{numbers.itemsize}"), _nan_key(numbers.dtype))
    return np.asarray(np.where(numbers < 0, -sizes, sizes))


def _nan_key(dtype: DType) -> int:
    return int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}")) + 1


@dataclass(frozen=True)
class Trees(Kernel):
    """An item is a `block` of rows, which all pass through one tree while that is in the cache."""

    rows: Dim
    source: Access
    result: Access
    nodes: Access
    starts: Access
    """For each tree, its root and how many steps to take before looking for the walks' end."""
    weights: Access
    """For each leaf, a row of `width` weights."""
    first_targets: Access | None
    """The first target that each leaf adds to, or `None` if all are 0."""
    trees: int
    columns: int
    targets: int
    width: int
    fold: Fold
    identity: float
    block: int
    typical_depth: int

    @property
    def items(self) -> Dim:
        return ceil_div(self.rows, self.block)

    @property
    def cycles(self) -> Dim:
        return self.rows * (self.trees * (2 * self.typical_depth + self.width) + self.columns)

    @property
    def local_bytes(self) -> Dim:
        return (1 + self.block * (self.columns + self._totals)) * self.fold.dtype.itemsize

    @property
    def _totals(self) -> int:
        """The totals that one row has, with room for the padding of a leaf's weights."""
        return self.targets + self.width if self.first_targets else max(self.targets, self.width)

    def emit(self, k: Writer) -> None:
        dtype, rows = self.fold.dtype, k.size(self.rows)
        lanes, totals = k.isa.lanes_of(dtype), k.local.view(dtype)
        keys = (totals + self.block * self._totals).view(self.nodes.dtype)
        with k.each_item([ceil_div(rows, self.block)]) as (item,):
            first = item * self.block
            count = k.as_register(k.minimum(rows - first, self.block))
            with k.loop(count) as row:
                self._write_keys(k, first + row, keys + row * self.columns + 1)
            for index, used in k.strips(count * self._totals, lanes):
                (totals + index).store(k.constant(self.identity, dtype, lanes), used)
            # Whole groups of rows walk one tree. Each row that is left walks a group of trees.
            whole = count - count % WALKS
            with k.when(whole > 0), k.loop(self.trees) as tree, k.loop(whole, step=WALKS) as row:
                self._walk(k, keys, totals, row, tree, [(n, 0) for n in range(WALKS)])
            with k.loop(count, start=whole) as row, k.loop(self.trees, step=WALKS) as tree:
                places = [(0, n) for n in range(min(WALKS, self.trees))]
                self._walk(k, keys, totals, row, tree, places)
            with k.loop(count) as row:
                for index, used in k.strips(self.targets, lanes):
                    scores = (totals + row * self._totals + index).load(lanes, used)
                    stride = k.size(self.result.strides[1])
                    k.start(self.result, [first + row, index]).store(scores, used, stride)

    def _write_keys(self, k: Writer, row: Index, keys: Pointer) -> None:
        """Write a row's keys, as `keys_of` makes them."""
        lanes, signed = k.isa.lanes_of(self.fold.dtype), np.dtype(f"i{keys.dtype.itemsize}")
        stride = k.size(self.source.strides[1])
        for index, used in k.strips(self.columns, lanes):
            x = k.start(self.source, [row, index]).load(lanes, used, stride)
            bits = x.view(signed)
            size = bits & int(np.iinfo(signed).max)
            key = k.select(x.is_nan(), _nan_key(x.dtype), k.select(bits < 0, -size, size))
            (keys + index).store(key.view(keys.dtype), used)

    def _walk(
        self,
        k: Writer,
        keys: Pointer,
        totals: Pointer,
        row: Index,
        tree: Index,
        places: Sequence[tuple[int, int]],
    ) -> None:
        """Walk from each of these places after `row` and `tree`, and count the leaves."""
        table, starts = k.base(self.nodes), k.base(self.starts) + 2 * tree
        keys, totals = keys + row * self.columns, totals + row * self._totals
        walks = [k.variable(starts[2 * n]) for _, n in places]

        def word(node: Register, field: int) -> Register:
            return (table + node.astype(int64))[field]

        def step() -> None:
            for walk, (n, _) in zip(walks, places, strict=True):
                node = walk.value
                key = (keys + word(node, FEATURE).astype(int64))[n * self.columns]
                passes = key - word(node, LOW) < word(node, SPAN)
                walk.value = word(node, CHILDREN) + passes.astype(node.dtype)

        def any_branch() -> Register:
            return reduce(Register.__or__, (word(walk.value, FEATURE) for walk in walks)) > 0

        steps = reduce(k.maximum, (starts[2 * n + 1] for n in sorted({n for _, n in places})))
        with k.loop(steps.astype(int64)):
            step()
        with k.loop_while(any_branch):
            step()
            step()
        for walk, (n, _) in zip(walks, places, strict=True):
            self._count(k, word(walk.value, LOW).astype(int64), totals + n * self._totals)

    def _count(self, k: Writer, leaf: Register, totals: Pointer) -> None:
        weights = k.base(self.weights) + leaf * self.width
        if self.first_targets:
            totals += k.base(self.first_targets)[leaf].astype(int64)
        lanes = min(self.width, k.isa.lanes_of(self.fold.dtype))
        with k.loop(self.width, step=lanes) as index:
            total = self.fold.combine((totals + index).load(lanes), (weights + index).load(lanes))
            (totals + index).store(total)
