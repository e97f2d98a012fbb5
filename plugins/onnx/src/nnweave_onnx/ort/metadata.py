"""What ONNX Runtime tells of a model, from the file's own declarations."""

from __future__ import annotations

from typing import NamedTuple

from nnweave.formats import ModelSource
from nnweave_onnx.declarations import edge_spec
from nnweave_onnx.elements import element_of
from nnweave_onnx.names import type_string
from nnweave_onnx.schema import Proto, parse_model
from nnweave_onnx.wire import without_large_tensors

_NO_VERSION = 2**63 - 1


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def parse_declarations(source: ModelSource) -> Proto:
    """The model without its large weights."""
    return parse_model(without_large_tensors(source.view().data))


def metadata_of(model: Proto) -> ModelMetadata:
    graph = model.graph
    texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
    producer, name, domain, description, graph_description = map(_text, texts)
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    properties = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    return ModelMetadata(
        producer, name, domain, description, graph_description, version, properties
    )


def declared_type(type_: Proto) -> str:
    """Such as `seq(map(int64,tensor(float)))`."""
    if type_.HasField("sequence_type"):
        return f"seq({declared_type(type_.sequence_type.elem_type)})"
    if type_.HasField("optional_type"):
        return f"optional({declared_type(type_.optional_type.elem_type)})"
    if type_.HasField("map_type"):
        key = type_string(element_of(type_.map_type.key_type)).removeprefix("tensor(")[:-1]
        return f"map({key},{declared_type(type_.map_type.value_type)})"
    return type_string(element_of(type_.tensor_type.elem_type))


def overridden_shapes(
    model: Proto, named: dict[str, int], denoted: dict[str, int]
) -> tuple[dict[str, list[int | str]], dict[str, dict[int, int]]]:
    """The new shapes of the inputs that overrides concern, and the sizes given, by axis."""
    shapes, fixed = {}, {}
    weights = {tensor.name for tensor in model.graph.initializer}
    for info in (info for info in model.graph.input if info.name not in weights):
        dims = info.type.tensor_type.shape.dim
        found = (named.get(d.dim_param, denoted.get(_text(d.denotation).lower())) for d in dims)
        if sizes := {axis: size for axis, size in enumerate(found) if size is not None}:
            declared = enumerate(edge_spec(info).shape)
            shapes[info.name] = [sizes.get(axis, dim) for axis, dim in declared]
            fixed[info.name] = sizes
    return shapes, fixed


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
