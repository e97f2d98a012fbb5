"""Kernel descriptions, and the fused element-wise expressions that they all carry."""

from nnweave.compiler.kernels.expression import (
    ExpressionStep,
    FusedExpression,
    Load,
    Result,
    Save,
    Scope,
    checked_index,
)
from nnweave.compiler.kernels.kernel import Kernel, KernelSignature, Number, Parameter
from nnweave.compiler.kernels.writer import KernelWriter

__all__ = [
    "ExpressionStep",
    "FusedExpression",
    "Kernel",
    "KernelSignature",
    "KernelWriter",
    "Load",
    "Number",
    "Parameter",
    "Result",
    "Save",
    "Scope",
    "checked_index",
]
