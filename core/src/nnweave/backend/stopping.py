"""How a long job learns that its run should stop."""

from collections.abc import Callable
from contextvars import ContextVar

stop_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("stop_checks", default=())
"""Each raises once the run of this thread should stop."""


def checkpoint() -> None:
    """Raise `ExecutionError` if the current run has passed its timeout, or has failed or been
    interrupted in another thread. A long job or custom operator should call it now and then, in
    the thread that the runtime called it in.
    """
    for check in stop_checks.get():
        check()
