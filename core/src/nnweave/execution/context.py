"""What a run carries down into its jobs, and into the bodies of control flow."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import TypeVar

from nnweave.backend.stopping import stop_checks
from nnweave.errors import ExecutionError
from nnweave.lazy import dataclass
from nnweave.observer import IExecutionObserver, JobInfo, JobProfile, SubgraphRun

_T = TypeVar("_T")


@dataclass(slots=True)
class ObservedRun:
    observers: Sequence[IExecutionObserver]
    subgraph: SubgraphRun

    def begin_job(self, job: JobInfo) -> None:
        for observer in self.observers:
            observer.job_begin(self.subgraph, job)

    def end_job(self, job: JobInfo, profile: JobProfile) -> None:
        for observer in self.observers:
            observer.job_end(self.subgraph, job, profile)


current_run: ContextVar[ObservedRun | None] = ContextVar("current_run", default=None)
"""`None` in a run without observers."""


def run_context(timeout: float | None) -> Context:
    """A context for one run. It is a copy, as Ctrl-C could skip a reset of the caller's own."""
    context = copy_context()
    context.run(current_run.set, None)
    if timeout:
        context.run(_add_check, partial(_check_deadline, time.monotonic() + timeout, timeout))
    return context


class Cancellation:
    """Lets an executor stop the jobs that it runs in other threads. It is true once cancelled.

    Make it in the thread that called the executor, whose timeout and observers it passes on.
    """

    def __init__(self) -> None:
        self._requests: list[None] = []
        """A list, which the context can share without a reference cycle through this object."""
        self._context = copy_context()
        self._context.run(_add_check, partial(_check_requests, self._requests))

    def run(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Call a function, in any thread, so that its `checkpoint` raises after `cancel`."""
        return self._context.copy().run(function, *arguments)

    def cancel(self) -> None:
        self._requests.append(None)

    def __bool__(self) -> bool:
        return bool(self._requests)


def _add_check(check: Callable[[], None]) -> None:
    stop_checks.set((*stop_checks.get(), check))


def _check_deadline(deadline: float, timeout: float) -> None:
    if time.monotonic() > deadline:
        raise ExecutionError(f"the run passed its timeout of {timeout:g} s")


def _check_requests(requests: Sequence[None]) -> None:
    if requests:
        raise ExecutionError("the run was cancelled")
