"""Reads ONNX models into nnweave.

In reading order: `plugin` offers the loader, `schema` parses the bytes, `file` checks that all can
run, and `model` traces it. `tracing` walks the nodes, and hands each to a converter in
`operators`, to its definition in the `standard`, or to the `fallback`.
"""

from typing import TYPE_CHECKING

from nnweave.lazy import exports

if TYPE_CHECKING:
    from nnweave_onnx.inference_session import InferenceSession
    from nnweave_onnx.standard import supported_operators

__all__ = ["InferenceSession", "supported_operators"]

# Every load of any format imports this package, so its contents wait until they are used.
_MODULES = {"inference_session": ["InferenceSession"], "standard": ["supported_operators"]}
__getattr__ = exports(__name__, _MODULES)
