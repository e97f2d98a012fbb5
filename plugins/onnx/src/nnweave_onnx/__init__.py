"""Reads ONNX models into nnweave.

In reading order: `plugin` offers the loader, `schema` parses the bytes, `file` checks that all can
run, and `model` traces it. `tracing` walks the nodes, and hands each to a converter in
`operators`, to its definition in the `standard`, or to the `fallback`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnweave_onnx.inference_session import InferenceSession
    from nnweave_onnx.standard import supported_operators

__all__ = ["InferenceSession", "supported_operators"]

# Every load of any format imports this package, so its contents wait until they are used.
_HOMES = {"InferenceSession": "inference_session", "supported_operators": "standard"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
