"""Starts, calls and ends the processes in which `server` runs."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nnweave.backend import checkpoint
from nnweave.errors import Error, ExecutionError, LimitError, ModelError
from nnweave.limits import Limits

_POLL_SECONDS = 0.05

# The CPU time that a call may take. Healthy nodes need a small share of it.
LEAST_SECONDS = 5.0
_LOAD_SECONDS_PER_BYTE = 1e-4
_RUN_SECONDS_PER_BYTE_PAIR = 1e-6
"""At worst, each byte of the input meets each byte of the node's attributes."""


class Program:
    """A serialised model of one node, which each worker prepares once."""

    def __init__(self, model: bytes, limits: Limits) -> None:
        self.model, self.limits = model, limits


class Worker:
    """A process that serves one thread at a time."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.server"]
        # Each thread of BLAS would take its buffers out of the memory limit.
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        try:
            with theirs:  # in its own session, Ctrl-C at the terminal reaches only us
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    env=os.environ | settings,
                    start_new_session=True,
                )
        except OSError as error:
            raise ExecutionError(f"cannot start a process for onnx.reference: {error}") from error
        self._end = weakref.finalize(self, _end, self._process)
        self._prepared: weakref.WeakSet[Program] = weakref.WeakSet()
        self._collected: list[int] = []
        """The ids of prepared programs that the process may now forget."""

    @property
    def is_alive(self) -> bool:
        """False also in a forked child, to which the process does not belong."""
        return self._process.poll() is None

    def ask(self, limits: Limits, task: str, *arguments: object) -> Any:
        """Call a function of `kernels` whose work is in proportion to its arguments."""
        return self._call(limits, task, arguments, _LOAD_SECONDS_PER_BYTE)

    def prepare(self, program: Program) -> None:
        if program not in self._prepared:
            collected = [self._collected.pop() for _ in range(len(self._collected))]
            self.ask(program.limits, "prepare", id(program), program.model, collected)
            self._prepared.add(program)
            weakref.finalize(program, self._collected.append, id(program))

    def run(self, program: Program, feeds: list[Any]) -> Any:
        self.prepare(program)
        checkpoint()
        rate = _RUN_SECONDS_PER_BYTE_PAIR * len(program.model)
        return self._call(program.limits, "run", (id(program), feeds), rate, running=True)

    def _call(
        self, limits: Limits, task: str, arguments: object, rate: float, running: bool = False
    ) -> Any:
        """`rate` is the seconds of CPU time that each byte of the arguments adds."""
        failure = ExecutionError if running else ModelError
        request = pickle.dumps((task, arguments), pickle.HIGHEST_PROTOCOL)
        seconds = LEAST_SECONDS + rate * len(request)
        try:
            self._connection.send((seconds, limits.memory_bytes))
            self._connection.send_bytes(request)
            # Starting and preparing outlast a timeout, or a short one would never get past them.
            while running and not self._connection.poll(_POLL_SECONDS):
                checkpoint()
            outcome, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise _cause_of_death(self._process.wait(), seconds, failure) from None
        except BaseException:  # a timeout or Ctrl-C
            self._end()
            raise
        if outcome == "out of memory":
            raise LimitError(
                f"onnx.reference needs more than memory_bytes = {limits.memory_bytes:,}; "
                'if that is meant, raise it with limits={"memory_bytes": ...}'
            )
        if outcome == "failed":
            raise failure(f"onnx.reference failed: {value}")
        return value


def _cause_of_death(status: int, seconds: float, failure: type[Error]) -> Error:
    if status == -signal.SIGPROF:
        return LimitError(
            f"onnx.reference did not finish in {seconds:.0f} s of CPU time, far more than a node "
            "of this size needs; the model may be damaged"
        )
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return failure(f"the process that runs onnx.reference ended ({cause})")


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


_idle: list[Worker] = []


@contextmanager
def borrowed() -> Iterator[Worker]:
    """A worker that no other thread is using."""
    worker = _take()
    try:
        yield worker
    finally:
        _idle.append(worker)


def _take() -> Worker:
    with suppress(IndexError):  # popping needs no lock, unlike a test for emptiness before it
        while not (worker := _idle.pop()).is_alive:
            pass
        return worker
    return Worker()
