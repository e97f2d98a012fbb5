"""Runs that the caller does not wait for."""

import os
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from typing import Any

from nnweave.execution import Cancellation


class RunFuture(Future[dict[str, Any]]):
    """A `concurrent.futures.Future` that asyncio can await as it is.

    Cancelling the task that awaits it, as Ctrl-C does, also stops a run that has begun.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cancellation = Context().run(Cancellation)  # apart from any run that asks for this

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        import asyncio

        try:
            return (yield from asyncio.wrap_future(self).__await__())
        except asyncio.CancelledError:
            self._cancellation.cancel()
            raise

    def fulfil(self, run: Callable[[], dict[str, Any]]) -> None:
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(self._cancellation.run(run))
            except BaseException as error:
                self.set_exception(error)


class Background:
    def __init__(self, workers: int) -> None:
        self.process = os.getpid()
        """A forked child has none of the threads."""
        self._pool = ThreadPoolExecutor(workers, "nnweave run")

    def submit(self, run: Callable[[], dict[str, Any]]) -> RunFuture:
        future = RunFuture()
        self._pool.submit(future.fulfil, run)
        return future
