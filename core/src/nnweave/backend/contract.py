"""A backend: what it is, what it accepts, and the objects that it creates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnweave.backend.context import IProfilingContext, IRuntimeContext, ModelContext
from nnweave.backend.memory import HOST, HostAllocator, IAllocator, ITensorHandleFactory
from nnweave.backend.optimization import OptimizationViews
from nnweave.backend.workload import IWorkload
from nnweave.ir import Array, Graph, Node
from nnweave.lazy import dataclass

API_VERSION = (1, 2)
"""A backend loads if it has the same major version and a minor version that is no newer."""


@dataclass(frozen=True)
class BackendCapabilities:
    """What a backend can do. Each docstring says how the core acts on it."""

    dynamic_shapes: bool = False
    """Without it, the backend sees only fixed shapes: the model is compiled for each one."""
    concurrent_runs: bool = False
    """Without it, a runtime calls one of the backend's executables at a time."""
    non_constant_weights: bool = False
    """Without it, convolutions and matrix products with computed weights go elsewhere."""
    preimported_io: bool = True
    """Without it, the backend gets copies of the caller's buffers, never the buffers."""
    externally_managed_memory: bool = False
    """Without it, a custom allocator is refused."""
    protected_memory: bool = False
    """Without it, the backend is left out in protected mode."""
    caching: bool = False
    """With it, the model context has a folder for cache files."""
    simulated: bool = False
    """With it, the backend is used only when named."""
    reference: bool = False
    """With it, the backend comes last, and its `evaluate` folds constants and is the oracle."""
    any_thread_count: bool = False
    """With it, a cached model serves any `threads`, which workloads must not keep a copy of."""
    composites: tuple[str, ...] = ()
    """The kinds of composite operator that the backend is offered whole. Others are decomposed."""
    opt_in: bool = False
    """With it, the backend is used only when named, or where stored timings show it faster."""


class Refusal(NamedTuple):
    """Why a backend declines, in words for the user: "needs int8, got float32"."""

    reason: str


NEEDS_FIXED_SHAPES = "needs fixed shapes"
"""A refusal with just this reason has the model specialized for each call's exact shapes."""


class ILayerSupport(ABC):
    @abstractmethod
    def check(self, node: Node) -> Refusal | None:
        """Accept a node by returning `None`. It must be cheap and change nothing."""


class IWorkloadFactory(ABC):
    @abstractmethod
    def create_workload(self, node: Node) -> IWorkload:
        """Prepare an accepted node. Its executables get all its inputs, constants too."""


@dataclass
class NoOptions:
    """The options of a backend that has none."""


class IBackend(ABC):
    """A stateless factory, cheap to import and create. Keep heavy imports inside the methods.

    The least that works is an `id`, `layer_support`, and either `workload_factory` or an
    `optimize_subgraph` that leaves nothing untouched.
    """

    id: str
    api_version: tuple[int, int] = API_VERSION
    priority: int = 0
    """Unless the user gives an order, higher priorities are asked first."""
    capabilities: BackendCapabilities = BackendCapabilities()
    options_type: type[Any] = NoOptions
    """A dataclass or pydantic model with defaults, against which users' options are validated."""
    target_options: tuple[str, ...] = ()
    """Fields of that dataclass whose whole effect `cache_key` covers, such as a chosen target."""

    @abstractmethod
    def layer_support(self, context: ModelContext) -> ILayerSupport:
        """What this backend accepts under the context's options."""

    def optimize_subgraph(self, part: Graph, context: ModelContext) -> OptimizationViews:
        """Fuse or compile a partition: a copy of some accepted nodes, with its own constants.

        No node in it binds a symbol. Guards added to `part.guards` are checked for each shape.
        """
        return OptimizationViews(untouched=part.nodes)

    def workload_factory(self, context: ModelContext) -> IWorkloadFactory | None:
        """Prepares the nodes that `optimize_subgraph` left untouched, and those that bind."""
        return None

    def create_runtime_context(self, options: Any) -> IRuntimeContext:
        """Open the devices, once per runtime and set of options, or raise `BackendUnavailable`.

        Unless the user names the backend, this waits until a session has a node to offer it.
        """
        return IRuntimeContext()

    def create_model_context(self, context: ModelContext) -> Any:
        """Whatever the backend keeps for one session; it becomes `context.state`."""
        return None

    def create_profiling_context(self, context: ModelContext) -> IProfilingContext:
        """Describes the counters that this backend's `StepProfile`s carry."""
        return IProfilingContext()

    def handle_factories(self, context: ModelContext) -> Sequence[ITensorHandleFactory]:
        """The kinds of memory that the executables can use, best first."""
        return (HOST,)

    def default_allocator(self) -> IAllocator:
        """Becomes `context.allocator` unless the user brings one."""
        return HostAllocator()

    def check_allocator(self, allocator: IAllocator) -> Refusal | None:
        """Accept the user's allocator by returning `None`."""
        return None

    def cache_key(self, context: ModelContext) -> str | None:
        """Let whole prepared models be cached, by naming all else that decides the workloads.

        The core's key has the model, the options and the plugins' source; add the processor or a
        compiler's version. Workloads are then pickled, and get back read-only arrays aligned to 64
        bytes and the loading session's `ModelContext`. One that cannot be pickled is not cached.
        Without a key, only models of which the backend computes nothing are cached.
        """
        return None

    def lesser_cache_keys(self, context: ModelContext) -> Sequence[str]:
        """The `cache_key` of each lesser machine whose workloads run here too, best first.

        They are tried in a cache that `nnweave compile` has made.
        """
        return ()

    def evaluate(self, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        """Compute one node with fixed shapes. Only a reference backend is asked."""
        raise NotImplementedError
