"""The backends that one session uses, in order of preference."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nnweave.backend import (
    HOST,
    NEEDS_FIXED_SHAPES,
    IAllocator,
    IBackend,
    IDevice,
    ILayerSupport,
    IProfilingContext,
    IProgram,
    ITensorHandleFactory,
    IWeightStore,
    IWorkloadFactory,
    MemorySource,
    ModelContext,
    Refusal,
)
from nnweave.config import RuntimeConfig, backend_options
from nnweave.errors import BackendUnavailable, ConfigError, Error
from nnweave.ir import Composite, Graph, Guard, NeedsSpecialization, Node, bounds
from nnweave.lazy import cached_property
from nnweave.placement.devices import Devices
from nnweave.registry import Registry


class ActiveBackend:
    """A backend as one session uses it. Its device opens only when the session needs it."""

    def __init__(
        self,
        backend: IBackend,
        context: ModelContext,
        devices: Devices,
        left_out: dict[str, str],
        *,
        named: bool,
        required: bool,
        on_trial: bool,
    ) -> None:
        self.backend, self.context = backend, context
        self.id, self.capabilities = backend.id, backend.capabilities
        self.is_reference = backend.capabilities.reference
        self.named = named
        """Whether the user chose it, by name or by leaving the choice open; see `strict`."""
        self.required = required
        """Whether it opens at load, and the load fails without it."""
        self.on_trial = on_trial
        """Whether it gets only the nodes that stored timings show it to run faster."""
        self.lock: Any = None
        self.is_open = False
        self.must_unload = False
        self._devices = weakref.proxy(devices)  # a stray job must not keep them from closing
        self._left_out = left_out
        self._has_loaded = self._is_observed = False

    def open(self) -> bool:
        """Whether the backend is available. One call at a time."""
        if self.is_open or self.id in self._left_out:
            return self.is_open
        context = self.context
        try:
            device = self._devices.open(self.backend, context.options)
        except BackendUnavailable as error:
            if self.required:
                raise
            self._left_out[self.id] = str(error)
            return False
        context.runtime, self.lock = device.context, device.lock
        with self.blamed("to load the model"):
            if not self.must_unload:  # else Ctrl-C has interrupted an earlier call
                context.runtime.before_load(context)
                self.must_unload = True
            context.state = self.backend.create_model_context(context)
        if self._has_loaded:
            context.runtime.after_load(context)
        self.is_open = True
        if self._is_observed:
            self.profiling.enable(True)
        return True

    @contextmanager
    def blamed(self, purpose: str) -> Iterator[None]:
        """Makes what a driver raises one of our errors."""
        try:
            yield
        except (Error, NeedsSpecialization, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise Error(f'the backend "{self.id}" failed {purpose}: {cause}') from error

    def announce_loaded(self) -> None:
        self._has_loaded = True
        if self.is_open:
            self.context.runtime.after_load(self.context)

    def set_observed(self, is_observed: bool) -> None:
        self._is_observed = is_observed
        if self.is_open:
            self.profiling.enable(is_observed)

    @cached_property
    def factories(self) -> Sequence[ITensorHandleFactory]:
        with self.blamed("to open its memory"):
            return self.backend.handle_factories(self.context)

    @cached_property
    def device(self) -> IDevice | None:
        return self.factories[0] if isinstance(self.factories[0], IDevice) else None

    @cached_property
    def workload_factory(self) -> IWorkloadFactory | None:
        return self.backend.workload_factory(self.context)

    @cached_property
    def profiling(self) -> IProfilingContext:
        return self.backend.create_profiling_context(self.context)

    @cached_property
    def _support(self) -> ILayerSupport:
        return self.backend.layer_support(self.context)

    @property
    def has_own_memory(self) -> bool:
        return self.factories[0] is not HOST

    def check(self, node: Node) -> Refusal | None:
        """The backend's answer, unless its capabilities give it already."""
        from nnweave.ops import Linear

        is_known = self.capabilities.reference or node.op.kind in self.capabilities.composites
        if isinstance(node.op, Composite) and not is_known:
            return Refusal(f"takes {node.op.kind} only as its decomposition")
        if not self.open():
            return Refusal("is unavailable")
        if not self.capabilities.dynamic_shapes and node.symbols:
            return Refusal(NEEDS_FIXED_SHAPES)
        if (
            not self.capabilities.non_constant_weights
            and isinstance(node.op, Linear)
            and any(value.data is None for value in node.inputs[1:])
        ):
            return Refusal("needs constant weights")
        if self.device:
            self.device.refuse_if_inherited()
            most = self.device.max_buffer_bytes
            for value in (*node.inputs, *node.outputs):
                if bounds(value.type.nbytes)[0] > most:
                    return Refusal(
                        f"has buffers of at most {most:,} bytes, too few for {value.type}"
                    )
        return self._support.check(node)

    def size_guards(self, node: Node) -> list[Guard]:
        """A shape that breaks one is compiled again, and `check` then sees the sizes."""
        if not self.device:
            return []
        most, subject = self.device.max_buffer_bytes, f"the largest buffer of {self.id}"
        sizes = (value.type.nbytes for value in (*node.inputs, *node.outputs))
        return [Guard(most, size, False, subject) for size in sizes if bounds(size)[1] > most]


