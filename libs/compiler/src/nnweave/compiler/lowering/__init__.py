"""From a graph to a launch list."""

from nnweave.compiler.lowering.assets import Assets

__all__ = ["Assets"]
