"""Pure functions of a graph of jobs: which should go first, and which may overlap.

Jobs are numbered so that each comes before its `successors`.
"""

from collections.abc import Collection, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple


class Urgency(NamedTuple):
    """What decides which of the ready jobs goes first."""

    rank: float
    """From the option `ranks`."""
    expected_ns: float


def job_priorities(urgencies: Sequence[Urgency], successors: Sequence[Sequence[int]]) -> list[int]:
    """Each job's place in the order by rank, and then by the longest path from it to the end."""
    jobs = range(len(urgencies))
    paths = [0.0] * len(jobs)
    for job in reversed(jobs):
        rest = max((paths[later] for later in successors[job]), default=0)
        paths[job] = urgencies[job].expected_ns + rest
    order = sorted(jobs, key=lambda job: (-urgencies[job].rank, -paths[job]))
    return sorted(jobs, key=order.__getitem__)


def order_by_tier(tiers: Sequence[int], needs: Sequence[Collection[int]]) -> list[int]:
    """An order in which the jobs can run: of those that are ready, the lowest tier goes first."""
    from graphlib import TopologicalSorter  # a warm load does without these
    from heapq import heappop, heappush

    sorter = TopologicalSorter(dict(enumerate(needs)))
    sorter.prepare()
    order: list[int] = []
    ready: list[tuple[int, int]] = []
    while sorter.is_active():
        for job in sorter.get_ready():
            heappush(ready, (tiers[job], job))
        order.append(heappop(ready)[1])
        sorter.done(order[-1])
    return order


def job_horizons(successors: Sequence[Sequence[int]]) -> list[int]:
    """For each job, the last that may run before it has finished.

    Memory that the job uses is free for all later ones, whatever the order of completion.
    """
    count = len(successors)
    # Bit n of a job's set says that the job n places later does not wait for it: that job
    # comes before each successor, or does not wait for the successor. Such sets stay short.
    free = [0] * count
    for number in reversed(range(count)):
        if gaps := [successor - number for successor in successors[number]]:
            sets = (_bits_below(gap) | (free[number + gap] << gap) for gap in gaps)
            free[number] = reduce(and_, sets)
        else:
            free[number] = _bits_below(count - number)
    return [number + max(later.bit_length() - 1, 0) for number, later in enumerate(free)]


def _bits_below(end: int) -> int:
    """The set of bits 1 to `end - 1`."""
    return (1 << end) - 2
