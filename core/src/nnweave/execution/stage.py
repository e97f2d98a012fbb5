"""The jobs that can be planned together, because all of their sizes are known at one time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import reduce
from operator import and_

from nnweave.concurrency import cached_property
from nnweave.execution.executors import Lane, Schedule
from nnweave.execution.jobs import Job, Slot
from nnweave.ir import Guard, Origin


@dataclass(eq=False)
class Stage:
    jobs: Sequence[Job]
    symbols: tuple[str, ...]
    """Those that its plan depends on."""
    guards: Mapping[Guard, Origin | None]
    kept: Set[Slot]
    """What later stages read."""
    workers: int
    """For each backend that can run several jobs at once."""
    ranks: Sequence[tuple[float, float]] | None
    """The caller's rank and the expected time of each job; `None` if jobs run by number."""

    @cached_property
    def schedule(self) -> Schedule:
        writers = {slot: number for number, job in enumerate(self.jobs) for slot in job.outputs}
        successors: list[list[int]] = [[] for _ in self.jobs]
        for number, job in enumerate(self.jobs):
            for need in {writers[slot] for slot in job.inputs if slot in writers}:
                successors[need].append(number)
        priorities = _priorities(self.ranks, successors) if self.ranks else range(len(self.jobs))
        return Schedule(successors, priorities, [self._lane(job) for job in self.jobs])

    @cached_property
    def horizons(self) -> Sequence[int]:
        """For each job, the last that may run before it has finished. Memory that the job uses is
        free for all later ones, whatever the order of completion."""
        count = len(self.jobs)
        if self.ranks is None:
            return range(count)
        # Bit n says that the job n places later does not wait for this one. Such sets stay short.
        free = [0] * count
        for number in reversed(range(count)):
            gaps = [successor - number for successor in self.schedule.successors[number]]
            options = ((1 << gap) - 2 | free[number + gap] << gap for gap in gaps)
            free[number] = reduce(and_, options) if gaps else (1 << count - number) - 2
        return [number + max(later.bit_length() - 1, 0) for number, later in enumerate(free)]

    @cached_property
    def readers(self) -> dict[Slot, list[int]]:
        """The jobs that read each slot's memory, through exports too."""
        readers: dict[Slot, list[int]] = {}
        for number, job in enumerate(self.jobs):
            for slot in job.inputs:
                readers.setdefault(slot.alias_of or slot, []).append(number)
        return readers

    @cached_property
    def lifetimes(self) -> dict[Slot, tuple[int, int]]:
        """The first and last job of each slot that this stage fills."""
        lifetimes = {}
        for number, job in enumerate(self.jobs):
            for slot in () if job.produces else job.outputs:
                users = self.readers.get(slot, [number])
                last = max(self.horizons[user] for user in users)
                lifetimes[slot] = number, len(self.jobs) if slot in self.kept else last
        return lifetimes

    def dies_in(self, slot: Slot, number: int) -> bool:
        """Whether every other reader of a slot of this stage has finished when a job starts."""
        return (
            slot in self.lifetimes
            and slot not in self.kept
            and self.horizons[number] == number
            and all(user == number or self.horizons[user] < number for user in self.readers[slot])
        )

    def _lane(self, job: Job) -> Lane | None:
        if job.backend is None or job.info.has_subgraphs:
            return None
        return Lane(job.backend.id, self.workers if job.backend.capabilities.concurrent_runs else 1)


def _priorities(
    ranks: Sequence[tuple[float, float]], successors: Sequence[Sequence[int]]
) -> list[int]:
    """By the caller's rank, and then by the longest path from a job to the end."""
    jobs = range(len(ranks))
    paths = [0.0] * len(ranks)
    for job in reversed(jobs):
        paths[job] = ranks[job][1] + max((paths[later] for later in successors[job]), default=0)
    order = sorted(jobs, key=lambda job: (-ranks[job][0], -paths[job]))
    return sorted(jobs, key=order.__getitem__)
