"""A session's backends, from load to unload."""

from __future__ import annotations

from contextlib import ExitStack

from nnweave.backend import HOST, HostAllocator, ITensorManager, ModelContext
from nnweave.config import RuntimeConfig
from nnweave.execution.program import Program
from nnweave.execution.resources import Resources
from nnweave.ir import Graph
from nnweave.ir.dims import symbols_of
from nnweave.placement.backends import Devices, activate
from nnweave.placement.explanation import PlacementRecord


class Compiler:
    """Owns a session's backend contexts, tensor managers and executor until `close`."""

    def __init__(self, devices: Devices, config: RuntimeConfig, name: str) -> None:
        registry = self.registry = devices.registry
        self.config = config
        self._devices = devices  # they close when the last reference goes
        self.evaluate = devices.reference.evaluate
        executor = registry.get("executors", config.executor)()
        self._host_manager = registry.get("tensor_managers", config.tensor_manager)
        self._planner = registry.get("planners", config.planner)
        self.resources = Resources(name, executor, self._create_host_manager, config.limits)
        self._record = PlacementRecord()
        self.backends, self.left_out = activate(devices, config, name, self._compile_body)
        self._opened: list[ModelContext] = []

    def open(self) -> None:
        for active in self.backends:
            active.context.runtime.before_load(active.context)
            self._opened.append(active.context)
            active.context.state = active.backend.create_model_context(active.context)

    def announce_loaded(self) -> None:
        for active in self.backends:
            active.context.runtime.after_load(active.context)

    def close(self) -> None:
        """Every step happens even if one raises."""
        contexts = self._opened
        # Contexts point back here; without them all is freed at once, and not by the collector.
        self._opened = []
        self.backends = []
        with ExitStack() as steps:  # they run from the last to the first
            for context in reversed(contexts):
                steps.callback(context.runtime.after_unload, context)
            steps.callback(self.resources.close)
            for context in reversed(contexts):
                steps.callback(context.runtime.before_unload, context)
        for context in contexts:
            context.state = None
        del self._devices, self.resources

    def compile(self, graph: Graph, record: PlacementRecord) -> Program:
        """One call at a time. Bodies are compiled meanwhile, by the workloads that run them."""
        self._record = record
        return self._compile(graph, symbols_of(dim for x in graph.inputs for dim in x.shape))

    def _create_host_manager(self) -> ITensorManager:
        """Backends that work in host memory share one arena, so one's allocator serves them all."""
        owners = ["host", *(b.id for b in self.backends if b.factories[0] is HOST)]
        given = (self.config.allocators[name] for name in owners if name in self.config.allocators)
        manager: ITensorManager = self._host_manager(next(given, HostAllocator()), self._planner)
        return manager

    def _compile_body(self, graph: Graph) -> Program:
        return self._compile(graph, graph.symbols)

    def _compile(self, graph: Graph, symbols: frozenset[str]) -> Program:
        from nnweave.placement.programs import make_program  # a warm load does without

        return make_program(
            graph, symbols, self.backends, self.config, self.resources, self._record
        )
