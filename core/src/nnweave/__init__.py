"""A neural-network inference runtime whose backends and formats are plugins."""

import importlib
from types import ModuleType

from nnweave import fingerprint as fingerprint
from nnweave import ir
from nnweave.config import RuntimeConfig
from nnweave.custom import CustomOperator, custom_operator
from nnweave.errors import Error
from nnweave.graph_model import GraphModel
from nnweave.hookspecs import Command, hookimpl
from nnweave.importing import ImportedGraph
from nnweave.model import TensorSpec
from nnweave.observer import IExecutionObserver
from nnweave.runtime import Runtime, load
from nnweave.session import Session

__all__ = [
    "Command",
    "CustomOperator",
    "Error",
    "GraphModel",
    "IExecutionObserver",
    "ImportedGraph",
    "Runtime",
    "RuntimeConfig",
    "Session",
    "TensorSpec",
    "custom_operator",
    "hookimpl",
    "ir",
    "load",
    "ops",
]


def __getattr__(name: str) -> ModuleType:
    """The operators take long to define, and a warm load needs none."""
    if name == "ops":
        return importlib.import_module("nnweave.ops")
    raise AttributeError(f"module 'nnweave' has no attribute {name!r}")
