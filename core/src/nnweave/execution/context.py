"""What a run carries down into its jobs, and into the bodies of control flow."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import NamedTuple

from nnweave.backend.stopping import stop_checks
from nnweave.errors import ExecutionError
from nnweave.observer import IExecutionObserver, SubgraphRun


class RunContext(NamedTuple):
    observers: Sequence[IExecutionObserver]
    subgraph: SubgraphRun | None = None


current_run: ContextVar[RunContext | None] = ContextVar("current_run", default=None)
"""`None` in a run with neither observers nor a timeout."""


def with_timeout(seconds: float) -> Context:
    """A context in which `checkpoint` raises once this time has passed."""
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise ExecutionError(f"the run passed its timeout of {seconds:g} s")

    return _with_check(check)


class Cancellation:
    """Lets an executor stop the jobs that it runs in other threads. It is true once cancelled.

    Make it in the thread that called the executor, whose timeout and observers it passes on.
    """

    def __init__(self) -> None:
        self._requests: list[None] = []
        self._context = _with_check(partial(_check_requests, self._requests))

    def run(self, run_job: Callable[[int], None], job: int) -> None:
        """Run a job, in any thread, so that its `checkpoint` raises after `cancel`."""
        self._context.copy().run(run_job, job)

    def cancel(self) -> None:
        self._requests.append(None)

    def __bool__(self) -> bool:
        return bool(self._requests)


def _check_requests(requests: Sequence[None]) -> None:
    if requests:
        raise ExecutionError("the run was cancelled")


def _with_check(check: Callable[[], None]) -> Context:
    context = copy_context()
    context.run(stop_checks.set, (*stop_checks.get(), check))
    return context
