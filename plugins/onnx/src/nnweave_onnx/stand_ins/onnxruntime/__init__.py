"""nnweave as `onnxruntime`. Tools such as `quantization` come from the real one, if installed."""

# ruff: noqa: F401
import pkgutil
from importlib import import_module
from typing import Any

from nnweave_onnx.inference_session import PROVIDER, InferenceSession, NodeArg
from nnweave_onnx.ort import errors
from nnweave_onnx.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)

from . import capi

__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "1.32.0"
"""The release whose interface this follows."""
_HOMES = {"IOBinding": "values", "OrtValue": "values", "ModelMetadata": "metadata"}


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"nnweave, in place of ONNX Runtime {__version__}"


def set_seed(seed: int) -> None:
    raise errors.NotImplemented("nnweave seeds a random operator only by its own seed attribute")


def _ignore(*arguments: object, **options: object) -> None:
    """For what concerns only ONNX Runtime's logs, telemetry and libraries."""


get_all_providers = get_available_providers
set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _ignore
enable_telemetry_events = disable_telemetry_events = _ignore


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"nnweave's stand-in for onnxruntime has no {name!r}")
    return getattr(import_module(f"nnweave_onnx.ort.{_HOMES[name]}"), name)
