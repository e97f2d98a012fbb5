"""Plans for the least memory: layers that run depth first, and results that replace an operand.

In a band, kernels take turns on single rows of their images, so a tensor that only the band reads
needs no more than a ring of its latest rows. No row is computed twice.
"""

import math
from collections.abc import Callable, Container, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nnweave import ops
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.rules.private_ops import VIEWS, FusedGather
from nnweave.ir import Array, Value

MAX_STAGES = 16


class Reach(NamedTuple):
    """Row `y` of a result reads `span` rows of an operand, from `y * stride - pad` on."""

    span: int = 1
    stride: int = 1
    pad: int = 0

    def first(self, row: int) -> int:
        return max(row * self.stride - self.pad, 0)

    def stop(self, row: int) -> int:
        return row * self.stride - self.pad + self.span


class Band(NamedTuple):
    """Consecutive groups. A single one has no rings, and runs as usual."""

    groups: Sequence[Group]
    rings: dict[Value, int]
    """How many rows of these tensors exist at once. Row `y` lies in slot `y % rows`."""
    progress: Array
    """For each turn and after the last, how many rows each group has finished."""


def plan_bands(
    groups: Sequence[Group], reach_of: Callable[[Group], Reach | None], placed: Container[Value]
) -> list[Band]:
    """Cut the groups into bands for the lowest peak of memory, with as few rings as that allows.

    `reach_of` says how a group reads its first input, if its kernel can work by rows of one NHWC
    image. The `placed` values have memory already. All shapes must be fixed.
    """
    planner = _Planner(groups, list(map(reach_of, groups)), placed)
    stops = range(1, len(groups) + 1)
    peaks = [0]  # the lowest that the first so many groups can have
    for stop in stops:
        peak = max(peaks[-1], planner.cost(stop - 1, stop))
        for start in planner.starts(stop):
            if peaks[start] < peak and planner.whole_bytes(start, stop) < peak:
                peak = min(peak, max(peaks[start], planner.cost(start, stop)))
        peaks.append(peak)
    # For the first so many groups: the fewest joins that keep to the overall peak, and the bands.
    plans: list[tuple[int, list[Band]]] = [(0, [])]
    for stop in stops:
        fitting = (
            (plans[start][0] + stop - start - 1, start)
            for start in (stop - 1, *planner.starts(stop))
            if plans[start][0] < len(groups) and planner.whole_bytes(start, stop) <= peaks[-1]
        )
        for joins, start in sorted(fitting):
            if planner.cost(start, stop) <= peaks[-1]:
                plans.append((joins, [*plans[start][1], planner.band(start, stop)]))
                break
        else:
            plans.append((len(groups), []))  # no band may end here
    return plans[-1][1]


def spent_operand(group: Group, earlier: Sequence[Group], placed: Container[Value]) -> Value | None:
    """A result of the `earlier` groups that this one may overwrite as it writes its own."""
    if len(results := group.results) != 1:
        return None
    if (y := results[0]) in placed or not isinstance(y.op, ops.Elementwise):
        return None
    for x in (x for node in group.nodes for x in node.inputs):
        if (x.shape, x.dtype) == (y.shape, y.dtype) and x not in placed and x.producer:
            done = {node for before in earlier for node in before.nodes}
            # A view belongs to no group, so it keeps its tensor from being spent.
            is_last_read = x.producer in done and done.union(group.nodes).issuperset(x.users)
            if is_last_read and not x.is_output and _is_read_in_step(x, group):
                return x
    return None


def _is_read_in_step(x: Value, group: Group, but_for_image: bool = False) -> bool:
    """Whether the group reads each element of `x` only to compute its own at that position."""
    for node in group.nodes:
        is_image = but_for_image and node is group.head
        for place, value in enumerate(node.inputs):
            if _root(value) is x and not (is_image and place == 0 and value is x):
                is_table = isinstance(node.op, FusedGather) and place == 0
                in_step = isinstance(node.op, ops.Elementwise) and x.shape == node.output.shape
                if value is not x or is_table or not in_step:
                    return False
    return True


def _root(value: Value) -> Value:
    while isinstance(value.op, VIEWS):
        value = value.operands[0]
    return value


def _bytes(value: Value) -> int:
    return math.prod(value.type.static_shape) * value.dtype.itemsize


def _height(value: Value) -> int:
    return value.type.static_shape[1]


class _Read(NamedTuple):
    value: Value
    writer: int
    reader: int
    reach: Reach | None
    """None if the reader needs the whole tensor."""