def activate(
    devices: Devices,
    config: RuntimeConfig,
    name: str,
    compile_body: Callable[[Graph], IProgram],
    weights: IWeightStore,
) -> tuple[list[ActiveBackend], dict[str, str]]:
    """The backends for a session, not yet open, and a record of why any are left out."""
    registry, reference = devices.registry, devices.reference
    for backend_id in (*config.backend_options, *config.allocators.keys() - {"host"}):
        registry.get("backends", backend_id)
    named = [*(config.backends or ()), *config.placement.values()]
    defaults = _default_order(registry, config) if config.backends is None else []
    order = [backend_id for backend_id in (*defaults, *named) if backend_id != reference.id]
    active: list[ActiveBackend] = []
    left_out: dict[str, str] = {}
    for backend_id in dict.fromkeys([*order, reference.id]):
        backend: IBackend = registry.get("backends", backend_id)
        options = backend_options(config, backend)
        required = backend_id in (*named, *config.backend_options, reference.id)
        try:
            allocator = _allocator(backend, config)
        except BackendUnavailable as error:
            if required:
                raise
            left_out[backend_id] = str(error)
            continue
        caches = config.cache and backend.capabilities.caching
        context = ModelContext(
            name=name,
            options=options,
            threads=config.threads,
            precision=config.precision,
            limits=config.limits,
            evaluate=reference.evaluate,
            compile=compile_body,
            weights=weights,
            allocator=allocator,
            planner=registry.get("planners", config.planner),
            cache_dir=config.cache_dir / backend_id if caches else None,
            runtime=None,
        )
        is_default = backend_id in defaults and backend is not reference
        is_named = is_default or backend_id in named
        on_trial = backend.capabilities.opt_in and backend_id not in (config.backends or ())
        active.append(
            ActiveBackend(
                backend,
                context,
                devices,
                left_out,
                named=is_named,
                required=required,
                on_trial=on_trial,
            )
        )
    return active, left_out


def _default_order(registry: Registry, config: RuntimeConfig) -> list[str]:
    """By priority: none that is simulated, and those that are opt-in only if they have timings."""
    timed: Container[str] = ()
    if config.scheduler == "cost":
        from nnweave.timings import Timings

        timed = Timings.read(config.timings_path).backends
    ranked = sorted(registry.offers["backends"].values(), key=lambda backend: -backend.priority)
    real = (backend for backend in ranked if not backend.capabilities.simulated)
    return [
        backend.id for backend in real if not backend.capabilities.opt_in or backend.id in timed
    ]


def _allocator(backend: IBackend, config: RuntimeConfig) -> IAllocator:
    can = backend.capabilities
    subject = f'the backend "{backend.id}"'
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
