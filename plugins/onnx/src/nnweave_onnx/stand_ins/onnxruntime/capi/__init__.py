"""The inner modules from which programs import ONNX Runtime's exceptions and classes."""

import sys
from types import ModuleType
from typing import Any

from nnweave_onnx.ort import errors


def _find(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(errors, name, None) or getattr(sys.modules[__name__.removesuffix(".capi")], name)


for _name in ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection"):
    _module = globals()[_name] = sys.modules[f"{__name__}.{_name}"] = ModuleType(_name)
    vars(_module)["__getattr__"] = _find
