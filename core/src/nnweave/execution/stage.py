"""The jobs that can be planned together, because all of their sizes are known at one time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from nnweave.execution.executors import Lane, Schedule
from nnweave.execution.jobs import Job, Slot
from nnweave.ir import Guard, Origin
from nnweave.job_order import Urgency, job_horizons, job_priorities
from nnweave.lazy import cached_property, dataclass


@dataclass(eq=False)
class Stage:
    jobs: Sequence[Job]
    symbols: tuple[str, ...]
    """The symbols that its plan depends on."""
    guards: Mapping[Guard, Origin | None]
    kept: Set[Slot]
    """What later stages read."""
    workers: int
    """For each backend that can run several jobs at once."""
    urgencies: Sequence[Urgency] | None
    """Of each job; `None` if jobs run by number."""

    @cached_property
    def schedule(self) -> Schedule:
        writers = {slot: number for number, job in enumerate(self.jobs) for slot in job.outputs}
        successors: list[list[int]] = [[] for _ in self.jobs]
        for number, job in enumerate(self.jobs):
            for need in {writers[slot] for slot in job.inputs if slot in writers}:
                successors[need].append(number)
        by_number = range(len(self.jobs))
        priorities = job_priorities(self.urgencies, successors) if self.urgencies else by_number
        return Schedule(successors, priorities, [self._lane(job) for job in self.jobs])

    @cached_property
    def horizons(self) -> Sequence[int]:
        if self.urgencies is None:
            return range(len(self.jobs))
        return job_horizons(self.schedule.successors)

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
            if job.produces:
                continue
            for slot in (slot for slot in job.outputs if not slot.alias_of):
                if slot in self.kept:
                    last = len(self.jobs)
                else:
                    last = max(self.horizons[user] for user in self.readers.get(slot, [number]))
                lifetimes[slot] = number, last
        return lifetimes

    @cached_property
    def overwritten(self) -> dict[Slot, Slot]:
        """The results that are the same tensor as an input of their job, each with that input."""
        outputs = (slot for job in self.jobs if not job.produces for slot in job.outputs)
        return {slot: slot.alias_of for slot in outputs if slot.alias_of}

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
