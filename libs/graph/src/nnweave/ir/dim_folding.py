"""Carries symbolic sizes through the small integer tensors in which models compute shapes."""

from __future__ import annotations

import math
from functools import singledispatch

import numpy as np

from nnweave.ir.dims import (
    Dim,
    bounds,
    depends_on_data,
    nominal_size,
)
from nnweave.ir.folding import MAX_RANK, Evaluator
from nnweave.ir.graph import Node, Value
from nnweave.ir.guards import require_at_least
from nnweave.ir.operator import Operator
from nnweave.ir.size_operators import DimValues
from nnweave.ir.types import Array, DType, int32, int64

MAX_ELEMENTS = 64
MAX_LOOKBACK = 8


@singledispatch
def apply_rule(
    op: Operator, node: Node, operands: list[Array], evaluate: Evaluator, as_condition: bool
) -> Array | None:
    """An operator's result on arrays of dimensions. Those that have one register it.

    With `as_condition`, a comparison that the bounds leave open gives a dimension of 1 or 0.
    """
    return None


@singledispatch
def keeps_order(op: Operator | None) -> bool:
    """Whether its result holds the elements of its inputs, one after another."""
    return False


def known_dims(value: Value, limit: int = MAX_ELEMENTS) -> Array | None:
    """The elements of a tensor of sizes, as an object array of dimensions."""
    if isinstance(value.op, DimValues):
        return np.array(value.op.values, object).reshape(value.op.shape)
    if value.data is None or value.dtype.kind not in "biu" or value.quant:
        return None
    return value.data.astype(object) if value.data.size <= limit else None


def partly_known_dims(value: Value, depth: int = MAX_LOOKBACK) -> list[Dim | None]:
    """The elements of a tensor of sizes with a fixed shape; `None` where data decides one."""
    if (known := known_dims(value)) is not None:
        return list(known.flat)
    parts = value.operands if keeps_order(value.op) and depth and value.type.size != 0 else ()
    if parts and all(p.dtype in (int32, int64) and p.type.is_static for p in (value, *parts)):
        return [dim for part in parts for dim in partly_known_dims(part, depth - 1)]
    return [None] * math.prod(value.type.static_shape)


def fold_dims(node: Node, evaluate: Evaluator) -> Array | None:
    """The node's result as dimensions, if its inputs are sizes and its operator is simple."""
    dims = _compute(node, evaluate)
    return dims if dims is not None and _presume_in_range(dims, node.output.dtype) else None


def _presume_in_range(dims: Array, dtype: DType) -> bool:
    """Tensors wrap around, and dimensions do not. Sizes that data decides are taken on trust."""
    if dtype.kind == "b":
        return True
    limits = np.iinfo(dtype)
    least, most = limits.min, limits.max
    margins = []
    for dim in dims.flat:
        low, high = bounds(dim)
        if (low < least or high > most) and not depends_on_data(dim):
            margins += [dim - least, most - dim]
    if any(bounds(margin)[1] < 0 for margin in margins):
        return False
    for margin in margins:
        require_at_least(margin, 0, f"the room that {dtype} leaves a computed size")
    return True


def _compute(node: Node, evaluate: Evaluator) -> Array | None:
    if not any(isinstance(value.op, DimValues) for value in node.inputs) or node.symbols:
        return None
    operands = [dims for value in node.inputs if (dims := known_dims(value)) is not None]
    if len(operands) < len(node.inputs):
        return None
    return apply_to_dims(node, operands, evaluate)


def apply_to_dims(
    node: Node, operands: list[Array], evaluate: Evaluator, as_condition: bool = False
) -> Array | None:
    if len(node.outputs) != 1:
        return None
    if any(math.inf in map(abs, bounds(dim)) for dims in operands for dim in dims.flat):
        return None  # as tensors, sizes that are squared again and again at least wrap around
    result = node.output.type
    if nominal_size(result.shape) > MAX_ELEMENTS or result.rank > MAX_RANK:
        return None
    return apply_rule(node.op, node, operands, evaluate, as_condition)
