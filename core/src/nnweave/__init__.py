"""A neural-network inference runtime whose backends and formats are plugins."""

# ruff: noqa: E402, PTH112, PTH118, PTH208
import importlib
import os
import sys
from types import ModuleType

# The libraries add their modules to this package, but an installer may put them in other folders.
# `pkgutil.extend_path` would also take any folder of our name, such as a clone of the repository.
__path__ += [
    folder
    for folder in dict.fromkeys(os.path.join(entry, __name__) for entry in sys.path)
    if folder not in __path__
    and os.path.isdir(folder)
    and not {"compiler", "ir", "platform", "testing"}.isdisjoint(os.listdir(folder))
]

from nnweave import fingerprint as fingerprint
from nnweave.garbage import long_lived

with long_lived():
    from nnweave import ir
    from nnweave.config import RuntimeConfig
    from nnweave.custom import CustomOperator, custom_operator
    from nnweave.errors import Error
    from nnweave.graph_model import GraphModel
    from nnweave.hookspecs import Command, hookimpl
    from nnweave.importing import ImportedGraph
    from nnweave.model import TensorSpec
    from nnweave.observer import IExecutionObserver
    from nnweave.registry import BackendStatus, PluginStatus
    from nnweave.runtime import Model, Runtime, load
    from nnweave.session import Session
    from nnweave.stand_ins import stand_in

__all__ = [
    "BackendStatus",
    "Command",
    "CustomOperator",
    "Error",
    "GraphModel",
    "IExecutionObserver",
    "ImportedGraph",
    "Model",
    "PluginStatus",
    "Runtime",
    "RuntimeConfig",
    "Session",
    "TensorSpec",
    "custom_operator",
    "hookimpl",
    "ir",
    "load",
    "ops",
    "stand_in",
]


def __getattr__(name: str) -> ModuleType:
    """The operators take long to define, and a warm load needs none."""
    if name == "ops":
        return importlib.import_module("nnweave.ops")
    raise AttributeError(f"module 'nnweave' has no attribute {name!r}")
