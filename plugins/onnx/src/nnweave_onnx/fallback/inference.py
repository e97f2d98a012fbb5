"""Finds the types that a node of the fallback gives."""

import onnx

from nnweave_onnx.context import NodeContext
from nnweave_onnx.elements import Tensor, stored_as
from nnweave_onnx.fallback import worker
from nnweave_onnx.onnx_types import to_onnx, without_sizes

_MAX_SHOWN_ELEMENTS = 64
"""Constants up to this size may decide a shape, so inference is shown their contents."""


def output_types(
    c: NodeContext, model: onnx.ModelProto, inputs: dict[str, Tensor]
) -> list[onnx.TypeProto]:
    """The outputs' types, by inference or, where that finds no rank, as the file declares."""
    shown = to_onnx(model, "ModelProto")
    for name, (value, element, *_) in inputs.items():
        if value.data is not None and value.data.size <= _MAX_SHOWN_ELEMENTS:
            array = value.data.astype(stored_as(element))
            shown.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    inferred = worker.ask("infer", shown.SerializeToString(), limits=c.scope.limits)
    types = []
    for name, serialised in zip(filter(None, c.node.output), inferred, strict=True):
        type_ = onnx.TypeProto.FromString(serialised)
        vague = type_.WhichOneof("value") in (None, "tensor_type") and not has_rank(type_)
        declared = c.scope.declared.get(name)
        types.append(without_sizes(declared.type) if vague and declared is not None else type_)
    return types


def has_rank(type_: onnx.TypeProto) -> bool:
    return bool(type_.tensor_type.elem_type and type_.tensor_type.HasField("shape"))
