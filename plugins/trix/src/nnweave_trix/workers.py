"""One lasting worker for each device, fed from one queue, and watched for deadlines."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from nnweave.concurrency import after_fork, interrupt_safe
from nnweave.errors import ExecutionError

STUCK_WORKER_GRACE = 1.0
"""Seconds to wait for a worker whose device has been closed under it."""
WATCH_INTERVAL = 0.02
"""Seconds between a waiting thread's looks at the deadlines."""


class Task:
    """`work` takes the number of the device that it was given."""

    def __init__(self, work: Callable[[int], Any], owner: object) -> None:
        self.work = work
        self.owner = owner
        self.is_done = False
        self.outcome: Any = None
        """What `work` gave or raised, or why it has no result."""
        # A bare lock is much faster than an Event, and Ctrl-C cannot leave it in a bad state.
        self.signal = threading.Lock()
        self.signal.acquire()

    def settle(self, outcome: object) -> None:
        self.outcome = outcome
        self.is_done = True
        self.signal.release()


@dataclass(eq=False)
class _Worker:
    device: int
    inbox: SimpleQueue[Task | None] = field(default_factory=SimpleQueue)
    thread: threading.Thread | None = None
    task: Task | None = None
    due: float = 0.0


class WorkerPool:
    """A deadline counts from when a device takes the task. Whoever waits also keeps watch."""

    def __init__(self, devices: int, deadline: float) -> None:
        self.in_service = set(range(devices))
        self._deadline = deadline
        self._is_closed = False
        self.restart()
        _pools.add(self)

    def restart(self) -> None:
        """Threads start on first use, so this also serves a forked child, which has none."""
        # Reentrant, since the garbage collector may unregister a model at any point.
        self.lock = interrupt_safe(threading.RLock())
        self._workers = [_Worker(device) for device in sorted(self.in_service)]
        self._queue: deque[Task] = deque()

    def submit(self, tasks: Iterable[Task]) -> None:
        with self.lock:
            self._queue.extend(tasks)
            self._dispatch()

    def withdraw(self, tasks: Iterable[Task]) -> None:
        """Drop those that no device has taken yet."""
        with self.lock:
            dropped = set(tasks).intersection(self._queue)
            self._queue = deque(task for task in self._queue if task not in dropped)
            for task in dropped:
                task.settle(ExecutionError("the request was withdrawn"))

    def wait(self, tasks: Iterable[Task], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Until each is settled. `meanwhile` is called now and then, and may raise to give up."""
        for task in tasks:
            while not (task.is_done or task.signal.acquire(timeout=WATCH_INTERVAL)):
                self._retire_late_devices()
                meanwhile()

    def unfinished(self, owner: object = None) -> list[Task]:
        """The tasks of one owner, or all."""
        with self.lock:
            tasks = [*filter(None, (worker.task for worker in self._workers)), *self._queue]
        return [task for task in tasks if owner is None or task.owner is owner]

    def close(self) -> None:
        """Fail what is queued, let what is running end, and stop the workers that are not stuck."""
        with self.lock:
            self._is_closed = True
            self._dispatch()
        self.wait(self.unfinished())
        for worker in self._workers:
            worker.inbox.put(None)
        self._join((w for w in self._workers if w.device in self.in_service), timeout=None)

    def join_stuck_workers(self) -> None:
        self._join(self._workers, STUCK_WORKER_GRACE)

    def _join(self, workers: Iterable[_Worker], timeout: float | None) -> None:
        for worker in workers:
            if worker.thread and worker.thread is not threading.current_thread():
                worker.thread.join(timeout)

    def _dispatch(self) -> None:
        """With the lock held: give queued tasks to idle workers, or fail them if none is left."""
        while self._queue and (self._is_closed or not self.in_service):
            cause = "the devices are closed" if self._is_closed else "no device is left in service"
            self._queue.popleft().settle(ExecutionError(cause))
        for worker in self._workers:
            if self._queue and not worker.task and worker.device in self.in_service:
                if worker.thread is None:
                    self._start(worker)
                worker.due = time.monotonic() + self._deadline
                # Ctrl-C comes only after a call, so a worker that has a task always hears of it.
                worker.task = self._queue.popleft()
                worker.inbox.put(worker.task)

    def _start(self, worker: _Worker) -> None:
        name = f"trix worker {worker.device}"
        thread = threading.Thread(target=self._serve, args=[worker], name=name, daemon=True)
        thread.start()
        worker.thread = thread

    def _serve(self, worker: _Worker) -> None:
        while task := worker.inbox.get():
            try:
                outcome = task.work(worker.device)
            except BaseException as error:
                outcome = error
            with self.lock:
                self._retire_late_devices()
                if worker.task is task:
                    worker.task = None
                    self._dispatch()
                    task.settle(outcome)
            del task, outcome  # or an idle worker would keep the request's buffers alive
        worker.inbox.put(None)  # an interrupted start may have left the device a second thread

    def _retire_late_devices(self) -> None:
        with self.lock:
            for worker in self._workers:
                if worker.task and worker.due <= time.monotonic():
                    task, worker.task = worker.task, None
                    self.in_service.remove(worker.device)
                    self._dispatch()
                    late = f"passed the deadline of {self._deadline:g} s, and is out of service"
                    task.settle(ExecutionError(f"device {worker.device} {late}"))


_pools: weakref.WeakSet[WorkerPool] = weakref.WeakSet()


def _restart_pools() -> None:
    for pool in _pools:
        pool.restart()


after_fork(_restart_pools)
