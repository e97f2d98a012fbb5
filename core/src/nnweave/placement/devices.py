"""The runtime contexts of one runtime's backends, which its sessions share."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnweave.backend import (
    IBackend,
    IRuntimeContext,
)
from nnweave.concurrency import fork_safe_lock
from nnweave.errors import BackendUnavailable, ConfigError
from nnweave.registry import Registry


class OpenDevice(NamedTuple):
    """A backend's runtime context under one set of options."""

    backend_id: str
    options: Any
    context: IRuntimeContext
    lock: Any
    """What its executables run under; `None` if they may run at once."""
    process: int


class Devices:
    """One runtime's backends and their runtime contexts, which open on first use."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._opened: list[OpenDevice] = []
        self._lock = fork_safe_lock()
        weakref.finalize(self, _close_all, self._opened).atexit = False

    @property
    def reference(self) -> IBackend:
        for backend in self.registry.offers["backends"].values():
            if backend.capabilities.reference:
                assert isinstance(backend, IBackend)
                return backend
        raise BackendUnavailable(
            "no reference backend is installed; install nnweave-builtin with a loader such as "
            "nnweave-tflite or nnweave-onnx, or nnweave for everything" + self.registry.troubles()
        )

    def open(self, backend: IBackend, options: Any) -> OpenDevice:
        """A forked child opens its own, as a driver's threads do not come with it."""
        wanted = backend.id, options, os.getpid()
        with self._lock:
            for device in self._opened:
                if (device.backend_id, device.options, device.process) == wanted:
                    return device
            try:
                context = backend.create_runtime_context(options)
            except ConfigError:
                raise
            except Exception as error:
                message = f'the backend "{backend.id}" is unavailable: {error}'
                raise BackendUnavailable(message) from error
            lock = None if backend.capabilities.concurrent_runs else fork_safe_lock()
            self._opened.append(OpenDevice(backend.id, options, context, lock, os.getpid()))
            return self._opened[-1]


def _close_all(devices: Sequence[OpenDevice]) -> None:
    for device in reversed(devices):
        if device.process == os.getpid():
            device.context.close()
