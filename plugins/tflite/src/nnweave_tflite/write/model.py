"""Writes a model's graphs as a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnweave import ImportedGraph, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Bindings, Graph, Node, Operator, TensorType, Value, depends_on_data
from nnweave_tflite.format.flat import Schema
from nnweave_tflite.format.types import TYPE_NAMES
from nnweave_tflite.rows import ACTIVATIONS
from nnweave_tflite.write import (
    control,
    elementwise,
    formulas,
    indexing,
    linear,
    lstm,
    movement,
    reductions,
    storage,
    windows,
)
from nnweave_tflite.write.assembly import FileWriter, SubgraphWriter
from nnweave_tflite.write.entries import SIDES, entries_of
from nnweave_tflite.write.lowering import Inexpressible, Lowering, Native, Rule, is_native
from nnweave_tflite.write.metadata import metadata_of, with_files
from nnweave_tflite.write.signs import in_int8, mixes_signs

RULES = {
    kind: rule
    for family in (control, elementwise, formulas, indexing, linear, movement, reductions, windows)
    for kind, rule in family.RULES.items()
}
_TAKE_AN_ACTIVATION = {
    *("ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"),
}
_BATCHES = (*range(1, 10), 1 << 16)
"""The sizes that guards are tried on: those where they tend to fail, and one that is far out."""


def write_model(schema: Schema, graphs: Sequence[ImportedGraph]) -> bytes:
    """A subgraph for each graph. They share the states that have the same name."""
    entries = entries_of(graphs)
    file = FileWriter()
    taken: set[str] = set()
    emitters = [
        _Emitter(file.subgraph(f"entry{n}" if n else "main"), taken) for n in range(len(entries))
    ]
    bodies = [storage.with_narrow_weights(entry.imported.graph) for entry in entries]
    if len(bodies) == 1:  # signatures cannot share a variable tensor
        bodies = [lstm.with_lstm_operators(bodies[0])]
    setup = _write_setup(file, bodies, taken)
    for entry, body, emitter in zip(entries, bodies, emitters, strict=True):
        # Beside other graphs, it is run through its signature, and so its tensors keep their names.
        inputs, outputs = (
            entry.names_in_file(side) if graphs[1:] else [edge.name for edge in entry.edges(side)]
            for side in SIDES
        )
        emitter.emit_entry(body, inputs, outputs, setup)
        for signature in entry.signatures(emitter.out.record):
            file.record["signature_defs"].append(signature | {"subgraph_index": emitter.out.index})
    named, files = metadata_of(entries)
    file.record["metadata"] = [
        {"name": name, "buffer": file.buffer(np.frombuffer(data, np.uint8))}
        for name, data in named.items()
    ]
    return with_files(file.to_bytes(schema), files)


def _write_setup(file: FileWriter, graphs: Sequence[Graph], taken: set[str]) -> int | None:
    """States become resource variables. Returns the subgraph that gives them their first values."""
    initial = {
        state.name: Value(value.type, state.initial)
        for graph in graphs
        for state, value in zip(graph.states[::-1], graph.inputs[::-1], strict=False)
    }
    if not initial:
        return None
    setup = _Emitter(file.subgraph("setup"), taken)
    setup.out.set_edges([], [])
    for name, value in initial.items():
        setup.out.operator("ASSIGN_VARIABLE", [setup.handle(name), setup.tensor(value)], [])
    return setup.out.index


def _rules_for(graph: Graph) -> dict[type[Operator], Rule]:
    rules: dict[type[Operator], Rule] = dict(RULES)
    if any(value.quant and value.data is None for value in graph.values()):
        rules[ops.HardSwish] = elementwise.hard_swish_beside_integers
        rules[ops.ArgMax] = reductions.position_beside_integers
    if mixes_signs(graph):
        return {kind: partial(in_int8, rule) for kind, rule in rules.items()}
    return rules


def _broken_guards(graph: Graph) -> Iterator[str]:
    """The format cannot check a size, so the graph must be right for any batch."""
    for guard, origin in (entry for each in graph.walk() for entry in each.guards.items()):
        # The nodes that read a size from data are refused, unless they were pruned.
        if guard.is_remote or depends_on_data(guard.left - guard.right):
            continue
        batches = (Bindings(dict.fromkeys(guard.symbols, size)) for size in _BATCHES)
        if broken := next((sizes for sizes in batches if not guard.holds(sizes)), None):
            where = f"{origin}: " if origin else ""
            yield f"{where}the file would not serve every size: {guard.complaint(broken)}"


def lower(graph: Graph) -> Graph:
    refusals = [
        f"the tensor {value}: its type cannot be written"
        for value in (*graph.inputs, *graph.outputs)
        if value.dtype not in TYPE_NAMES or value.dtype == object
    ]
    refusals += _broken_guards(graph)
    try:
        types = [value.type for value in graph.inputs]
        lowering = Lowering(_rules_for(graph), refusals)
        lowered = lowering.function(types, lambda w, xs: w.inline(graph, xs), len(graph.states))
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


def _quantize_edges(inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """ONNX's integer inputs and outputs have no scale. An NPU needs it, and so does the user."""

    def share(plain: Value, other: Value) -> None:
        if not plain.quant and other.quant and other.quant.axis is None:
            plain.type = replace(plain.type, quant=other.quant)

    def is_reshaped_alone(value: Value) -> bool:
        return bool(value.only_user and is_native(value.only_user.outputs[0], "RESHAPE"))

    def from_source(y: Value) -> None:
        if is_native(y, "RESHAPE") and (not y.users or is_reshaped_alone(y)):
            from_source(y.operands[0])
            share(y, y.operands[0])

    for x in inputs:
        if x.only_user and is_reshaped_alone(x):
            share(x, x.only_user.output)
    for y in outputs:
        from_source(y)


