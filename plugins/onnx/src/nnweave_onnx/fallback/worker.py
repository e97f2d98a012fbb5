"""Starts, calls and ends the processes in which `server` runs."""

import atexit
import multiprocessing.spawn
import os
import pickle
import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from nnweave.backend import checkpoint
from nnweave.errors import Error, ExecutionError, LimitError, ModelError, UnsupportedError
from nnweave.formats import Limits
from nnweave.lazy import dataclass
from nnweave_onnx.fallback import platform

_POLL_SECONDS = 0.05
_OWN_BYTES = 1 << 29
"""For a worker's Python and libraries, on top of the model's limit."""

# The CPU time that a call may take. Healthy nodes need a small share of it.
LEAST_SECONDS = 5.0
_LOAD_SECONDS_PER_BYTE = 1e-4
_RUN_SECONDS_PER_BYTE_PAIR = 1e-6
"""At worst, each byte of the input meets each byte of the node's attributes."""


def ask(task: str, *arguments: object, limits: Limits) -> Any:
    """Call a function of `tasks` while loading a model."""
    with _borrowed() as worker:
        return worker.call(task, arguments, limits)


@dataclass(frozen=True, eq=False)
class NodeModel:
    """A serialised model of one node, which each worker prepares once."""

    model: bytes
    limits: Limits

    def prepare(self) -> None:
        with _borrowed() as worker:
            worker.prepare(self)

    def run(self, *feeds: Any) -> Any:
        with _borrowed() as worker:
            worker.prepare(self)
            checkpoint()
            seconds_per_byte = _RUN_SECONDS_PER_BYTE_PAIR * len(self.model)
            return worker.call("run", (id(self), feeds), self.limits, seconds_per_byte)


class _Worker:
    """A process that serves one thread at a time."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = _start_server(theirs.fileno())
        self._prepared: weakref.WeakSet[NodeModel] = weakref.WeakSet()
        self._freed: list[int] = []
        """The ids of prepared nodes that no longer exist, for the process to forget."""

    @property
    def is_alive(self) -> bool:
        """False also in a forked child, to which the process does not belong."""
        return self._process.poll() is None

    def end(self) -> None:
        self._process.kill()
        self._process.wait()

    def prepare(self, node: NodeModel) -> None:
        if node not in self._prepared:
            freed = [self._freed.pop() for _ in range(len(self._freed))]  # any thread may append
            self.call("prepare", (id(node), node.model, freed), node.limits)
            self._prepared.add(node)
            weakref.finalize(node, self._freed.append, id(node))

    def call(
        self,
        task: str,
        arguments: tuple[object, ...],
        limits: Limits,
        seconds_per_byte: float = _LOAD_SECONDS_PER_BYTE,
    ) -> Any:
        failure = ExecutionError if task == "run" else ModelError
        request = pickle.dumps((task, arguments), pickle.HIGHEST_PROTOCOL)
        seconds = LEAST_SECONDS + seconds_per_byte * len(request)
        try:
            allowance = seconds, limits.memory_bytes + _OWN_BYTES
            self._process.allow(*allowance)
            self._connection.send(allowance)
            self._connection.send_bytes(request)
            while not self._connection.poll(_POLL_SECONDS):
                self._process.end_if_late()
                # Starting and preparing outlast a timeout, or a short one would never pass them.
                if task == "run":
                    checkpoint()
            outcome, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise _cause_of_death(self._process.wait(), seconds, failure) from None
        except BaseException:  # a timeout or Ctrl-C
            self.end()
            raise
        if outcome == "out of memory":
            raise LimitError(
                f"onnx.reference needs more than memory_bytes = {limits.memory_bytes:,}; "
                'if that is meant, raise it with limits={"memory_bytes": ...}'
            )
        if outcome == "failed":
            raise failure(f"onnx.reference failed: {value}")
        return value


def _start_server(pipe: int) -> platform.Process:
    """`multiprocessing.Process` would import the user's main script again."""
    if getattr(sys, "frozen", False):  # the executable would start the application again
        raise UnsupportedError(
            "the model needs onnx.reference, which runs in a Python process of its own, "
            "and a frozen application cannot start one"
        )
    python = multiprocessing.spawn.get_executable()
    try:
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, _library_folders())),
            "OPENBLAS_NUM_THREADS": "1",  # each thread's buffers count toward the memory limit
        }
        command = [os.fsdecode(python), "-P", "-W", "ignore", "-m", f"{__package__}.server"]
        return platform.Process(command, os.environ | settings, pipe)
    except OSError as error:
        raise ExecutionError(f"cannot start a process for onnx.reference: {error}") from error


def _library_folders() -> list[Path]:
    """`sys.path` without the user's own folders, where any file could shadow a library."""
    script = getattr(sys.modules.get("__main__"), "__file__", "")
    own = {Path.cwd(), Path(script).resolve().parent} if script else {Path.cwd()}
    for library in ("nnweave", "nnweave_onnx", "numpy", "onnx"):  # `pip install --target .`
        own.discard(Path(import_module(library).__path__[0]).parent.resolve())
    folders = [Path(entry).resolve() for entry in sys.path]
    return [folder for folder in folders if folder not in own]


def _cause_of_death(status: int, seconds: float, failure: type[Error]) -> Error:
    if status == platform.OUT_OF_TIME:
        return LimitError(
            f"onnx.reference did not finish in {seconds:.0f} s of CPU time, far more than a node "
            "of this size needs; the model may be damaged"
        )
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return failure(f"the process that runs onnx.reference ended ({cause})")


_idle: list[_Worker] = []
"""Threads share it without a lock, by `pop` and `append` alone."""


@contextmanager
def _borrowed() -> Iterator[_Worker]:
    """A worker that no other thread is using."""
    worker = _take_idle() or _Worker()
    try:
        yield worker
    finally:
        _idle.append(worker)


def _take_idle() -> _Worker | None:
    with suppress(IndexError):
        while True:
            if (worker := _idle.pop()).is_alive:
                return worker
    return None


@atexit.register
def _end_idle_workers() -> None:
    """A busy one ends by itself, once it finds that its parent is gone."""
    while worker := _take_idle():
        worker.end()
