"""Composite operators: whole for a backend that accepts them, and decomposed for any other."""

from nnweave.composites.attention import Attention

__all__ = ["Attention"]
