"""The executors that run jobs as they become ready: in the calling thread, or side by side."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from heapq import heappop, heappush
from queue import Empty, SimpleQueue
from typing import TypeAlias

from nnweave.concurrency import fork_safe_lock, interrupt_safe
from nnweave.execution import Cancellation, IExecutor, Lane, Schedule

# Ctrl-C can leave the lock of a `Queue` or a `Condition` held, but not that of a `SimpleQueue`.
_Calls: TypeAlias = "SimpleQueue[_Run | None]"
"""Holds a run once for each of its jobs that is ready on a lane. `None` ends a thread's work."""
_SIGNAL_CHECK_SECONDS = 0.1
"""On Windows, Ctrl-C does not end a wait."""


class DataflowExecutor(IExecutor):
    """Runs the ready job of highest rank."""

    def execute(self, schedule: Schedule, run_job: Callable[[int], None]) -> None:
        waiting, ready = schedule.needs.copy(), schedule.roots.copy()
        while ready:
            _, job = heappop(ready)
            run_job(job)
            for successor in schedule.successors[job]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    heappush(ready, (schedule.priorities[successor], successor))


class ParallelExecutor(IExecutor):
    """Keeps workers for each backend. A worker never waits for another, so none can deadlock."""

    concurrent = True

    def __init__(self) -> None:
        self._calls: dict[Lane, _Calls] = {}
        self._process = os.getpid()
        self._lock = fork_safe_lock()

    def execute(self, schedule: Schedule, run_job: Callable[[int], None]) -> None:
        if schedule.is_chain:  # handing over to other threads would only cost time
            for job in range(len(schedule.successors)):
                run_job(job)
        else:
            _Run(schedule, run_job, self._start(schedule.lanes)).complete()

    def close(self) -> None:
        while self._calls:
            self._calls.popitem()[1].put(None)

    def _start(self, lanes: Iterable[Lane | None]) -> Mapping[Lane, _Calls]:
        with self._lock:
            if self._process != os.getpid():  # a forked child has none of the threads
                self._calls, self._process = {}, os.getpid()
            for lane in set(lanes):
                if lane and lane not in self._calls:
                    self._calls[lane] = _start_workers(lane)
            return self._calls


def _start_workers(lane: Lane) -> _Calls:
    calls: _Calls = SimpleQueue()

    def work() -> None:
        while run := calls.get():
            run.work(lane)
            del run  # an idle worker must not keep the session alive
        calls.put(None)  # for the next worker

    try:
        for number in range(lane.workers):
            threading.Thread(target=work, name=f"nnweave {lane.name} {number}", daemon=True).start()
    except BaseException:
        calls.put(None)
        raise
    return calls


class _Run:
    """One execution of a schedule. `_lock` guards the counts and the heaps of ready jobs."""

    def __init__(
        self, schedule: Schedule, run_job: Callable[[int], None], calls: Mapping[Lane, _Calls]
    ) -> None:
        self._schedule = schedule
        self._run_job = run_job
        self._calls = calls
        self._own_calls: SimpleQueue[bool] = SimpleQueue()
        """True for each ready job of the calling thread; false when it has no more to wait for."""
        self._cancellation = Cancellation()
        self._errors: list[BaseException] = []
        self._lock = interrupt_safe(threading.Lock())
        self._ready: dict[Lane | None, list[tuple[int, int]]] = {
            lane: [] for lane in (None, *calls)
        }
        self._waiting = schedule.needs.copy()
        self._unfinished = len(self._waiting)
        self._in_workers = 0

    def complete(self) -> None:
        """In the calling thread: start, run the jobs that are its own, and wait for the others."""
        try:
            with self._lock:
                for _, job in self._schedule.roots:
                    self._offer(job)
            while self._await_own_call() and not self._cancellation:
                self._run_next(None)
        finally:
            with self._lock:
                self._cancellation.cancel()
            while self._in_workers:
                self._await_own_call()
            del self._run_job  # the workers' queues may still hold this run
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()

    def work(self, lane: Lane) -> None:
        """In a worker: run the lane's most urgent job, unless the run has ended."""
        with self._lock:
            if self._cancellation:
                return
            self._in_workers += 1
        self._run_next(lane)
        with self._lock:
            self._in_workers -= 1
            if self._cancellation or not self._unfinished:
                self._own_calls.put(False)

    def _await_own_call(self) -> bool:
        while True:
            try:
                return self._own_calls.get(timeout=_SIGNAL_CHECK_SECONDS)
            except Empty:
                continue

    def _run_next(self, lane: Lane | None) -> None:
        try:
            with self._lock:
                _, job = heappop(self._ready[lane])
            self._cancellation.run(self._run_job, job)
            with self._lock:
                self._finish(job)
        except BaseException as error:
            self._errors.append(error)
            self._cancellation.cancel()
            self._own_calls.put(False)

    def _finish(self, job: int) -> None:
        for successor in self._schedule.successors[job]:
            self._waiting[successor] -= 1
            if not self._waiting[successor]:
                self._offer(successor)
        self._unfinished -= 1
        if not self._unfinished:
            self._own_calls.put(False)

    def _offer(self, job: int) -> None:
        lane = self._schedule.lanes[job]
        heappush(self._ready[lane], (self._schedule.priorities[job], job))
        if lane:
            self._calls[lane].put(self)
        else:
            self._own_calls.put(True)