class _Emitter:
    """Writes one lowered graph. `names` are those that are taken in the whole file."""

    def __init__(self, out: SubgraphWriter, names: set[str]) -> None:
        self.out, self._names = out, names
        self._indices: dict[Value, int] = {}
        self._constants: dict[tuple[TensorType, int], Value] = {}

    def declare(self, value: Value, name: str) -> None:
        self._indices[value] = self.out.tensor(name, value.type, value.data)

    def tensor(self, value: Value) -> int:
        """Equal constants are one tensor, as the scales of weights can outweigh their buffer."""
        if value not in self._indices:
            first = value
            if value.data is not None and not value.is_output:
                key = value.type, self.out.file.buffer(value.data)
                first = self._constants.setdefault(key, value)
            if first is value:
                self.declare(value, self._unique(value.name))
            self._indices[value] = self._indices[first]
        return self._indices[value]

    def emit(self, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        for node in graph.nodes:
            op = node.op
            assert isinstance(op, Native)
            options = {
                name: self._subgraph(name, option) if isinstance(option, Graph) else option
                for name, option in op.options.items()
            }
            if op.name == storage.BLOCK_PRODUCT:
                self._emit_block_product(node, op)
                continue
            operands = list(map(self.tensor, node.inputs))
            results = list(map(self.tensor, node.outputs))
            if op.name == lstm.NAME:
                lstm.emit_lstm(self.out, node, operands, *results)
            else:
                self.out.operator(op.name, operands, results, options, op.version)
        self.out.set_edges(list(map(self.tensor, inputs)), list(map(self.tensor, outputs)))

    def emit_entry(
        self, graph: Graph, input_names: list[str], output_names: list[str], setup: int | None
    ) -> None:
        """Lower and write a graph, between the reads and the assignments of its states."""
        lowered = lower(graph)
        _fuse_activations(lowered)
        self._names.update(input_names, output_names)
        inputs = lowered.inputs[: len(input_names)]
        outputs = lowered.outputs[: len(output_names)]
        _quantize_edges(inputs, outputs)
        for value, name in zip((*inputs, *outputs), input_names + output_names, strict=True):
            self.declare(value, name)
        if graph.states:
            self.out.operator("CALL_ONCE", [], [], {"init_subgraph_index": setup})
        handles = [self.handle(state.name) for state in graph.states]
        first_state = len(lowered.inputs) - len(graph.states)
        for value in lowered.inputs[len(inputs) : first_state]:
            name = self._unique(value.name or "state")
            self._indices[value] = self.out.tensor(name, value.type, is_variable=True)
        before, after = lowered.inputs[first_state:], lowered.outputs[len(outputs) :]
        for handle, old in zip(handles, before, strict=True):
            self.out.operator("READ_VARIABLE", [handle], [self.tensor(old)])
        self.emit(lowered, inputs, outputs)
        for handle, old, new in zip(handles, before, after, strict=True):
            if new is not old:
                self.out.operator("ASSIGN_VARIABLE", [handle, self.tensor(new)], [])

    def handle(self, variable: str) -> int:
        type_ = TensorType(np.dtype(object), ())
        handle = self.out.tensor(self._unique("handle"), type_, type="RESOURCE")
        self.out.operator("VAR_HANDLE", [], [handle], {"shared_name": variable})
        return handle

    def _emit_block_product(self, node: Node, op: Native) -> None:
        x, codes, bias, scales = node.inputs
        name = self._unique(codes.name)
        weights = storage.declare_blocks(self.out, name, codes, scales, self.tensor(scales))
        operands, results = [self.tensor(x), weights, self.tensor(bias)], [self.tensor(node.output)]
        self.out.operator("FULLY_CONNECTED", operands, results, op.options, op.version)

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
