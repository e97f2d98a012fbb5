"""Kernel descriptions, and the fused element-wise expressions that they all carry."""

from nnweave.compiler.kernels import elementwise
from nnweave.compiler.kernels.expression import (
    FusedExpression,
    Instruction,
    Load,
    Result,
    Save,
    Scope,
    checked_index,
)
from nnweave.compiler.kernels.kernel import Kernel, Number, Parameter, Signature
from nnweave.compiler.kernels.writer import KernelWriter

__all__ = [
    "FusedExpression",
    "Instruction",
    "Kernel",
    "KernelWriter",
    "Load",
    "Number",
    "Parameter",
    "Result",
    "Save",
    "Scope",
    "Signature",
    "checked_index",
    "elementwise",
]
