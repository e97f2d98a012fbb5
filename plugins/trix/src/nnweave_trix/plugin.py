"""The entry point. The rest, and pydantic, are imported once they are used."""

import weakref
from collections.abc import Sequence
from importlib import import_module
from pathlib import PurePath
from typing import Any

from nnweave import Command, hookimpl
from nnweave.backend import (
    BackendCapabilities,
    IBackend,
    ILayerSupport,
    IProfilingContext,
    IRuntimeContext,
    IWorkload,
    IWorkloadFactory,
    ModelContext,
    OptimizationViews,
)
from nnweave.errors import UnsupportedError
from nnweave.formats import ILoader, IModel, LoadOptions, ModelSource
from nnweave.ir import Graph
from nnweave.lazy import cached_property
from nnweave_trix import MAGIC


class Trix(IBackend):
    id = "trix"
    capabilities = BackendCapabilities(
        dynamic_shapes=True, concurrent_runs=True, caching=True, simulated=True
    )

    @cached_property
    def options_type(self) -> type[Any]:  # type: ignore[override]
        from nnweave_trix.options import TrixOptions

        return TrixOptions

    def create_runtime_context(self, options: Any) -> IRuntimeContext:
        from nnweave_trix.workloads import SharedDevices

        return SharedDevices(options)

    def create_model_context(self, context: ModelContext) -> weakref.WeakSet[IWorkload]:
        """The session's registered programs."""
        return weakref.WeakSet()

    def create_profiling_context(self, context: ModelContext) -> IProfilingContext:
        from nnweave_trix.profiling import COUNTERS

        profiling = IProfilingContext()
        profiling.counters = COUNTERS
        return profiling

    def cache_key(self, context: ModelContext) -> str:
        """A program depends on nothing but the model and the options."""
        return ""

    def layer_support(self, context: ModelContext) -> ILayerSupport:
        from nnweave_trix.compiler import LayerSupport

        return LayerSupport(context.options)

    def optimize_subgraph(self, part: Graph, context: ModelContext) -> OptimizationViews:
        from nnweave_trix.workloads import substitute_regions

        return substitute_regions(part, context)

    def workload_factory(self, context: ModelContext) -> IWorkloadFactory:
        from nnweave_trix.workloads import WorkloadFactory

        return WorkloadFactory(context)


class ProgramLoader(ILoader):
    name = "trix"
    suffixes = (".trix", ".tvn")

    def recognizes(self, source: ModelSource) -> bool:
        return source.head.startswith(MAGIC)

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_trix.bulk import ProgramModel

        if source.name.lower().endswith(".tvn") and not self.recognizes(source):
            raise UnsupportedError(
                "a .tvn file holds code for Samsung's NPU, whose instruction set is not public, so "
                "nnweave cannot run it; load the quantized model that it was made from, or compile "
                "that to nnweave's own format with `nnweave trix compile`"
            )
        return ProgramModel(PurePath(source.name).name, source.data, options.limits)


@hookimpl
def nnweave_backends() -> Sequence[IBackend]:
    return [Trix()]


@hookimpl
def nnweave_loaders() -> Sequence[ILoader]:
    return [ProgramLoader()]


@hookimpl
def nnweave_commands() -> Sequence[Command]:
    summary = "Compile and inspect programs for the trix NPU."
    return [Command("trix", summary, lambda: import_module("nnweave_trix.command").command)]
