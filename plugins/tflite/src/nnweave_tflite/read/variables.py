"""Finds what a model keeps between runs, and its first values."""

import numpy as np

from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Builder, Value
from nnweave_tflite.read.call import Variables
from nnweave_tflite.read.file import File, Subgraph
from nnweave_tflite.read.operators.control import resource_name
from nnweave_tflite.read.tracing import Tracer


def declare_variables(b: Builder, tracer: Tracer, entry: Subgraph) -> dict[str, Value]:
    """Make a state of each variable tensor, and of each resource that is assigned in a run."""
    subgraphs = tracer.file.reachable(entry, through_initializers=False)
    variables: Variables = {}
    for subgraph in subgraphs:
        for tensor in subgraph.tensors:
            if tensor.is_variable and tensor not in subgraph.inputs:
                initial = tensor.initial_state(tensor.shape)
                variables[tensor.name] = b.state(tensor.name, initial, tensor.quant)
    assigned = set().union(*(_assigned(tracer.file, subgraph) for subgraph in subgraphs))
    for name, (data, value) in _initial_resources(b, tracer, subgraphs).items():
        if name in assigned or None in assigned:
            variables[name] = b.state(name, data, value.quant)
        else:
            tracer.unchanging[name] = b.constant(data, quant=value.quant)
    return variables


def _assigned(file: File, subgraph: Subgraph) -> set[str | None]:
    """The resources that a subgraph assigns. `None` is one that it gets as an input."""
    names = {
        operation.outputs[0]: resource_name(file, operation)
        for operation in subgraph.operations
        if operation.origin.kind == "VAR_HANDLE" and operation.options and operation.outputs
    }
    return {
        names.get(handle)
        for operation in subgraph.operations
        if operation.origin.kind == "ASSIGN_VARIABLE"
        for handle in filter(None, operation.inputs[:1])
    }


def _initial_resources(
    b: Builder, tracer: Tracer, subgraphs: list[Subgraph]
) -> dict[str, tuple[Array, Value]]:
    """Run the subgraphs that CALL_ONCE names."""
    scratch = Builder(b.evaluate)
    variables: Variables = {}
    calls = (op for s in subgraphs for op in s.operations if op.origin.kind == "CALL_ONCE")
    for index in dict.fromkeys(index for call in calls for index in call.callees):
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
