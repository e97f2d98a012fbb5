"""Finds the types that a node of the fallback gives."""

import onnx

from nnweave_onnx.call import Call
from nnweave_onnx.elements import Tensor, stored_as
from nnweave_onnx.fallback import worker
from nnweave_onnx.onnx_types import to_onnx, without_sizes

_MAX_SHOWN_ELEMENTS = 64
"""Constants up to this size may decide a shape, so inference is shown their contents."""

_PREDICTORS = {
    f"ai.onnx.ml.{method}{task}"
    for method in ("Linear", "SVM", "TreeEnsemble")
    for task in ("Classifier", "Regressor")
}
"""Inference may miss that they give a matrix of scores, after any vector of labels."""


def output_types(
    c: Call, model: onnx.ModelProto, inputs: dict[str, Tensor]
) -> list[onnx.TypeProto]:
    """The outputs' types, by inference or, where that finds no rank, as the file declares."""
    shown = to_onnx(model, "ModelProto")
    for name, (value, element, *_) in inputs.items():
        if value.data is not None and value.data.size <= _MAX_SHOWN_ELEMENTS:
            array = value.data.astype(stored_as(element))
            shown.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    inferred = worker.ask("infer", shown.SerializeToString(), limits=c.scope.file.options.limits)
    types = []
    named = [(position, name) for position, name in enumerate(c.node.output) if name]
    for (position, name), serialised in zip(named, inferred, strict=True):
        type_ = onnx.TypeProto.FromString(serialised)
        if c.name in _PREDICTORS and not has_rank(type_):
            rank = 1 if c.name.endswith("Classifier") and position == 0 else 2
            code = type_.tensor_type.elem_type or onnx.TensorProto.FLOAT
            type_ = onnx.helper.make_tensor_type_proto(code, [None] * rank)
        vague = type_.WhichOneof("value") in (None, "tensor_type") and not has_rank(type_)
        declared = c.scope.declared.get(name)
        types.append(without_sizes(declared.type) if vague and declared is not None else type_)
    return types


def has_rank(type_: onnx.TypeProto) -> bool:
    return bool(type_.tensor_type.elem_type and type_.tensor_type.HasField("shape"))
