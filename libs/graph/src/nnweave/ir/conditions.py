"""Conditions that only sizes decide, as dimensions that are 1 or 0."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from nnweave import ops
from nnweave.ir.dim_folding import ELEMENTWISE, apply_to_dims, known_dims
from nnweave.ir.dims import Dim, bounds, if_equal, if_negative, maximum, minimum
from nnweave.ir.folding import Evaluator
from nnweave.ir.graph import Value
from nnweave.ir.operator import Operator
from nnweave.ir.types import Array

MAX_DEPTH = 16

_FUNCTIONS: dict[type[Operator], Callable[..., Dim]] = ELEMENTWISE | {
    ops.Equal: lambda a, b: if_equal(a, b, 1, 0),
    ops.NotEqual: lambda a, b: if_equal(a, b, 0, 1),
    ops.Less: lambda a, b: if_negative(a - b, 1, 0),
    ops.LessEqual: lambda a, b: if_negative(b - a, 0, 1),
    ops.Where: lambda condition, a, b: if_negative(-condition, a, b),
    ops.Not: lambda a: 1 - a,
    ops.And: minimum,
    ops.Or: maximum,
    ops.Xor: lambda a, b: if_equal(a, b, 0, 1),
}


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
        if isinstance(node.op, ops.Cast) and value.dtype.kind == "b":
            return np.array(np.frompyfunc(_FUNCTIONS[ops.NotEqual], 2, 1)(operands[0], 0), object)
        dims = apply_to_dims(node, operands, evaluate, _FUNCTIONS)
        return dims if dims is None or all(_fits(dim, value) for dim in dims.flat) else None

    dims = dims_of(condition, MAX_DEPTH)
    return dims.item() if dims is not None and dims.size == 1 else None


def _fits(dim: Dim, value: Value) -> bool:
    """Tensors wrap around, and dimensions do not."""
    low, high = bounds(dim)
    if value.dtype.kind == "b":
        return low >= 0 and high <= 1
    return low >= np.iinfo(value.dtype).min and high <= np.iinfo(value.dtype).max
