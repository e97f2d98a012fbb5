"""The entry point. pyopencl and the compiler are imported only once a model needs them."""

from typing import Any, Literal

from nnweave import hookimpl
from nnweave.backend import (
    BackendCapabilities,
    IBackend,
    ILayerSupport,
    IProfilingContext,
    IRuntimeContext,
    ITensorHandleFactory,
    ModelContext,
    OptimizationViews,
)
from nnweave.errors import BackendUnavailable
from nnweave.ir import Graph
from nnweave.lazy import dataclass
from nnweave_opencl import NO_DRIVER


@dataclass(frozen=True)
class OpenClOptions:
    device: int | str | None = None
    """Its number in `nnweave plugins`, or a part of its name. By default the first GPU."""
    family: Literal["desktop", "mobile", "cpu"] | None = None
    """Whose tiles to use, in place of those for the device's maker."""
    tune: bool = False
    """Whether to time the tiles for each product that has no stored choice, and store the best."""


class OpenClBackend(IBackend):
    id = "opencl"
    priority = 50
    capabilities = BackendCapabilities(
        dynamic_shapes=True,
        concurrent_runs=True,
        non_constant_weights=True,
        caching=True,
        any_thread_count=True,
        composites=("Attention", "PackedFullyConnected", "PackedGather"),
        opt_in=True,
    )
    options_type = OpenClOptions

    def create_runtime_context(self, options: Any) -> IRuntimeContext:
        try:
            from nnweave_opencl.runtime.discovery import Choice
        except ImportError as error:  # on Windows, pyopencl needs a library of the driver's
            raise BackendUnavailable(f"{NO_DRIVER} ({error})") from error
        return Choice(options.device, options.family)

    def create_profiling_context(self, context: ModelContext) -> IProfilingContext:
        from nnweave_opencl.runtime.device import Timestamps

        return Timestamps(context.runtime.device)

    def handle_factories(self, context: ModelContext) -> list[ITensorHandleFactory]:
        return [context.runtime.device]

    def cache_key(self, context: ModelContext) -> str:
        from nnweave_opencl.runtime.choices import StoredTiles

        return repr((context.runtime.target, StoredTiles(context).identity))

    def layer_support(self, context: ModelContext) -> ILayerSupport:
        from nnweave_opencl.lowering.support import Support

        return Support(context.runtime.target)

    def optimize_subgraph(self, part: Graph, context: ModelContext) -> OptimizationViews:
        from nnweave_opencl.compilation import compile_partition

        return compile_partition(part, context)


@hookimpl
def nnweave_backends() -> list[IBackend]:
    return [OpenClBackend()]
