"""Tools for state that threads share, which stay sound through a fork or Ctrl-C."""

from __future__ import annotations

import _thread
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from operator import setitem
from typing import Any, Generic, Self, TypeVar, cast

from nnweave.forked_imports import adopt_unfinished_imports
from nnweave.platform import register_at_fork

__all__ = ["Background", "after_fork", "fork_safe_lock", "interrupt_safe"]

_Lock = TypeVar("_Lock")
_K = TypeVar("_K")
_V = TypeVar("_V")

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_resets: list[Callable[[], object]] = []


def fork_safe_lock() -> threading.Lock:
    """A lock that Ctrl-C cannot leave held, and that is free in a forked child."""
    lock = threading.Lock()
    _locks.add(lock)
    return interrupt_safe(lock)


def interrupt_safe(lock: _Lock) -> _Lock:
    """The lock, such that Ctrl-C cannot come between `with lock:` and the block that it guards."""
    return cast(_Lock, _GuardedLock(lock)) if sys.version_info >= (3, 14) else lock


class _GuardedLock:
    """From 3.14, Python handles signals as a builtin `__enter__` returns, outside the block.

    It does not as a Python one returns. The other methods stay builtins, as signals are also
    handled when a Python function starts.
    """

    __slots__ = ("__exit__", "acquire", "release")

    def __init__(self, lock: Any) -> None:
        self.__exit__, self.acquire, self.release = lock.__exit__, lock.acquire, lock.release

    def __enter__(self) -> None:
        acquired: list[bool] = []
        try:
            acquired.extend(map(self.acquire, (True,)))  # one builtin both takes it and says so
        except BaseException:
            if acquired:
                self.release()
            raise


def after_fork(reset: Callable[[], object]) -> None:
    """Have each forked child call this first, while `sys.modules` is still as in its parent."""
    _resets.append(reset)


def _reset_child() -> None:
    try:
        for reset in _resets:
            reset()
    finally:
        adopt_unfinished_imports()


def _free_locks() -> None:
    """Reset every lock: `locked` is false of one that a waiting thread has only just won."""
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


after_fork(_free_locks)
register_at_fork(after_in_child=_reset_child)

_overwriting: dict[object, tuple[Sequence[Any], Sequence[Any]]] = {}


def overwrite(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Copy arrays into others, all or none.

    No Python runs in between, so Ctrl-C cannot come. A fork can, as NumPy lets other threads run
    during a large copy: the child then does it all again.
    """
    key = object()
    try:
        _overwriting[key] = targets, sources
        deque(map(setitem, targets, repeat(...), sources), maxlen=0)
    finally:
        _overwriting.pop(key, None)


def _finish_overwriting() -> None:
    while _overwriting:
        _, (targets, sources) = _overwriting.popitem()
        overwrite(targets, sources)


after_fork(_finish_overwriting)


class BoundedCache(Generic[_K, _V]):
    """Forgets its oldest entries, so that a look-up changes nothing and needs no lock."""

    def __init__(self, capacity: int, on_evict: Callable[[], None] | None = None) -> None:
        self._capacity, self._on_evict = capacity, on_evict
        self._entries: dict[_K, _V] = {}
        self._lock = fork_safe_lock()
        self.get = self._entries.get

    def put(self, key: _K, value: _V) -> _V:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._capacity:
                del self._entries[next(iter(self._entries))]
                if self._on_evict:
                    self._on_evict()
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class Background(Generic[_K, _V]):
    """Runs one thread's jobs on a few others, for as long as its `with` block lasts.

    Leaving the block drops the jobs that have not begun. Unlike the standard pool, it survives
    Ctrl-C, and works once `main` has ended or the system has no more threads.
    """

    def __init__(self, most_threads: int) -> None:
        from queue import SimpleQueue  # a warm load does without

        self._jobs: SimpleQueue[tuple[_K, Callable[[], _V]] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[_K, _V] | Exception] = SimpleQueue()
        self._most_threads, self._threads, self._pending = most_threads, 0, 0
        self._busy: set[_K] = set()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._jobs.put(None)
        while self._busy:  # native code must not be at work when the process exits
            time.sleep(0.001)

    def submit(self, key: _K, job: Callable[[], _V]) -> None:
        """Each job needs a key of its own."""
        self._pending += 1
        self._jobs.put((key, job))
        if self._threads < min(self._pending, self._most_threads):
            with suppress(RuntimeError):
                _thread.start_new_thread(self._work, ())
                self._threads += 1

    def results(self) -> Iterator[tuple[_K, _V]]:
        """The key and the result of each job, as it ends."""
        while self._pending:
            if not self._threads:
                self._take_job()
            if isinstance(result := self._results.get(), Exception):
                raise result
            self._pending -= 1
            yield result

    def _work(self) -> None:
        while self._take_job():
            pass
        self._jobs.put(None)  # for the next thread

    def _take_job(self) -> bool:
        if not (item := self._jobs.get()):
            return False
        key, job = item
        try:
            self._busy.add(key)
            if not self._is_closed:
                result: tuple[_K, _V] | Exception = key, job()
        except Exception as error:
            result = error
        finally:
            self._busy.discard(key)
        if not self._is_closed:
            self._results.put(result)
        return True
