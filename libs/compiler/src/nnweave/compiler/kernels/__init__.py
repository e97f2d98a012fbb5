"""Kernel descriptions, and the fused element-wise expressions that they all carry."""

from nnweave.compiler.kernels.kernel import Kernel, Number, Parameter, Signature

__all__ = ["Kernel", "Number", "Parameter", "Signature"]
