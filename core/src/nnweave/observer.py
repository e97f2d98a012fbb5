"""Watching runs."""

from __future__ import annotations

from collections.abc import Sequence

from nnweave.backend import StepProfile
from nnweave.ir import Array, Bindings, Builder, Label, Origin, Value
from nnweave.lazy import dataclass
from nnweave.work import Work, bytes_of

__all__ = ["IExecutionObserver", "JobInfo", "JobProfile", "SubgraphRun", "Work", "bytes_of"]


@dataclass(eq=False, slots=True)
class SubgraphRun:
    """One execution of the model or of a control-flow body. It can key an observer's own data."""

    model: str
    name: str
    parent: SubgraphRun | None
    """The execution whose job called this one."""


@dataclass(frozen=True, eq=False)
class JobInfo:
    """What an executor runs in one go: a node, a fused partition, or a transfer."""

    name: str
    backend: str
    """For a transfer, the backend on its far side from the host; "" for the core's own jobs."""
    work: tuple[Work, ...]
    """Its nodes. A transfer has one, of the kind "Copy" or "Export"."""
    is_transfer: bool = False
    has_subgraphs: bool = False
    """Its time includes that of the subgraph executions that it causes."""

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for work in self.work for origin in work.origins))

    def __str__(self) -> str:
        return f"{self.name} on {self.backend}" if self.backend else self.name


@dataclass(slots=True)
class JobProfile:
    """A job as it ran. Times are on the clock of `time.perf_counter_ns`."""

    start_ns: int
    duration_ns: int
    steps: Sequence[StepProfile]
    """What the backend reports from inside the job, if anything."""
    sizes: Bindings
    lane: str = ""
    """The device in whose queue it ran, and by whose timestamps it is timed, if any."""


class IExecutionObserver:
    """Every method is optional. Concurrent runs and the parallel executor call from many threads.

    An exception fails the run.
    """

    def subgraph_begin(self, run: SubgraphRun) -> None:
        """The model, or a body within it, starts."""

    def subgraph_end(self, run: SubgraphRun, failed: bool) -> None:
        """Follows every `subgraph_begin`, in the same thread."""

    def job_begin(self, run: SubgraphRun, job: JobInfo) -> None:
        """Called in the thread that runs the job."""

    def job_end(self, run: SubgraphRun, job: JobInfo, profile: JobProfile) -> None:
        """Called in the same thread, if the job succeeded. For a job in a device's queue it is
        called later, in the thread that sees it finish."""

    def probe(self, b: Builder, value: Value, label: Label) -> Sequence[Value]:
        """Say what must be seen of a tensor of the file, each time that the model is compiled.

        Return `[value]` for the tensor in the file's layout, or add operators that sum it up, which
        are compiled with the model. Only what is returned is kept from fusion.
        """
        return ()

    def probed(self, run: SubgraphRun, seen: Sequence[tuple[Label, Sequence[Array]]]) -> None:
        """The probes' results, once per subgraph execution. Copy the arrays to keep them."""


def has_probes(observer: IExecutionObserver) -> bool:
    return type(observer).probe is not IExecutionObserver.probe
