"""The backends that one session uses, in order of preference."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nnweave.backend import (
    NEEDS_FIXED_SHAPES,
    IAllocator,
    IBackend,
    ILayerSupport,
    IProfilingContext,
    IProgram,
    IRuntimeContext,
    ITensorHandleFactory,
    IWorkloadFactory,
    MemorySource,
    ModelContext,
    Refusal,
)
from nnweave.concurrency import cached_property, fork_safe_lock
from nnweave.config import RuntimeConfig, backend_options
from nnweave.errors import BackendUnavailable, ConfigError
from nnweave.ir import Evaluator, Graph, Node
from nnweave.registry import Registry


class Devices:
    """One runtime's backends and their runtime contexts, which open on first use."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._contexts: list[tuple[tuple[str, Any], IRuntimeContext, Any]] = []
        self._lock = fork_safe_lock()
        weakref.finalize(self, _close_contexts, self._contexts).atexit = False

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

    def open(self, backend: IBackend, options: Any) -> tuple[IRuntimeContext, Any]:
        """The backend's context, and the lock that its executables run under, if they need one."""
        with self._lock:
            for key, context, lock in self._contexts:
                if key == (backend.id, options):
                    return context, lock
            try:
                context = backend.create_runtime_context(options)
            except (BackendUnavailable, ImportError, OSError) as error:
                message = f'the backend "{backend.id}" is unavailable: {error}'
                raise BackendUnavailable(message) from error
            lock = None if backend.capabilities.concurrent_runs else fork_safe_lock()
            self._contexts.append(((backend.id, options), context, lock))
            return context, lock


def _close_contexts(contexts: Sequence[tuple[object, IRuntimeContext, object]]) -> None:
    for _, context, _ in reversed(contexts):
        context.close()


class ActiveBackend:
    """A backend as one session uses it."""

    def __init__(self, backend: IBackend, context: ModelContext, lock: Any, named: bool) -> None:
        self.backend, self.context, self.lock, self.named = backend, context, lock, named
        self.id, self.capabilities = backend.id, backend.capabilities

    @cached_property
    def factories(self) -> Sequence[ITensorHandleFactory]:
        return self.backend.handle_factories(self.context)

    @cached_property
    def workload_factory(self) -> IWorkloadFactory | None:
        return self.backend.workload_factory(self.context)

    @cached_property
    def profiling(self) -> IProfilingContext:
        return self.backend.create_profiling_context(self.context)

    @cached_property
    def _support(self) -> ILayerSupport:
        return self.backend.layer_support(self.context)

    def check(self, node: Node) -> Refusal | None:
        """The backend's answer, unless its capabilities give it already."""
        from nnweave.ops import Linear

        if not self.capabilities.dynamic_shapes and node.symbols:
            return Refusal(NEEDS_FIXED_SHAPES)
        if (
            not self.capabilities.non_constant_weights
            and isinstance(node.op, Linear)
            and any(value.data is None for value in node.inputs[1:])
        ):
            return Refusal("needs constant weights")
        return self._support.check(node)


def activate(
    devices: Devices,
    config: RuntimeConfig,
    name: str,
    compile_body: Callable[[Graph], IProgram],
) -> tuple[list[ActiveBackend], dict[str, str]]:
    """The backends for a session, and why any of the default ones were left out."""
    registry, reference = devices.registry, devices.reference
    for backend_id in (*config.backend_options, *config.allocators.keys() - {"host"}):
        registry.get("backends", backend_id)
    named = [*(config.backends or ()), *config.placement.values()]
    installed: list[IBackend] = list(registry.offers["backends"].values())
    real = [
        b.id for b in sorted(installed, key=lambda b: -b.priority) if not b.capabilities.simulated
    ]
    order = [*(real if config.backends is None else config.backends), *config.placement.values()]
    evaluate: Evaluator = reference.evaluate
    active, left_out = [], {}
    for backend_id in dict.fromkeys([*(b for b in order if b != reference.id), reference.id]):
        backend: IBackend = registry.get("backends", backend_id)
        options = backend_options(config, backend)
        try:
            allocator = _allocator(backend, config)
            runtime, lock = devices.open(backend, options)
        except BackendUnavailable as error:
            if backend_id in named or backend_id in config.backend_options or backend is reference:
                raise
            left_out[backend_id] = str(error)
            continue
        caches = config.cache and backend.capabilities.caching
        context = ModelContext(
            name=name,
            options=options,
            threads=config.threads,
            limits=config.limits,
            evaluate=evaluate,
            compile=compile_body,
            allocator=allocator,
            planner=registry.get("planners", config.planner),
            cache_dir=config.cache_dir / backend_id if caches else None,
            runtime=runtime,
        )
        by_default = config.backends is None and backend is not reference and backend_id in real
        active.append(ActiveBackend(backend, context, lock, by_default or backend_id in named))
    return active, left_out


def _allocator(backend: IBackend, config: RuntimeConfig) -> IAllocator:
    can, subject = backend.capabilities, f'the backend "{backend.id}"'
    allocator = config.allocators.get(backend.id)
    if allocator is not None:
        if not can.externally_managed_memory:
            raise ConfigError(f"{subject} does not take an allocator")
        if refusal := backend.check_allocator(allocator):
            raise ConfigError(f"{subject} refuses the allocator: {refusal.reason}")
    if config.protected and not can.reference:
        if not can.protected_memory:
            raise BackendUnavailable(f"{subject} has no protected memory")
        if allocator is None or allocator.source is not MemorySource.PROTECTED:
            raise BackendUnavailable(f"{subject} needs an allocator of protected memory")
    return backend.default_allocator() if allocator is None else allocator
