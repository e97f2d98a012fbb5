"""What an executor is, and the default one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnweave.lazy import cached_property, dataclass


class Lane(NamedTuple):
    """The workers of one backend."""

    name: str
    workers: int


@dataclass(frozen=True, eq=False)
class Schedule:
    """The jobs of a stage, by number; each comes after all that it needs."""

    successors: Sequence[Sequence[int]]
    priorities: Sequence[int]
    """Of the jobs that are ready, the one with the least goes first. No two are equal."""
    lanes: Sequence[Lane | None]
    """`None` for a job that must run in the calling thread, as it calls the executor again."""

    @cached_property
    def needs(self) -> list[int]:
        """How many jobs each waits for."""
        counts = [0] * len(self.successors)
        for successors in self.successors:
            for job in successors:
                counts[job] += 1
        return counts

    @cached_property
    def roots(self) -> list[tuple[int, int]]:
        """The priority and number of each job that is ready at once, in order."""
        return sorted((self.priorities[job], job) for job, n in enumerate(self.needs) if not n)

    @cached_property
    def is_chain(self) -> bool:
        return all(job + 1 in later for job, later in enumerate(self.successors[:-1]))


class IExecutor(ABC):
    """Decides when and in which thread jobs run. Many runs may use it at once."""

    in_order: bool = False
    """Whether jobs run one by one by number, which lets them share the most memory."""
    concurrent: bool = False
    """Whether jobs may overlap, which makes partitions end where another backend waits."""

    @abstractmethod
    def execute(self, schedule: Schedule, run_job: Callable[[int], None]) -> None:
        """Run each job after those that it needs.

        If one raises, start no more, wait for those that are running, and raise the same. Jobs in
        other threads must be run through a `Cancellation`.
        """

    def close(self) -> None:  # noqa: B027
        """The session is gone."""


class LinearExecutor(IExecutor):
    in_order = True

    def execute(self, schedule: Schedule, run_job: Callable[[int], None]) -> None:
        for job in range(len(schedule.successors)):
            run_job(job)
