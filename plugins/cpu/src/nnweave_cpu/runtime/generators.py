"""Threads that generate code while the caller lowers the model and writes the next function.

That also keeps Ctrl-C out of llvmlite, where it could leave a lock held or crash the process.
"""

import _thread
from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

from nnweave.platform import usable_cores
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.platform.forks import wait_for_llvm
from nnweave_cpu.runtime.codegen import generate

MAX_THREADS = 4
"""More would only wait for the one that writes the functions."""


class Generators:
    """Leaving its `with` block drops the work that has not begun, and ends the threads."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._jobs: SimpleQueue[tuple[str, str] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[str, bytes | Exception]] = SimpleQueue()
        self._pending = self._threads = 0
        self._most_threads = min(usable_cores(), MAX_THREADS)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._jobs.put(None)
        if self._pending:
            wait_for_llvm()  # which must not be at work when the process exits

    def submit(self, key: str, function: LlvmFunction) -> None:
        self._pending += 1
        self._jobs.put((key, str(function.module)))
        if self._threads < min(self._pending, self._most_threads):
            # Ctrl-C can break `Thread.start`, and a pool refuses work once `main` has ended.
            with suppress(RuntimeError):  # the system has no more threads
                _thread.start_new_thread(self._work, ())
                self._threads += 1

    def results(self) -> Iterator[tuple[str, bytes]]:
        """The key and the object of all that was submitted, as each is finished."""
        while self._pending:
            if not self._threads:
                self._take_job()
            key, result = self._results.get()
            if isinstance(result, Exception):
                raise result
            self._pending -= 1
            yield key, result

    def _work(self) -> None:
        while self._take_job():
            pass
        self._jobs.put(None)  # for the next thread

    def _take_job(self) -> bool:
        if not (job := self._jobs.get()) or self._is_closed:
            return False
        key, text = job
        try:
            self._results.put((key, generate(self._target, text)))
        except Exception as error:
            self._results.put((key, error))
        return True


def compile_objects(target: Target, functions: Iterable[LlvmFunction]) -> list[bytes]:
    with Generators(target) as generators:
        for number, function in enumerate(functions):
            generators.submit(str(number), function)
        objects = dict(generators.results())
    return [objects[str(number)] for number in range(len(objects))]
