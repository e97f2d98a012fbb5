"""What all programs of a session share while they run, and give up when it is gone."""

import weakref
from collections.abc import Callable
from typing import Protocol

from nnweave.backend import IDevice, ITensorHandleFactory, ITensorManager
from nnweave.backend.device import release_abandoned
from nnweave.concurrency import fork_safe_lock
from nnweave.execution.device_arena import DeviceTensorManager
from nnweave.execution.executors import IExecutor
from nnweave.limits import Limits


class Closable(Protocol):
    def close(self) -> None: ...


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
        self.programs: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.called_directly: set[Closable] = set()
        """Programs whose workloads must stay open, as anyone may hold their direct call."""
        self._managers: dict[str, ITensorManager] = {}
        self._lock = fork_safe_lock()

    def manager(self, memory: ITensorHandleFactory) -> ITensorManager:
        with self._lock:
            if memory.id not in self._managers:
                own = memory.create_tensor_manager()
                if isinstance(memory, IDevice):
                    own = DeviceTensorManager(memory)
                self._managers[memory.id] = own or self._host_manager()
            return self._managers[memory.id]

    def close(self) -> None:
        self.executor.close()
        release_abandoned()
        self.called_directly.clear()
        for program in list(self.programs):
            program.close()
        while self._managers:
            self._managers.popitem()[1].close()