class _Planner:
    """Groups are known by their numbers, and a band by a range of those."""

    def __init__(
        self, groups: Sequence[Group], reaches: Sequence[Reach | None], placed: Container[Value]
    ) -> None:
        self._groups, self._reaches, self._placed = groups, reaches, placed
        self._writers = {y: n for n, group in enumerate(groups) for y in group.results}
        self._last_reads = dict(self._writers)
        self._reads: list[list[_Read]] = [[] for _ in groups]
        for reader, (group, window) in enumerate(zip(groups, reaches, strict=True)):
            for node in group.nodes:
                for x in map(_root, node.inputs):
                    if (writer := self._writers.get(x, reader)) < reader:
                        by_rows = window and _is_read_in_step(x, group, but_for_image=True)
                        reach = (window if node is group.head else Reach()) if by_rows else None
                        self._reads[reader].append(_Read(x, writer, reader, reach))
                        self._last_reads[x] = reader
        self.band = cache(self._band)

    def starts(self, stop: int) -> range:
        """The starts of the bands of two or more groups that could end at `stop`."""
        lowest = max(stop - MAX_STAGES, 0)
        for n in reversed(range(lowest, stop)):
            barriers = [read.writer for read in self._reads[n] if not read.reach]
            if n >= lowest:  # a band holds no group without a reach, and no tensor read whole
                lowest = 1 + max(lowest - 1, *barriers, -1 if self._reaches[n] else n)
        return range(stop - 2, lowest - 1, -1)

    def whole_bytes(self, start: int, stop: int) -> int:
        """The bytes of the tensors that exist whole while a band runs."""
        return sum(
            _bytes(y)
            for y, writer in self._writers.items()
            if writer < stop and self._last_reads[y] >= start
            if not (y.is_output or self._is_inside(y, start, stop))
        ) - self._overwritten_bytes(start, stop)

    def cost(self, start: int, stop: int) -> int:
        rings = self.band(start, stop).rings.items()
        ring_bytes = sum(_bytes(y) // _height(y) * rows for y, rows in rings)
        return self.whole_bytes(start, stop) + ring_bytes

    def _overwritten_bytes(self, start: int, stop: int) -> int:
        if stop - start > 1:
            return 0
        x = spent_operand(self._groups[start], self._groups[:start], self._placed)
        return _bytes(x) if x else 0

    def _is_inside(self, y: Value, start: int, stop: int) -> bool:
        return (
            start <= self._writers[y] < self._last_reads[y] < stop
            and y not in self._placed
            and not y.is_output
            and not any(isinstance(user.op, VIEWS) for user in y.users)
        )

    def _band(self, start: int, stop: int) -> Band:
        groups = self._groups[start:stop]
        if len(groups) == 1:
            return Band(groups, {}, np.empty((0, 1), np.int32))
        heights = {n: _height(group.head.output) for n, group in enumerate(groups, start)}
        reads = [read for n in heights for read in self._reads[n] if read.writer >= start]
        rings = {read.value: 1 for read in reads if self._is_inside(read.value, start, stop)}
        readers = {n: [r for r in reads if r.writer == n and r.value in rings] for n in heights}
        done = dict.fromkeys(heights, 0)
        order: list[int] = []

        def finish_row(n: int) -> None:
            for _, writer, _, reach in self._reads[n]:
                while reach and writer >= start and done[writer] < heights[writer]:
                    if done[writer] >= reach.stop(done[n]):
                        break
                    finish_row(writer)
            for value, _, reader, reach in readers[n]:
                if reach and done[reader] < heights[reader]:
                    rings[value] = max(rings[value], done[n] + 1 - reach.first(done[reader]))
            done[n] += 1
            order.append(n - start)

        # The ends of the band keep pace with each other. Rows that none of them needs come last.
        ends = [n for n in heights if all(read.writer != n for read in reads)]
        while behind := [n for n in ends if done[n] < heights[n]]:
            finish_row(min(behind, key=lambda n: done[n] / heights[n]))
        for n in reversed(heights):
            while done[n] < heights[n]:
                finish_row(n)
        return Band(groups, rings, _progress(order, len(groups)))


def _progress(order: Sequence[int], stages: int) -> Array:
    """A turn goes through the stages once, so a new one starts wherever the order goes back."""
    turns = list(accumulate(map(int.__gt__, [stages, *order], order)))
    rows = np.zeros((1 + turns[-1], stages), np.int32)
    np.add.at(rows, (turns, order), 1)
    return rows.cumsum(0, np.int32)
