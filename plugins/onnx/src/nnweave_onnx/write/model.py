"""Writes a graph as a model: its inputs, outputs, states, metadata and constants."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from nnweave import ImportedGraph, Runtime
from nnweave.errors import Error, LimitError, UnsupportedError
from nnweave.files import write_atomically
from nnweave.formats import IModel
from nnweave.ir import Array, Graph
from nnweave.state_pairs import NEXT_STATE
from nnweave_onnx.elements import is_exotic
from nnweave_onnx.schema import Proto, subgraphs
from nnweave_onnx.write.graph import GraphWriter, code_of, demand, value_info
from nnweave_onnx.write.legalize import legalized
from nnweave_onnx.write.nodes import write_graph

OPSET, IR_VERSION = 21, 10
"""The first with blocks, and with quantized tensors of 4 and 16 bits."""
MAX_FILE_BYTES = 2**31 - 1
"""What protobuf can parse."""
MIN_EXTERNAL_BYTES = 1024
"""Smaller constants may be shapes, which runtimes need as they read the graph."""
ALIGNMENT = 1 << 16
"""Of large constants in the data file, so that every system can map them."""


class OnnxDraft:
    """A model whose constants have yet to be put in it, or in a file beside it."""

    def __init__(self, graphs: Sequence[ImportedGraph]) -> None:
        imported, *others = graphs
        demand(not others, f"ONNX holds one graph, but the model has {len(graphs)}")
        self._g = g = GraphWriter()
        graph = legalized(imported.graph, Runtime().evaluate)
        body = self._write(graph, imported.input_names, imported.output_names)
        domains = {"": OPSET} | {node.domain: 1 for node in _all_nodes(body) if node.domain}
        self._model = helper.make_model(
            body,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid(*entry) for entry in domains.items()],
            producer_name="nnweave",
        )
        if imported.model:
            helper.set_model_props(self._model, _properties(imported.model))
        entries = (
            x.nbytes + len(name.encode()) + 32 + 10 * x.ndim for name, x in g.constants.items()
        )
        self.nbytes = self._model.ByteSize() + sum(entries)
        """No less than the size of a file that holds all."""

    def to_bytes(self) -> bytes:
        if self.nbytes > MAX_FILE_BYTES:
            raise LimitError("a model of over 2 GB needs a data file, so save it to a path")
        return self._with([numpy_helper.from_array(x, n) for n, x in self._g.constants.items()])

    def save(self, path: Path) -> None:
        """The data file is written only if protobuf cannot hold the constants."""
        if self.nbytes <= MAX_FILE_BYTES:
            write_atomically(path, self.to_bytes())
            return
        data_path = path.with_name(f"{path.name}.data")
        if data_path.exists() and not path.exists():
            raise Error(f"{data_path} may be another model's; remove it, or choose another name")
        tensors, end = [], 0
        pieces: list[bytes | memoryview] = []
        for name, array in self._g.constants.items():
            if array.nbytes < MIN_EXTERNAL_BYTES:
                tensors.append(numpy_helper.from_array(array, name))
                continue
            data = _stored_bytes(array)
            gap = -end % (ALIGNMENT if len(data) >= ALIGNMENT else 64)
            tensor = TensorProto(name=name, data_type=code_of(array.dtype), dims=array.shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": data_path.name, "offset": end + gap, "length": len(data)}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            pieces += [bytes(gap), data]
            end += gap + len(data)
        model = self._with(tensors)
        write_atomically(data_path, *pieces)
        write_atomically(path, model)

    def _with(self, initializers: Sequence[Proto]) -> bytes:
        self._model.graph.initializer.extend(initializers)
        return bytes(self._model.SerializeToString())

    def _write(
        self, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]
    ) -> Proto:
        """A state becomes an input, which defaults to its first value, and an output."""
        g, unique = self._g, self._g.tensor_names.unique
        g.tensor_names.taken.update(input_names, output_names)
        states = [unique(state.name) for state in graph.states]
        inputs = [*input_names, *states]
        outputs = [*output_names, *(unique(NEXT_STATE.format(name)) for name in states)]
        for name, state in zip(states, graph.states, strict=True):
            if state.shape is None:
                g.constants[name] = np.asarray(state.initial)
        results = write_graph(g, graph, inputs)
        if g.refusals:
            lines = (f"  {refusal}" for refusal in dict.fromkeys(g.refusals))
            raise UnsupportedError(
                "\n".join(["the format cannot express these operators:", *lines])
            )
        fixed = {*inputs}
        for result, name in zip(map(g.name, results), outputs, strict=True):
            if result != name:
                demand(name not in inputs, f'an input and an output are both named "{name}"')
                if result in fixed or result in g.constants:
                    result = g.add("Identity", result)
                g.renamed[result] = name
                fixed.add(result)
        sides = (inputs, graph.inputs), (outputs, graph.outputs)
        taken, given = ([value_info(n, x.type) for n, x in zip(*s, strict=True)] for s in sides)
        body = helper.make_graph(g.nodes, graph.name or "main", taken, given)
        for node in _all_nodes(body):
            for names in (node.input, node.output):
                names[:] = [g.renamed.get(name, name) for name in names]
        return body


def _stored_bytes(array: Array) -> bytes | memoryview:
    """The array's own memory where that will do, as there are gigabytes."""
    if is_exotic(array.dtype.name):
        return bytes(numpy_helper.from_array(array).raw_data)
    return np.ravel(array).view(np.uint8).data


def _all_nodes(graph: Proto) -> Iterator[Proto]:
    for node in graph.node:
        yield node
        for _, body in subgraphs(node):
            yield from _all_nodes(body)


def _properties(model: IModel) -> dict[str, str]:
    """ONNX's metadata is text under names, with no place for what describes a tensor."""
    texts, lost = {}, []
    for name, data in model.properties.items():
        try:
            texts[name] = data.decode()
        except UnicodeDecodeError:
            lost.append(f"the metadata {name!r}, which is not text")
    for spec in (*model.inputs, *model.outputs):
        fields = [f for f in ("labels", "normalization", "sample_rate") if getattr(spec, f)]
        lost += [f'the {field.replace("_", " ")} of "{spec.name}"' for field in fields]
    if lost:
        warnings.warn(f"the new file leaves out {', '.join(lost)}", stacklevel=1)
    return texts
