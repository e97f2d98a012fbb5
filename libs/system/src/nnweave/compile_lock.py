"""Lets processes that start together compile a model once between them.

The lock only saves work, so whoever doubts its holder goes on without it.
"""

import _thread
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nnweave import platform

POLL_SECONDS = 0.02
HEARTBEAT_SECONDS = 0.25
SILENCE_SECONDS = 3.0
"""A holder that has computed nothing for so long is taken to be stuck."""
LONGEST_WAIT_SECONDS = 60.0
"""One that spins for ever does not fall silent."""


@contextmanager
def compile_lock(path: Path) -> Iterator[None]:
    """Enters once no other process is at work within. If the holder dies, one waiter takes over."""
    with ExitStack() as held:
        with suppress(OSError, RuntimeError):  # a read-only folder, no locks, or no more threads
            descriptor = platform.open_shared(path, create=True)
            held.callback(os.close, descriptor)
            if _acquire(path, descriptor):
                (is_working := _thread.allocate_lock()).acquire()
                held.callback(_release, path, descriptor, is_working)
                # Ctrl-C can break `Thread.start`.
                _thread.start_new_thread(_beat, (path, is_working))
        yield


def _acquire(path: Path, descriptor: int) -> bool:
    """Raises `OSError` once the holder has finished and removed the file."""
    last_beat, heard = None, time.monotonic()
    deadline = heard + LONGEST_WAIT_SECONDS
    while not platform.try_lock_file(descriptor):
        if (beat := path.stat().st_mtime_ns) != last_beat:
            last_beat, heard = beat, time.monotonic()
        if time.monotonic() > min(heard + SILENCE_SECONDS, deadline):
            return False
        time.sleep(POLL_SECONDS)
    return os.path.samestat(path.stat(), os.fstat(descriptor))


def _release(path: Path, descriptor: int, is_working: _thread.LockType) -> None:
    is_working.release()
    with suppress(OSError):
        path.unlink()
    platform.unlock_file(descriptor)  # a forked child would keep it from going with the descriptor


def _beat(path: Path, is_working: _thread.LockType) -> None:
    """Touch the file for as long as the process computes."""
    spent = time.process_time()
    while not is_working.acquire(timeout=HEARTBEAT_SECONDS):
        before, spent = spent, time.process_time()
        if spent - before > HEARTBEAT_SECONDS / 100:
            with suppress(OSError):
                os.utime(path)
