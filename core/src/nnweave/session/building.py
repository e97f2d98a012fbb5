"""Builds a model for one pattern of shapes: trace, simplify, place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nnweave.execution.plan import check_guards
from nnweave.execution.step import GuardFailure
from nnweave.graph_model import spec_of
from nnweave.importing import trace
from nnweave.ir import Bindings, NeedsSpecialization, State
from nnweave.model import TensorSpec
from nnweave.observer import IExecutionObserver
from nnweave.passes import simplify
from nnweave.placement.assignment import check_selectors
from nnweave.placement.composites import keeps_whole
from nnweave.placement.explanation import PlacementRecord
from nnweave.probes import add_probes
from nnweave.session.loaded import LoadedModel
from nnweave.session.outcomes import Needs, Outcome, Request, Unfit, Variant


def build(
    model: LoadedModel, probers: Sequence[IExecutionObserver], request: Request, sizes: Bindings
) -> tuple[Outcome, int]:
    """The outcome, and the bytes of weights that it leaves for the garbage collector."""
    config, evaluate = model.config, model.compiler.evaluate
    try:
        imported = trace(
            model.parsed(),
            request.pattern,
            evaluate,
            config.limits,
            pinned=request.pinned,
            outputs=model.recipe.outputs,
            float_io=config.float_io,
            stretch=request.stretch,
            keeps_whole=partial(keeps_whole, model.compiler.backends, config),
        )
    except NeedsSpecialization as need:
        return Needs(need.inputs), 0
    graph = imported.graph
    weight_bytes = graph.constant_bytes
    try:
        check_guards(graph.guards, sizes)
    except GuardFailure:
        return Unfit(graph.guards), weight_bytes
    record = PlacementRecord()
    record.add_file(graph)
    if config.placement or config.ranks:
        check_selectors((*config.placement, *config.ranks), graph)
    for observer in probers:
        add_probes(graph, observer, evaluate)
    simplify(graph, evaluate)
    declared = {spec.name: spec for spec in model.declared_outputs}
    outputs = [
        _output_spec(spec_of(name, value), declared.get(name))
        for name, value in zip(imported.output_names, graph.outputs, strict=False)
    ]
    states = [State(state.name, state.initial.copy()) for state in graph.states]
    program = model.compiler.compile(graph, record)
    return Variant(program, outputs, states, request.pinned, record), weight_bytes


def _output_spec(inferred: TensorSpec, declared: TensorSpec | None) -> TensorSpec:
    """With the file's labels, and its names for free sizes, which read better than formulas."""
    if declared is None:
        return inferred
    shape = inferred.shape
    if len(declared.shape) == len(shape):
        shape = tuple(
            name if isinstance(size, str) and isinstance(name, str) else size
            for size, name in zip(shape, declared.shape, strict=True)
        )
    return replace(inferred, shape=shape, labels=declared.labels, sample_rate=declared.sample_rate)
