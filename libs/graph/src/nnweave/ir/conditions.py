"""Conditions that only sizes decide, as dimensions that are 1 or 0."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from nnweave.ir.dim_folding import apply_to_dims, known_dims
from nnweave.ir.dims import Dim, bounds
from nnweave.ir.folding import Evaluator
from nnweave.ir.graph import Value
from nnweave.ir.types import Array

MAX_DEPTH = 16


def condition_of_sizes(
    condition: Value, outermost: Callable[[Value], Value], evaluate: Evaluator
) -> Dim | None:
    """`None` if it takes more than integer arithmetic. `outermost` sees through captures."""

    @cache
    def dims_of(value: Value, depth: int) -> Array | None:
        value = outermost(value)
        if (known := known_dims(value)) is not None:
            return np.array(known + 0, object)  # bools become ints
        if not (depth and (node := value.producer) and value.dtype.kind in "bi") or node.symbols:
            return None
        operands = [dims for x in node.inputs if (dims := dims_of(x, depth - 1)) is not None]
        if not operands or len(operands) < len(node.inputs):
            return None
        dims = apply_to_dims(node, operands, evaluate, as_condition=True)
        return dims if dims is None or all(_fits(dim, value) for dim in dims.flat) else None

    dims = dims_of(condition, MAX_DEPTH)
    return dims.item() if dims is not None and dims.size == 1 else None


def _fits(dim: Dim, value: Value) -> bool:
    """Tensors wrap around, and dimensions do not."""
    low, high = bounds(dim)
    if value.dtype.kind == "b":
        return low >= 0 and high <= 1
    return low >= np.iinfo(value.dtype).min and high <= np.iinfo(value.dtype).max
