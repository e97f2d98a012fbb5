"""Kernels that `onnx.reference` lacks or gets wrong.

Each function takes a node's attributes as keywords, checks them, and gives the node's kernel.
Where the standard is silent they follow ONNX Runtime, for which the exporters write.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import onnx

from nnweave_onnx.fallback.kernels import text
from nnweave_onnx.fallback.kernels.text import Kernel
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
    return value
