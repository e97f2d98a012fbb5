"""What all programs of a session share while they run."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

from nnweave.backend import ITensorHandleFactory, ITensorManager
from nnweave.concurrency import fork_safe_lock
from nnweave.execution.executors import IExecutor
from nnweave.limits import Limits


class _HoldsMemory(Protocol):
    def release(self) -> None: ...


class Resources:
    def __init__(
        self,
        model: str,
        executor: IExecutor,
        host_manager: Callable[[], ITensorManager],
        limits: Limits,
    ) -> None:
        self.model = model
        self.executor = executor
        self.limits = limits
        self._host_manager = host_manager
        self.programs: weakref.WeakSet[_HoldsMemory] = weakref.WeakSet()
        self._managers: dict[str, ITensorManager] = {}
        self._lock = fork_safe_lock()

    def manager(self, memory: ITensorHandleFactory) -> ITensorManager:
        with self._lock:
            if memory.id not in self._managers:
                self._managers[memory.id] = memory.create_tensor_manager() or self._host_manager()
            return self._managers[memory.id]

    def close(self) -> None:
        self.executor.close()
        for program in list(self.programs):
            program.release()
        while self._managers:
            self._managers.popitem()[1].close()
