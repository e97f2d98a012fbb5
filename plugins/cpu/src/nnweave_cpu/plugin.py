"""The entry point. LLVM and the compiler are imported only once a model needs them."""

import warnings
from typing import Any

from nnweave import Command, hookimpl
from nnweave.backend import (
    BackendCapabilities,
    IBackend,
    ILayerSupport,
    IRuntimeContext,
    IWorkloadFactory,
    ModelContext,
    OptimizationViews,
)
from nnweave.errors import BackendUnavailable
from nnweave.ir import Graph
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class CpuOptions:
    isa: str | None = None
    """A lower instruction set than the best that this machine has, such as "avx2". With
    "native" it is that best one, even if a shipped cache holds only lower ones."""
    winograd: bool = True
    """Whether float convolutions may use Winograd's algorithm, whose rounding errors follow the
    largest value nearby."""


class Machine(IRuntimeContext):
    def __init__(self, options: CpuOptions) -> None:
        from nnweave_cpu.platform.processor import host_target
        from nnweave_cpu.runtime.library import check_code_may_run

        try:
            check_code_may_run(host_target())
        except BackendUnavailable as error:  # unlike a missing device, nobody would expect it
            message = f'the backend "cpu" is unavailable, and others may be far slower: {error}'
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            raise
        self.target = host_target(options.isa)
        self.devices = (f"{self.target.architecture} with {self.target.isa.name}",)


class CpuBackend(IBackend):
    id = "cpu"
    priority = 100
    capabilities = BackendCapabilities(
        dynamic_shapes=True,
        concurrent_runs=True,
        non_constant_weights=True,
        externally_managed_memory=True,
        caching=True,
        any_thread_count=True,
        composites=("Attention", "LogSoftmax", "PackedFullyConnected", "PackedGather"),
    )
    options_type = CpuOptions
    target_options = ("isa",)

    def create_runtime_context(self, options: Any) -> Machine:
        return Machine(options)

    def cache_key(self, context: ModelContext) -> str:
        from nnweave_cpu.runtime.library import code_identity

        return code_identity(context.runtime.target)

    def lesser_cache_keys(self, context: ModelContext) -> list[str]:
        from nnweave_cpu.platform.processor import host_isas, host_target
        from nnweave_cpu.runtime.library import code_identity

        lesser = [] if context.options.isa else host_isas()[1:]
        return [code_identity(host_target(name)) for name in lesser]

    def layer_support(self, context: ModelContext) -> ILayerSupport:
        from nnweave.compiler.lowering import LayerSupport
        from nnweave_cpu.lowering.operators import OPERATORS

        return LayerSupport(OPERATORS, context.runtime.target.converts_halves)

    def optimize_subgraph(self, part: Graph, context: ModelContext) -> OptimizationViews:
        from nnweave_cpu.compilation import compile_partition

        return OptimizationViews.whole(compile_partition(part, context))

    def workload_factory(self, context: ModelContext) -> IWorkloadFactory:
        from nnweave_cpu.compilation import SelectionFactory

        return SelectionFactory(context)


@hookimpl
def nnweave_backends() -> list[IBackend]:
    return [CpuBackend()]


def _export_command() -> Any:
    from nnweave_cpu.export.command import command

    return command


@hookimpl
def nnweave_commands() -> list[Command]:
    return [Command("export", "Compile a model to an object file and a C header.", _export_command)]
