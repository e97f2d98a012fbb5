"""Kernels that `onnx.reference` lacks or gets wrong, most of them for scikit-learn's exports.

Each function takes a node's attributes as keywords, checks them, and gives the node's kernel.
Where the standard is silent they follow ONNX Runtime, for which the exporters write.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import onnx

from nnweave_onnx.fallback.kernels import features, linear, text, trees
from nnweave_onnx.fallback.kernels.scores import Kernel
from nnweave_onnx.schema import operator_name


def optional(**_: Any) -> Kernel:
    """The stock one wraps its element in a list, which its own readers do not expect."""
    return lambda element=None: [element]


MAKERS: dict[str, Callable[..., Kernel]] = {
    "Optional": optional,
    "RegexFullMatch": text.regex_full_match,
    "StringNormalizer": text.string_normalizer,
    "StringSplit": text.string_split,
    "TfIdfVectorizer": text.tf_idf_vectorizer,
    "ai.onnx.ml.CategoryMapper": features.category_mapper,
    "ai.onnx.ml.DictVectorizer": features.dict_vectorizer,
    "ai.onnx.ml.FeatureVectorizer": features.feature_vectorizer,
    "ai.onnx.ml.Imputer": features.imputer,
    "ai.onnx.ml.LabelEncoder": features.label_encoder,
    "ai.onnx.ml.LinearClassifier": linear.linear_classifier,
    "ai.onnx.ml.LinearRegressor": linear.linear_regressor,
    "ai.onnx.ml.Normalizer": features.normalizer,
    "ai.onnx.ml.OneHotEncoder": features.one_hot_encoder,
    "ai.onnx.ml.SVMClassifier": linear.svm_classifier,
    "ai.onnx.ml.SVMRegressor": linear.svm_regressor,
    "ai.onnx.ml.Scaler": features.scaler,
    "ai.onnx.ml.TreeEnsemble": trees.ensemble,
    "ai.onnx.ml.TreeEnsembleClassifier": trees.classifier,
    "ai.onnx.ml.TreeEnsembleRegressor": trees.regressor,
    "ai.onnx.ml.ZipMap": features.zip_map,
}


def own_kernel(graph: onnx.GraphProto) -> Kernel | None:
    """The kernel for a graph of one node, unless the stock one will do."""
    (node,) = graph.node
    name = operator_name(node)
    if name in ("Cast", "CastLike"):
        types = [info.type.tensor_type.elem_type for info in graph.input]
        to = types[1] if name == "CastLike" else onnx.helper.get_node_attr_value(node, "to")
        return text.cast(to) if onnx.TensorProto.STRING in (types[0], to) else None
    if name not in MAKERS:
        return None
    kernel = MAKERS[name](**{attribute.name: _value(attribute) for attribute in node.attribute})
    return lambda *inputs: list(compress(kernel(*inputs), node.output))  # those that have a name


def _value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    match attribute.type:
        case attribute.STRING:
            return value.decode()
        case attribute.STRINGS:
            return [item.decode() for item in value]
        case attribute.TENSOR:
            return onnx.numpy_helper.to_array(value).ravel()
    return value
