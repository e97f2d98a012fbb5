"""The sizes that cost models assume for dynamic dimensions. They affect only speed."""

from collections.abc import Callable
from typing import TypeAlias

from nnweave.compiler.program import batch_symbols
from nnweave.ir import Bindings, Dim, Graph

Estimate: TypeAlias = Callable[[Dim], int]

TYPICAL_EXTENT = 256


def typical_sizes(graph: Graph) -> Estimate:
    """Takes a dynamic first axis to be a batch of one, and other dynamic dimensions to be large."""
    batches = batch_symbols(value.type for value in graph.inputs)
    sizes = Bindings({name: 1 if name in batches else TYPICAL_EXTENT for name in graph.symbols})
    return lambda dim: max(sizes(dim), 1)
