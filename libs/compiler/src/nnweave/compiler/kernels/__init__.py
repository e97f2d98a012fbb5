"""Kernel descriptions, and the fused element-wise expressions that they all carry."""

from nnweave.compiler.kernels.attention import AttentionOperands
from nnweave.compiler.kernels.expression import (
    ExpressionStep,
    FusedExpression,
    Load,
    Result,
    Save,
    Scope,
)
from nnweave.compiler.kernels.fold import Fold
from nnweave.compiler.kernels.heap import Heap
from nnweave.compiler.kernels.kernel import Kernel, KernelSignature, Number, Parameter
from nnweave.compiler.kernels.panels import QUAD, SLAB, PanelLayout, PanelReader, Run, Scaling
from nnweave.compiler.kernels.serial import Line, LineKernel, Scatter
from nnweave.compiler.kernels.statistics import Folder, Normalize, Reader, Statistic
from nnweave.compiler.kernels.writer import KernelWriter

__all__ = [
    "QUAD",
    "SLAB",
    "AttentionOperands",
    "ExpressionStep",
    "Fold",
    "Folder",
    "FusedExpression",
    "Heap",
    "Kernel",
    "KernelSignature",
    "KernelWriter",
    "Line",
    "LineKernel",
    "Load",
    "Normalize",
    "Number",
    "PanelLayout",
    "PanelReader",
    "Parameter",
    "Reader",
    "Result",
    "Run",
    "Save",
    "Scaling",
    "Scatter",
    "Scope",
    "Statistic",
]
