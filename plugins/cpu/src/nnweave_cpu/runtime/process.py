"""The generated runtime that all models of a process share, and CPython builtins that enter it."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from nnweave.compiler import aligned_bytes
from nnweave.concurrency import after_fork
from nnweave.ir import int64
from nnweave_cpu.platform.processor import host_target
from nnweave_cpu.runtime.layouts import EXECUTE, MAX_THREADS, RUN, WORKER_WORDS
from nnweave_cpu.runtime.library import Library, Objects
from nnweave_cpu.runtime.object_layout import HEADER_WORDS

_FASTCALL_WITH_KEYWORDS = 0x82
_RUN_DOC = b"Run the model on arrays in its order, or on one dict of them; gives a dict."
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class Method(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )

    def bound_to(self, instance: object) -> Callable[..., Any]:
        builtin: Callable[..., Any] = _new_builtin(ctypes.addressof(self), instance, None)
        return builtin


class Process:
    """The two entries and the workers' memory."""

    def __init__(self, objects: Iterable[bytes], cache_dir: Path | None) -> None:
        self._library = Library(objects, (EXECUTE, RUN), cache_dir)
        address = self._library.address
        self.execute = Method(b"execute", address(EXECUTE), _FASTCALL_WITH_KEYWORDS, None)
        self.run = Method(b"run", address(RUN), _FASTCALL_WITH_KEYWORDS, _RUN_DOC)
        self.thread_pool = aligned_bytes(MAX_THREADS * WORKER_WORDS * int64.itemsize)
        after_fork(partial(self.thread_pool.fill, 0))  # a child has no workers
        # Workers outlive the interpreter's last collection, so none of this is ever freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


_processes: list[Process] = []


def this_process(cache_dir: Path | None) -> Process:
    """The first call makes it, with code from this cache."""
    if not _processes:
        with preparing_process(cache_dir):
            pass
    return _processes[0]


@contextmanager
def preparing_process(cache_dir: Path | None) -> Iterator[None]:
    """Makes it as the block ends. Code that the cache lacks compiles while the block runs."""
    if _processes:
        yield
        return
    target = host_target("portable")

    def write() -> Any:
        from nnweave_cpu.runtime.entries import write_entries

        return write_entries(target)

    with Objects(target, cache_dir) as objects:
        objects.request(f"entries-{HEADER_WORDS}", write)
        yield
        # Threads that race here agree on the first.
        _processes.append(Process(objects.finish().values(), cache_dir))
