"""The built-in planners."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import add

from nnweave.memory.plan import (
    ALIGNMENT,
    Block,
    MemoryPlan,
    Planner,
    check_plan,
    lower_bound,
    timeline,
)

GOOD_ENOUGH = 1.03
"""A plan this near the lower bound is not worth another attempt."""
CROWD = 48
"""With more blocks than this live on average, colouring's time would grow as their square."""
MAX_ATTEMPTS = 8


def bump(blocks: Sequence[Block]) -> list[int]:
    """Never reuse memory."""
    return list(accumulate((block.size for block in blocks), initial=0))[:-1]


def first_fit(blocks: Sequence[Block]) -> list[int]:
    """In order of time, give each block the lowest gap that holds it."""
    offsets = [0] * len(blocks)
    gaps = [(0, sum(block.size for block in blocks))]
    for _, ends, index in timeline(blocks):
        size = blocks[index].size
        if ends:
            _free(gaps, offsets[index], offsets[index] + size)
            continue
        for position, (start, stop) in enumerate(gaps):
            if stop - start >= size:
                offsets[index] = start
                if stop - start > size:
                    gaps[position] = start + size, stop
                else:
                    del gaps[position]
                break
    return offsets


def _free(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    low = high = bisect_left(gaps, (start, stop))
    if high < len(gaps) and gaps[high][0] == stop:
        stop, high = gaps[high][1], high + 1
    if low and gaps[low - 1][1] == start:
        start, low = gaps[low - 1][0], low - 1
    gaps[low:high] = [(start, stop)]


def interval_colouring(blocks: Sequence[Block]) -> list[int]:
    """Largest first, give each block the lowest offset clear of those that are live with it.

    Where that misses the lower bound, other orders are tried and the smallest plan is kept.
    """
    if len(blocks) < 2:
        return [0] * len(blocks)
    sizes, firsts, lasts = zip(*blocks, strict=True)
    steps = max(lasts) + 1
    if sum(lasts) - sum(firsts) > CROWD * max(steps, len(blocks)):
        return first_fit(blocks)
    goal = lower_bound(blocks) * GOOD_ENOUGH
    order = sorted(range(len(blocks)), key=firsts.__getitem__)
    order.sort(key=sizes.__getitem__, reverse=True)
    attempts = []
    for _ in range(MAX_ATTEMPTS):
        offsets = _colour(blocks, order, steps)
        ends = list(map(add, offsets, sizes))
        attempts.append((max(ends), offsets))
        if max(ends) <= goal:
            break
        # The blocks that stuck out choose first next time.
        order.sort(key=[end <= goal for end in ends].__getitem__)
    return min(attempts)[1]


def _colour(blocks: Sequence[Block], order: Iterable[int], steps: int) -> list[int]:
    offsets = [0] * len(blocks)
    taken: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    for index in order:
        size, first, last = blocks[index]
        during = taken[first : last + 1]
        offset = 0
        for start, stop in sorted(set().union(*during)):
            if start >= offset + size:
                break
            if stop > offset:
                offset = stop
        offsets[index] = offset
        span = offset, offset + size
        for spans in during:
            spans.append(span)
    return offsets


PLANNERS: dict[str, Planner] = {
    "interval_colouring": interval_colouring,
    "first_fit": first_fit,
    "bump": bump,
}


def plan_memory(
    blocks: Sequence[Block], alignment: int = ALIGNMENT, planner: Planner = interval_colouring
) -> MemoryPlan:
    """Lay blocks out in one arena. A planner from elsewhere has its answer checked."""
    padded = [
        block if block.size and not block.size % alignment else _padded(block, alignment)
        for block in blocks
    ]
    offsets = planner(padded)
    if planner not in PLANNERS.values():
        check_plan(padded, offsets, alignment)
    size = max(map(add, offsets, [block.size for block in padded]), default=0)
    return MemoryPlan(padded, offsets, size)


def _padded(block: Block, alignment: int) -> Block:
    """An empty block takes some room too, so that planners need no case for it."""
    size = max(block.size, 1)
    return Block(size + -size % alignment, block.first, block.last)
