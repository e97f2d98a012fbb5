"""Makes a fork wait until no thread is in LLVM, whose locks the child would find held for ever."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnweave.platform import register_at_fork

_door = threading.RLock()
_inside: set[int] = set()
_held: list[Any] = []


@contextmanager
def in_llvm() -> Iterator[None]:
    """Around each use of llvmlite, its import included. Many threads may be inside at once."""
    try:
        with _door:
            _inside.add(threading.get_ident())
        yield
    finally:
        _inside.discard(threading.get_ident())


def _close() -> None:
    _door.acquire()
    _held.append(_door)
    while _inside - {threading.get_ident()}:
        time.sleep(0.001)
    # llvmlite's finalizers run in any thread, under its own lock.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        library._lock._lock.acquire()
        _held.append(library._lock._lock)


def _open() -> None:
    while _held:
        _held.pop().release()


register_at_fork(before=_close, after_in_parent=_open, after_in_child=_open)
