"""The functions that a worker can be asked to call."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference import ops as stock
from onnx.reference.op_run import RuntimeImplementationError
from onnx.reference.ops import aionnx_preview_training

from nnweave_onnx.fallback import kernels
from nnweave_onnx.fallback.kernels.text import Kernel

_LOADERS: dict[str, Any] = {
    "": stock.load_op,
    "ai.onnx.preview.training": aionnx_preview_training.load_op,
}

_prepared: dict[int, Kernel] = {}


def has_kernel(domain: str, name: str, version: int) -> bool:
    if not domain and name in kernels.MAKERS:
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
    _prepared[key] = kernels.own_kernel(parsed.graph) or _stock_kernel(parsed)


def _stock_kernel(model: onnx.ModelProto) -> Kernel:
    evaluator: Any = ReferenceEvaluator(model)
    return lambda *feeds: evaluator.run(None, dict(zip(evaluator.input_names, feeds, strict=True)))


def run(key: int, feeds: tuple[Any, ...]) -> Any:
    return [_strings_as_objects(result) for result in _prepared[key](*feeds)]


def _strings_as_objects(result: Any) -> Any:
    is_text = isinstance(result, np.ndarray) and result.dtype.kind == "U"
    return result.astype(object) if is_text else result
