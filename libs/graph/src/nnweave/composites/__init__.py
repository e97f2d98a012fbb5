"""Composite operators: whole for a backend that accepts them, and decomposed for any other."""

from nnweave.composites.attention import Attention
from nnweave.composites.weights import DequantizeBlocks, Widen

__all__ = ["Attention", "DequantizeBlocks", "Widen"]
