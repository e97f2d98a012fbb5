"""Finds what a model keeps between runs, and its first values.

A file's signatures share its resource variables, so what one of them may fold to a constant depends
on all the others.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Builder, Value
from nnweave_tflite.read.call import Variables
from nnweave_tflite.read.file import Subgraph
from nnweave_tflite.read.operators.control import assigned_flag, initialized_flag
from nnweave_tflite.read.resources import ResourceUse, resource_use
from nnweave_tflite.read.tracing import Tracer


def declare_variables(
    b: Builder, tracer: Tracer, entry: Subgraph, others: Iterable[Subgraph]
) -> Variables:
    """The states of `entry`. `others` are the subgraphs that may run between its runs."""
    variables: Variables = {}
    for subgraph in tracer.file.reachable(entry, through_initializers=False):
        for tensor in subgraph.tensors:
            if tensor.is_variable and tensor not in subgraph.inputs:
                initial = tensor.initial_state(tensor.shape)
                variables[tensor.name] = b.state(tensor.name, initial, tensor.quant)
    return variables | _declare_resources(b, tracer, entry, others)


def _declare_resources(
    b: Builder, tracer: Tracer, entry: Subgraph, others: Iterable[Subgraph]
) -> Variables:
    """A state for each resource whose value in one run may matter to a later run."""
    file = tracer.file
    variables: Variables = {}
    own = resource_use(file, entry)
    if not (own.named or own.initializers):
        return variables
    uses = [own, *(resource_use(file, subgraph) for subgraph in others)]
    indices = dict.fromkeys(index for use in uses for index in use.initializers)
    initializers = {index: resource_use(file, file.subgraph(index)) for index in indices}
    named = set(own.named)
    live_in = set().union(*(use.live_in for use in uses))
    if _can_initialize_at_load(uses, initializers):
        initial = _initial_resources(b, tracer, own.initializers)
    else:
        initial = {}
        uses += initializers.values()
        live_in.update(*(initializer.named for initializer in initializers.values()))
        for index in own.initializers:
            named |= initializers[index].named
            variables |= _declare_flag(b, initialized_flag(file.subgraph(index)))
    assigned = {name: tensor for use in uses for name, tensor in use.assigned.items()}
    for name in [*initial, *sorted(named - initial.keys())]:
        if name in initial:
            data, value = initial[name]
            if name in assigned and name in named:
                variables[name] = b.state(name, data, value.quant)
            else:
                tracer.unchanging[name] = b.constant(data, quant=value.quant)
        elif name in assigned and name in live_in:
            tensor = assigned[name]
            tensor.checked_bytes(tracer.limits)
            zeros = tensor.initial_state((*tensor.shape, 2) if tensor.is_complex else tensor.shape)
            variables[name] = b.state(name, zeros, tensor.quant)
            variables |= _declare_flag(b, assigned_flag(name))
    return variables


def _declare_flag(b: Builder, name: str) -> Variables:
    return {name: b.state(name, np.array(False))}


def _can_initialize_at_load(uses: list[ResourceUse], initializers: dict[int, ResourceUse]) -> bool:
    """Whether no signature can get at a variable without running its initializers first."""
    return all(
        index in use.initializers or use.named.isdisjoint(initializer.named)
        for use in uses
        for index, initializer in initializers.items()
    )


def _initial_resources(
    b: Builder, tracer: Tracer, initializers: Sequence[int]
) -> dict[str, tuple[Array, Value]]:
    """Run the subgraphs that CALL_ONCE names."""
    scratch = Builder(b.evaluate)
    variables: Variables = {}
    for index in initializers:
        tracer.trace(index, scratch, [], variables)
    graph = scratch.finish(variables.values())
    tracer.limits.check_graph(graph)
    arrays = {value: value.data for value in graph.values() if value.data is not None}
    for node in graph.nodes:
        if not node.op.pure or node.op.binds:
            raise UnsupportedError(f"{node}: a variable's first value must be a constant")
        results = b.evaluate(node, [arrays[value] for value in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
    return {name: (np.asarray(arrays[value]), value) for name, value in variables.items()}
