"""Compiles a model for one shape signature: trace, simplify, then partition among the backends."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from nnweave.backend import HOST, HostAllocator, ITensorManager
from nnweave.config import RuntimeConfig
from nnweave.execution.program import Program
from nnweave.execution.resources import Resources
from nnweave.graph_model import spec_of
from nnweave.importing import trace
from nnweave.ir import Array, Bindings, Dim, Graph, Guard, NeedsSpecialization, Origin, State
from nnweave.ir.dims import symbols_of
from nnweave.model import IModel, TensorSpec
from nnweave.observer import IExecutionObserver
from nnweave.partitioning.explanation import PlacementRecord
from nnweave.placement.backends import activate
from nnweave.placement.devices import Devices
from nnweave.shape_signatures import (
    GuardFailure,
    ShapeSignature,
    check_guards,
    loosen_unused,
    spelled,
)
from nnweave.weights import WeightStore


class CompileRequest(NamedTuple):
    signature: ShapeSignature
    pinned: Mapping[int, Array]
    """By position, the inputs whose values decide the form of the graph."""
    stretch: bool
    """Whether a size that depends on data may be 1 and broadcast."""
    outcomes: Mapping[Dim, bool]
    """Of the conditions on sizes, in the order in which tracing meets them."""

    @property
    def key(self) -> Hashable:
        """Made of plain values, so that its `repr` can key the disk cache too."""
        pinned = tuple((position, x.shape, x.tobytes()) for position, x in self.pinned.items())
        return spelled(self.signature), pinned, self.stretch, *self.outcomes.values()


class Specialization(NamedTuple):
    """The model, compiled for one request."""

    program: Program
    signature: ShapeSignature
    outputs: Sequence[TensorSpec]
    states: Sequence[State]
    pinned: Mapping[int, Array]
    record: PlacementRecord


class BrokenGuards(NamedTuple):
    """Nothing was compiled, as the call's sizes broke one of these guards. Other sizes may not."""

    guards: Mapping[Guard, Origin | None]


class NeedsPinning(NamedTuple):
    """Tracing needs the values of these inputs. If it had them already, it needs fixed shapes."""

    inputs: frozenset[int] = frozenset()
    origin: Origin | None = None


class NeedsOutcome(NamedTuple):
    """Tracing needs to know whether this is 1 or 0 for the call's sizes."""

    condition: Dim


CompileResult: TypeAlias = Specialization | BrokenGuards | NeedsPinning | NeedsOutcome


class Compiler:
    """Owns a session's backend contexts, tensor managers and executor until `close`."""

    def __init__(self, devices: Devices, config: RuntimeConfig, name: str) -> None:
        registry = self.registry = devices.registry
        self.config = config
        self._devices = devices  # they close when the last reference goes
        executor = registry.get("executors", config.executor)()
        self._host_manager = registry.get("tensor_managers", config.tensor_manager)
        self._planner = registry.get("planners", config.planner)
        self.resources = Resources(name, executor, self._create_host_manager, config.limits)
        self.weights = WeightStore()
        self.backends, self.left_out = activate(
            devices, config, name, self._compile_body, self.weights
        )
        self._record = PlacementRecord()
        self.traced_bytes = 0
        """The size of the latest graph's weights, which only the garbage collector can free."""

    def compile(
        self,
        model: IModel,
        outputs: Sequence[str] | None,
        probers: Sequence[IExecutionObserver],
        request: CompileRequest,
        sizes: Bindings,
    ) -> CompileResult:
        """One call at a time. `sizes` are those of the call that needs the specialization."""
        # A warm load does without these.
        from nnweave.passes import simplify
        from nnweave.passes.caches import update_caches_in_place
        from nnweave.placement.composites import keeps_whole
        from nnweave.placement.programs import make_program
        from nnweave.probes import add_probes
        from nnweave.selectors import check_selectors

        config, evaluate = self.config, self._devices.reference.evaluate
        self.traced_bytes = 0
        try:
            imported = trace(
                model,
                request.signature,
                evaluate,
                config.limits,
                pinned=request.pinned,
                outcomes=request.outcomes,
                outputs=outputs,
                float_io=config.float_io,
                stretch=request.stretch,
                keeps_whole=partial(keeps_whole, self.backends, config),
            )
        except NeedsSpecialization as need:
            pinning = NeedsPinning(need.inputs, need.origin)
            return NeedsOutcome(need.condition) if need.condition else pinning
        graph = imported.graph
        self.traced_bytes = self.weights.model_bytes = graph.constant_bytes
        try:
            check_guards(graph.guards, sizes)
        except GuardFailure:
            return BrokenGuards(graph.guards)
        record = self._record = PlacementRecord()
        record.add_file(graph)
        if config.placement or config.ranks:
            check_selectors((*config.placement, *config.ranks), graph)
        for observer in probers:
            add_probes(graph, observer, evaluate)
        simplify(graph, evaluate)
        specs = [*map(spec_of, imported.output_names, graph.outputs)]
        update_caches_in_place(graph, evaluate)
        if request.pinned:
            loosen_unused(graph, len(request.signature))
        signature = tuple(x.shape for x in graph.inputs[: len(request.signature)])
        states = [replace(state, initial=state.initial.copy()) for state in graph.states]
        symbols = symbols_of(dim for x in graph.inputs for dim in x.shape)
        with self.weights.sharing():
            program = make_program(graph, symbols, self.backends, config, self.resources, record)
        return Specialization(program, signature, specs, states, request.pinned, record)

    def close(self) -> None:
        """Every step happens even if one raises."""
        contexts = [backend.context for backend in self.backends if backend.must_unload]
        # Contexts point back here; without them all is freed at once, and not by the collector.
        self.backends = []
        with ExitStack() as steps:  # they run from the last to the first
            for context in reversed(contexts):
                steps.callback(context.runtime.after_unload, context)
            steps.callback(self.resources.close)
            for context in reversed(contexts):
                steps.callback(context.runtime.before_unload, context)
        for context in contexts:
            context.state = None
        del self._devices, self.resources, self.weights

    def _create_host_manager(self) -> ITensorManager:
        """Backends that work in host memory share one arena, so one's allocator serves them all."""
        allocators = self.config.allocators
        backends = (b for b in self.backends if b.id in allocators and b.is_open)
        owners = ["host", *(b.id for b in backends if b.factories[0] is HOST)]
        given = (allocators[name] for name in owners if name in allocators)
        manager: ITensorManager = self._host_manager(next(given, HostAllocator()), self._planner)
        return manager

    def _compile_body(self, body: Graph) -> Program:
        """Workloads of control flow call this during `compile`."""
        from nnweave.placement.programs import make_program

        return make_program(
            body, body.symbols, self.backends, self.config, self.resources, self._record
        )
