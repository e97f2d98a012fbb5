"""Writes a graph as a file."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnweave.errors import UnsupportedError
from nnweave.ir import Graph, Label, State, TensorType, Value
from nnweave_tflite.format.flat import Schema
from nnweave_tflite.format.types import TYPE_NAMES
from nnweave_tflite.rows import ACTIVATIONS
from nnweave_tflite.write import (
    control,
    elementwise,
    formulas,
    indexing,
    linear,
    movement,
    reductions,
    windows,
)
from nnweave_tflite.write.assembly import FileWriter, SubgraphWriter
from nnweave_tflite.write.lowering import Inexpressible, Lowering, Native

RULES = {
    kind: rule
    for family in (control, elementwise, formulas, indexing, linear, movement, reductions, windows)
    for kind, rule in family.RULES.items()
}
_TAKE_AN_ACTIVATION = {
    *("ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"),
}


def write_model(
    schema: Schema, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]
) -> bytes:
    lowered = _lower(graph)
    _fuse_activations(lowered)
    for values, names in ((lowered.inputs, input_names), (lowered.outputs, output_names)):
        for value, name in zip(values, names, strict=False):
            value.labels = [Label(name)]
    file = FileWriter()
    main = _Emitter(file.subgraph("main"), {*input_names, *output_names})
    inputs = lowered.inputs[: len(input_names)]
    outputs = lowered.outputs[: len(output_names)]
    for value in (*inputs, *outputs):
        main.declare(value, value.name)
    before = lowered.inputs[len(inputs) :]
    after = lowered.outputs[len(outputs) :]
    handles = main.read_states(graph.states, before)
    main.emit(lowered, inputs, outputs)
    for handle, value in zip(handles, after, strict=True):
        main.out.operator("ASSIGN_VARIABLE", [handle, main.tensor(value)], [])
    main.out.sign("serving_default", input_names, output_names)
    return file.to_bytes(schema)


def _lower(graph: Graph) -> Graph:
    refusals = [
        f"the tensor {value}: its type cannot be written"
        for value in (*graph.inputs, *graph.outputs)
        if value.dtype not in TYPE_NAMES or value.dtype == object
    ]
    try:
        types = [value.type for value in graph.inputs]
        lowered = Lowering(RULES, refusals).function(types, lambda w, xs: w.inline(graph, xs))
    except Inexpressible as lack:
        refusals = refusals or [f"an output: {lack}"]
    if refusals:
        lines = (f"  {refusal}" for refusal in dict.fromkeys(refusals))
        raise UnsupportedError("\n".join(["the format cannot express these operators:", *lines]))
    return lowered


def _fuse_activations(graph: Graph) -> None:
    for node in graph.nodes:
        if not (isinstance(node.op, Native) and node.op.name in ACTIVATIONS):
            continue
        (x,) = node.inputs
        op = x.op
        if (
            x.producer
            and x.only_user
            and isinstance(op, Native)
            and op.name in _TAKE_AN_ACTIVATION
            and "activation" not in op.options
        ):
            x.producer.op = replace(op, options=op.options | {"activation": node.op.name})
            x.labels = []
            graph.replace_uses(node.output, x)
    graph.prune()


class _Emitter:
    """Writes one lowered graph. `names` are those that are taken in the whole file."""

    def __init__(self, out: SubgraphWriter, names: set[str]) -> None:
        self.out, self._names = out, names
        self._indices: dict[Value, int] = {}

    def declare(self, value: Value, name: str) -> None:
        self._indices[value] = self.out.tensor(name, value.type, value.data)

    def tensor(self, value: Value) -> int:
        if value not in self._indices:
            self.declare(value, self._unique(value.name))
        return self._indices[value]

    def emit(self, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        for node in graph.nodes:
            op = node.op
            assert isinstance(op, Native)
            options = {
                name: self._subgraph(name, option) if isinstance(option, Graph) else option
                for name, option in op.options.items()
            }
            operands = list(map(self.tensor, node.inputs))
            results = list(map(self.tensor, node.outputs))
            self.out.operator(op.name, operands, results, options, op.version)
        self.out.set_edges(list(map(self.tensor, inputs)), list(map(self.tensor, outputs)))

    def read_states(self, states: Sequence[State], values: Sequence[Value]) -> list[int]:
        """States become resource variables, set up by CALL_ONCE. Returns their handles."""
        if not states:
            return []
        setup = _Emitter(self.out.file.subgraph("setup"), self._names)
        setup.out.set_edges([], [])
        self.out.operator("CALL_ONCE", [], [], {"init_subgraph_index": setup.out.index})
        handles = []
        for state, value in zip(states, values, strict=True):
            initial = setup.tensor(Value(value.type, state.initial))
            setup.out.operator("ASSIGN_VARIABLE", [setup._handle(state), initial], [])
            handles.append(self._handle(state))
            self.out.operator("READ_VARIABLE", handles[-1:], [self.tensor(value)])
        return handles

    def _handle(self, state: State) -> int:
        type_ = TensorType(np.dtype(object), ())
        handle = self.out.tensor(self._unique("handle"), type_, type="RESOURCE")
        self.out.operator("VAR_HANDLE", [], [handle], {"shared_name": state.name})
        return handle

    def _subgraph(self, option: str, graph: Graph) -> int:
        inner = _Emitter(self.out.file.subgraph(option.partition("_")[0]), self._names)
        _fuse_activations(graph)
        inner.emit(graph, graph.inputs, graph.outputs)
        return inner.out.index

    def _unique(self, name: str) -> str:
        while not name or name in self._names:
            name = f"{name or 'tensor'}_{len(self._names)}"
        self._names.add(name)
        return name
