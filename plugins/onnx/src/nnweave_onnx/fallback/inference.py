"""Finds the types that a node of the fallback gives."""

import onnx

from nnweave_onnx.context import NodeContext
from nnweave_onnx.elements import Tensor, stored_as
from nnweave_onnx.fallback import worker
from nnweave_onnx.onnx_types import to_onnx, without_sizes

_FLOAT = onnx.TensorProto.FLOAT

_MAX_SHOWN_ELEMENTS = 64
"""Constants up to this size may decide a shape, so inference is shown their contents."""

_GIVE_ROWS = {
    *(f"{kind}{task}" for kind in ("Linear", "SVM") for task in ("Classifier", "Regressor")),
    *("TreeEnsembleClassifier", "TreeEnsembleRegressor", "DictVectorizer", "FeatureVectorizer"),
}
"""Those of `ai.onnx.ml` that give a matrix, after a classifier's vector of labels."""

_KEEP_SHAPE = {"Imputer", "LabelEncoder", "Normalizer", "Scaler"}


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
    named = [(position, name) for position, name in enumerate(c.node.output) if name]
    for (position, name), serialised in zip(named, inferred, strict=True):
        type_ = onnx.TypeProto.FromString(serialised)
        if c.node.domain == "ai.onnx.ml":
            type_ = _completed(c, position, type_, model.graph.input[0].type)
        vague = type_.WhichOneof("value") in (None, "tensor_type") and not has_rank(type_)
        declared = c.scope.declared.get(name)
        types.append(without_sizes(declared.type) if vague and declared is not None else type_)
    return types


def _completed(
    c: NodeContext, position: int, inferred: onnx.TypeProto, source: onnx.TypeProto
) -> onnx.TypeProto:
    """With the shapes that inference misses in `ai.onnx.ml`, or gets wrong."""
    kind, code = c.node.op_type, inferred.tensor_type.elem_type
    shape = [dim.dim_param or dim.dim_value for dim in source.tensor_type.shape.dim]
    if kind == "ArrayFeatureExtractor" and len(shape) == 1:  # a vector gives one row
        return onnx.helper.make_tensor_type_proto(code, [1, None])
    if has_rank(inferred):
        return inferred
    if kind in _KEEP_SHAPE and has_rank(source):
        code = code or (source.tensor_type.elem_type if kind == "Imputer" else _FLOAT)
        return onnx.helper.make_tensor_type_proto(code, shape)
    if kind in _GIVE_ROWS:
        rank = 1 if kind.endswith("Classifier") and position == 0 else 2
        return onnx.helper.make_tensor_type_proto(code or _FLOAT, [None] * rank)
    return inferred


def has_rank(type_: onnx.TypeProto) -> bool:
    return bool(type_.tensor_type.elem_type and type_.tensor_type.HasField("shape"))
