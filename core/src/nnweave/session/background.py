"""Runs that the caller does not wait for, and what becomes of them when the program exits."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from typing import Any

from nnweave.concurrency import after_fork
from nnweave.errors import ExecutionError
from nnweave.execution import Cancellation

_POLL_SECONDS = 0.005

_pending: dict[RunFuture, None] = {}
"""The runs of all sessions that are queued or in progress, oldest first."""
_backgrounds: weakref.WeakSet[RunQueue] = weakref.WeakSet()
_is_exiting = False


class RunFuture(Future[dict[str, Any]]):
    """A `concurrent.futures.Future` that asyncio can await as it is.

    Cancelling the task that awaits it, as Ctrl-C does, also stops a run that has begun.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cancellation = Context().run(Cancellation)  # apart from any run that asks for this
        self._earlier_error = _unhandled_error()
        """An interactive interpreter goes on after Ctrl-C, which does not concern later runs."""
        self._saw_ctrl_c = False

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        import asyncio

        try:
            return (yield from asyncio.wrap_future(self).__await__())
        except asyncio.CancelledError:
            self._cancellation.cancel()
            raise

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        try:
            return super().result(timeout)
        except KeyboardInterrupt:  # the program may catch it, and then exit as if all were well
            for future in list(_pending):
                future._saw_ctrl_c = True
            raise

    def _fulfil(self, run: Callable[[], dict[str, Any]]) -> None:
        try:
            if self.set_running_or_notify_cancel():
                try:
                    self.set_result(self._cancellation.run(run))
                except BaseException as error:
                    self.set_exception(error)
        finally:
            _pending.pop(self, None)

    def _is_abandoned(self) -> bool:
        """Whether Ctrl-C has come since the run was queued."""
        error = _unhandled_error()
        return self._saw_ctrl_c or (error is not self._earlier_error and _is_from_ctrl_c(error))

    def _stop(self) -> None:
        if self.cancel():
            _pending.pop(self, None)
        self._cancellation.cancel()


class RunQueue:
    """A queue of runs with its threads."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._start()
        _backgrounds.add(self)

    def submit(self, run: Callable[[], dict[str, Any]]) -> RunFuture:
        future = RunFuture()
        try:
            _pending[future] = None
            if _is_exiting:
                raise ExecutionError("run_async cannot queue a run while Python exits; use run")
            self._pool.submit(future._fulfil, run)
        except BaseException:
            future._stop()
            raise
        return future

    def _start(self) -> None:
        self._pool = ThreadPoolExecutor(self._workers, "nnweave run")


def _unhandled_error() -> BaseException | None:
    """The exception whose traceback Python printed last."""
    return getattr(sys, "last_exc" if sys.version_info >= (3, 12) else "last_value", None)


def _is_from_ctrl_c(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _finish_runs() -> None:
    """At exit, finish the runs that Ctrl-C has not abandoned. Ctrl-C now abandons those too.

    A stopped run is still waited for, as it uses memory that the exiting interpreter frees.
    """
    global _is_exiting
    _is_exiting = True
    try:
        _stop_runs([future for future in list(_pending) if future._is_abandoned()])
        _wait_for([future for future in list(_pending) if not future._is_abandoned()])
    finally:
        _stop_runs(list(_pending))
        _wait_for(list(_pending))


def _stop_runs(futures: list[RunFuture]) -> None:
    for future in reversed(futures):  # so that a stopped run's thread finds no other to begin
        future._stop()


def _wait_for(futures: list[RunFuture]) -> None:
    """It sleeps, since on Windows Ctrl-C does not interrupt a wait for a lock."""
    for future in futures:
        while future in _pending:
            time.sleep(_POLL_SECONDS)


def _restart() -> None:
    """A forked child has none of its parent's threads, nor their runs."""
    _pending.clear()
    for background in _backgrounds:
        background._start()


after_fork(_restart)
# `atexit` would come too late: after `ThreadPoolExecutor`'s own such hook has drained the queues.
threading._register_atexit(_finish_runs)  # type: ignore[attr-defined]
