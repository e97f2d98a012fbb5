"""Ties programs on the devices to the sessions that use them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nnweave.backend import (
    Failure,
    IExecutable,
    IRuntimeContext,
    IWorkload,
    IWorkloadFactory,
    LazySteps,
    ModelContext,
    OptimizationViews,
    StepProfile,
    Substitution,
)
from nnweave.ir import Bindings, Graph, Node, Origin
from nnweave_trix.bulk import Bulk
from nnweave_trix.compiler import compile_regions
from nnweave_trix.context import DevContext
from nnweave_trix.driver import HostAllowance, load_driver
from nnweave_trix.options import TrixOptions
from nnweave_trix.profiling import steps


class SharedDevices(IRuntimeContext):
    """The one `DevContext` of a runtime's sessions, and what each of them has loaded."""

    def __init__(self, options: TrixOptions) -> None:
        self.context = DevContext(load_driver(options), options.deadline)
        self.devices = [device.name for device in self.context.devices]

    def before_unload(self, model: ModelContext) -> None:
        for workload in list(model.state or ()):
            workload.unregister()

    def close(self) -> None:
        _without_waiting(self.context.close, self.context.is_busy())


def _unregister(devices: DevContext, model_id: int) -> None:
    _without_waiting(partial(devices.unregister_model, model_id), devices.is_busy(model_id))


def _without_waiting(release: Callable[[], None], is_busy: bool) -> None:
    """Call `release`, in another thread if it would have to wait for a request.

    A timeout or Ctrl-C can leave a request running. The garbage collector must not wait for
    that, since it may be collecting in the very worker that has the request.
    """
    if is_busy:
        threading.Thread(target=release, name="trix release", daemon=True).start()
    else:
        release()


class BulkWorkload(IWorkload, IExecutable):
    """A registered program. It serves any batch, and leaves the devices when it is dropped."""

    def __init__(
        self, program: bytes, model: ModelContext, origins: tuple[Origin, ...] | None = None
    ) -> None:
        """`origins` replace those in a program that was compiled from another file."""
        self._program = program
        self._model = model
        self._origins = origins
        self._devices: DevContext = model.runtime.context
        # The whole cache, not our folder in it, so that the host's kernels are compiled only once.
        cache_dir = model.cache_dir and model.cache_dir.parent
        self._id = self._devices.register_model(
            program, HostAllowance(model.threads, cache_dir, model.limits)
        )
        self.unregister = weakref.finalize(self, _unregister, self._devices, self._id)
        self.unregister.atexit = False
        model.state.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """The cache keeps the program, and a later load registers it again."""
        return BulkWorkload, (self._program, self._model, self._origins)

    def bind(self, sizes: Bindings) -> IExecutable:
        return self

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        self._devices.request_run(self._id, inputs, outputs)

    def profile(
        self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any
    ) -> Sequence[StepProfile]:
        requests = self._devices.request_run(self._id, inputs, outputs)
        return LazySteps(partial(steps, requests, self._origins))


class WorkloadFactory(IWorkloadFactory):
    """For programs that were compiled ahead."""

    def __init__(self, model: ModelContext) -> None:
        self._model = model

    def create_workload(self, node: Node) -> IWorkload:
        assert isinstance(node.op, Bulk)
        return BulkWorkload(node.op.program, self._model, node.origins)


def substitute_regions(part: Graph, model: ModelContext) -> OptimizationViews:
    substitutions, failed = [], []
    for outcome in compile_regions(part, model.options):
        if isinstance(outcome, Failure):
            failed.append(outcome)
        else:
            nodes, program = outcome
            substitutions.append(Substitution(BulkWorkload(program, model), nodes))
    compiled = [node for node in part.nodes if isinstance(node.op, Bulk)]
    return OptimizationViews(substitutions, failed, untouched=compiled)
