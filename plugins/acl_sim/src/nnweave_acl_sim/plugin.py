"""The entry point. The rest is imported once a session names the backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nnweave import hookimpl
from nnweave.backend import (
    BackendCapabilities,
    HostAllocator,
    IAllocator,
    IBackend,
    ILayerSupport,
    IProfilingContext,
    IRuntimeContext,
    ITensorHandleFactory,
    IWorkloadFactory,
    MemorySource,
    ModelContext,
    OptimizationViews,
    Refusal,
)
from nnweave.ir import Graph
from nnweave.lazy import cached_property
from nnweave.memory import ALIGNMENT

if TYPE_CHECKING:
    from nnweave_acl_sim.options import AclOptions


class DeviceAllocator(HostAllocator):
    """The host's heap stands in for buffers that a device's driver would give."""

    source = MemorySource.DMA_BUF


class Device(IRuntimeContext):
    def __init__(self, options: AclOptions) -> None:
        memory = "shared" if options.shared_memory else "its own"
        self.devices = (f"a simulated {options.layout} device with {memory} memory",)

    def after_load(self, model: ModelContext) -> None:
        model.state.free_unused()

    def after_unload(self, model: ModelContext) -> None:
        # The core closes only the tensor managers that a plan has used.
        if model.state:
            model.state.close()


class AclSim(IBackend):
    """It has one queue, so it does not claim concurrent runs, and the core takes turns on it."""

    id = "acl_sim"
    capabilities = BackendCapabilities(
        dynamic_shapes=True, externally_managed_memory=True, protected_memory=True, simulated=True
    )

    @cached_property
    def options_type(self) -> type[Any]:  # type: ignore[override]
        from nnweave_acl_sim.options import AclOptions

        return AclOptions

    def create_runtime_context(self, options: AclOptions) -> IRuntimeContext:
        return Device(options)

    def create_model_context(self, context: ModelContext) -> ITensorHandleFactory:
        from nnweave_acl_sim.memory import DeviceMemory

        return DeviceMemory(context)

    def create_profiling_context(self, context: ModelContext) -> IProfilingContext:
        from nnweave_acl_sim.workloads import FOOTPRINT, SCRATCH

        profiling = IProfilingContext()
        profiling.counters = FOOTPRINT, SCRATCH
        return profiling

    def handle_factories(self, context: ModelContext) -> Sequence[ITensorHandleFactory]:
        return (context.state,)

    def layer_support(self, context: ModelContext) -> ILayerSupport:
        from nnweave_acl_sim.support import LayerSupport

        return LayerSupport()

    def optimize_subgraph(self, part: Graph, context: ModelContext) -> OptimizationViews:
        from nnweave_acl_sim.factory import fuse_activations

        return fuse_activations(part, context.state)

    def workload_factory(self, context: ModelContext) -> IWorkloadFactory:
        from nnweave_acl_sim.factory import WorkloadFactory

        return WorkloadFactory(context.state)

    def default_allocator(self) -> IAllocator:
        return DeviceAllocator()

    def check_allocator(self, allocator: IAllocator) -> Refusal | None:
        block = allocator.allocate(ALIGNMENT, ALIGNMENT)
        address = block.ctypes.data
        allocator.free(block)
        return Refusal(f"it does not align to {ALIGNMENT} bytes") if address % ALIGNMENT else None


@hookimpl
def nnweave_backends() -> Sequence[IBackend]:
    return [AclSim()]
