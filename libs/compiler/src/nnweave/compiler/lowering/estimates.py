"""The sizes that cost models assume for dynamic dimensions. They affect only speed."""

from collections.abc import Callable
from typing import TypeAlias

from nnweave.ir import Bindings, Dim, Expr, Graph

Estimate: TypeAlias = Callable[[Dim], int]

TYPICAL_EXTENT = 256


def typical_sizes(graph: Graph) -> Estimate:
    """Takes a dynamic first axis to be a batch of one, and other dynamic dimensions to be large."""
    first = (value.shape[0] for value in graph.inputs if value.rank > 1)
    batches = {dim.name for dim in first if isinstance(dim, Expr)}
    sizes = Bindings({name: 1 if name in batches else TYPICAL_EXTENT for name in graph.symbols})
    return lambda dim: max(sizes(dim), 1)
