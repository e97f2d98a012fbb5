"""What a planner takes and gives, and how to judge its answer."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from nnweave.errors import Error
from nnweave.ir import Array

ALIGNMENT = 64


class Block(NamedTuple):
    """`size` bytes that are needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


Planner: TypeAlias = Callable[[Sequence[Block]], Sequence[int]]
"""Gives each block an offset. Sizes are positive and aligned, so their sums are aligned too."""


class MemoryPlan(NamedTuple):
    blocks: Sequence[Block]
    """With their sizes rounded up to the alignment."""
    offsets: Sequence[int]
    size: int

    @property
    def lower_bound(self) -> int:
        """The most bytes that are live at once, padding included; no plan can be smaller."""
        return lower_bound(self.blocks)


def lower_bound(blocks: Sequence[Block]) -> int:
    changes = [0] * (max([last for _, _, last in blocks], default=0) + 2)
    for size, first, last in blocks:
        changes[first] += size
        changes[last + 1] -= size
    return max(accumulate(changes))


def timeline(blocks: Sequence[Block]) -> list[tuple[int, bool, int]]:
    """`(step, ends, block)` in order of time; in a step, blocks start before any ends."""
    starts = [(block.first, False, index) for index, block in enumerate(blocks)]
    return sorted(starts + [(block.last, True, index) for index, block in enumerate(blocks)])


def check_plan(blocks: Sequence[Block], offsets: Sequence[int], alignment: int = ALIGNMENT) -> None:
    """Raise unless every block is aligned, and clear of all that are live with it."""
    if len(offsets) != len(blocks):
        raise Error(f"the memory planner gave {len(offsets)} offsets for {len(blocks)} blocks")
    live: list[tuple[int, int, int]] = []
    for step, ends, index in timeline(blocks):
        start, stop = offsets[index], offsets[index] + blocks[index].size
        if start < 0 or start % alignment:
            raise Error(f"the memory planner put block {index} at {start}, which is not aligned")
        if start == stop:
            continue
        position = bisect_left(live, (start, stop, index))
        if ends:
            del live[position]
            continue
        for low, high, other in live[max(position - 1, 0) : position + 1]:
            if low < stop and start < high:
                raise Error(f"the memory planner overlaps blocks {other} and {index} at {step}")
        live.insert(position, (start, stop, index))


def aligned_empty(size: int, alignment: int = ALIGNMENT) -> Array:
    """Bytes from NumPy's heap, with any contents."""
    block = np.empty(size + alignment, np.uint8)
    start = -block.__array_interface__["data"][0] % alignment
    return block[start : start + size]
