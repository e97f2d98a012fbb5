"""The functions that a worker can be asked to call."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference import ops as stock
from onnx.reference.op_run import RuntimeImplementationError
from onnx.reference.ops import aionnx_preview_training, aionnxml

from nnweave_onnx.fallback import corrections

_LOADERS: dict[str, Any] = {
    "": stock.load_op,
    "ai.onnx.ml": aionnxml.load_op,
    "ai.onnx.preview.training": aionnx_preview_training.load_op,
}

_prepared: dict[int, ReferenceEvaluator] = {}


def has_kernel(domain: str, name: str, version: int) -> bool:
    if any((kind.op_domain, kind.__name__) == (domain, name) for kind in corrections.KERNELS):
        return True
    try:
        _LOADERS[domain](domain, name, version)
    except (KeyError, NotImplementedError, RuntimeImplementationError):
        return False
    return True


def infer(model: bytes) -> list[bytes]:
    """The `TypeProto` of each output."""
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    return [info.type.SerializeToString() for info in inferred.graph.output]


def prepare(key: int, model: bytes, freed_keys: list[int]) -> None:
    for freed in freed_keys:
        del _prepared[freed]
    parsed = onnx.ModelProto.FromString(model)
    _refuse_endless_trees(parsed.graph.node[0])
    _prepared[key] = ReferenceEvaluator(parsed, new_ops=corrections.KERNELS)


def run(key: int, feeds: tuple[Any, ...]) -> Any:
    evaluator = _prepared[key]
    results = evaluator.run(None, dict(zip(evaluator.input_names, feeds, strict=True)))
    return [_strings_as_objects(result) for result in results]


def _strings_as_objects(result: Any) -> Any:
    is_text = isinstance(result, np.ndarray) and result.dtype.kind == "U"
    return result.astype(object) if is_text else result


def _refuse_endless_trees(node: onnx.NodeProto) -> None:
    """The time allowed would end such a walk too, but for a large forest only after hours."""
    lists = {attribute.name: attribute.ints or attribute.strings for attribute in node.attribute}
    names = ("treeids", "nodeids", "modes", "truenodeids", "falsenodeids")
    rows = zip(*(lists.get(f"nodes_{name}", ()) for name in names), strict=False)
    branches = {
        (tree, number): [(tree, child) for child in children]
        for tree, number, mode, *children in rows
        if mode != b"LEAF"
    }
    try:
        TopologicalSorter(branches).prepare()
    except CycleError as error:
        tree, number = error.args[1][0]
        raise ValueError(f"node {number} of tree {tree} leads back to itself") from None
