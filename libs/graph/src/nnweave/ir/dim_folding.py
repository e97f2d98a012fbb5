"""Carries symbolic sizes through the small integer tensors in which models compute shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from nnweave import ops
from nnweave.errors import ExecutionError, ModelError
from nnweave.ir.dims import (
    Dim,
    bounds,
    depends_on_data,
    if_negative,
    maximum,
    minimum,
    nominal_size,
)
from nnweave.ir.folding import MAX_RANK, Evaluator
from nnweave.ir.graph import Node, Value
from nnweave.ir.guards import require_at_least
from nnweave.ir.operator import Operator
from nnweave.ir.types import Array, DType, TensorType, int32, int64

MAX_ELEMENTS = 64
MAX_LOOKBACK = 8


class _Undecided(Exception):
    """A comparison that the symbols' bounds do not settle."""


def _less(a: Dim, b: Dim) -> bool:
    low, high = bounds(a - b)
    if low < 0 <= high:
        raise _Undecided
    return high < 0


def _equal(a: Dim, b: Dim) -> bool:
    low, high = bounds(a - b)
    if low <= 0 <= high and a != b:
        raise _Undecided
    return a == b


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    if _less(b, 0):
        raise _Undecided
    return if_negative(a, -(-a // b), a // b) if b != 0 else 0


ELEMENTWISE: dict[type[Operator], Callable[..., Dim]] = {
    ops.Add: lambda a, b: a + b,
    ops.Sub: lambda a, b: a - b,
    ops.Mul: lambda a, b: a * b,
    ops.Div: _truncating_divide,
    ops.FloorDiv: lambda a, b: a // b if b != 0 else 0,
    ops.FloorMod: lambda a, b: a % b if b != 0 else 0,
    ops.Neg: lambda a: -a,
    ops.Abs: lambda a: maximum(a, -a),
    ops.Minimum: minimum,
    ops.Maximum: maximum,
    ops.Equal: _equal,
    ops.NotEqual: lambda a, b: not _equal(a, b),
    ops.Less: _less,
    ops.LessEqual: lambda a, b: not _less(b, a),
    ops.Where: lambda condition, a, b: a if condition else b,
}
_REDUCTIONS: dict[type[Operator], type[Operator]] = {
    ops.ReduceSum: ops.Add,
    ops.ReduceProd: ops.Mul,
    ops.ReduceMin: ops.Minimum,
    ops.ReduceMax: ops.Maximum,
}
_MOVES = (ops.Reshape, ops.Transpose, ops.Slice, ops.Concat, ops.Broadcast, ops.Gather)


def known_dims(value: Value, limit: int = MAX_ELEMENTS) -> Array | None:
    """The elements of a tensor of sizes, as an object array of dimensions."""
    if isinstance(value.op, ops.DimValues):
        return np.array(value.op.values, object).reshape(value.op.shape)
    if value.data is None or value.dtype.kind not in "biu" or value.quant:
        return None
    return value.data.astype(object) if value.data.size <= limit else None


def partly_known_dims(value: Value, depth: int = MAX_LOOKBACK) -> list[Dim | None]:
    """The elements of a tensor of sizes with a fixed shape; `None` where data decides one."""
    if (known := known_dims(value)) is not None:
        return list(known.flat)
    keeps_order = value.op == ops.Concat(0) or isinstance(value.op, ops.Reshape | ops.Cast)
    parts = value.operands if keeps_order and depth and value.type.size != 0 else ()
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
    if not any(isinstance(value.op, ops.DimValues) for value in node.inputs) or node.symbols:
        return None
    operands = [dims for value in node.inputs if (dims := known_dims(value)) is not None]
    if len(operands) < len(node.inputs):
        return None
    return apply_to_dims(node, operands, evaluate, ELEMENTWISE)


def apply_to_dims(
    node: Node,
    operands: list[Array],
    evaluate: Evaluator,
    functions: Mapping[type[Operator], Callable[..., Dim]],
) -> Array | None:
    """`functions` are the element-wise operators that it knows."""
    if len(node.outputs) != 1:
        return None
    if any(math.inf in map(abs, bounds(dim)) for dims in operands for dim in dims.flat):
        return None  # as tensors, sizes that are squared again and again at least wrap around
    op, result = node.op, node.output.type
    if nominal_size(result.shape) > MAX_ELEMENTS or result.rank > MAX_RANK:
        return None
    if isinstance(op, ops.Cast):
        return operands[0] if op.dtype.kind == "i" and op.dtype.itemsize >= 4 else None
    if type(op) in _REDUCTIONS and result.size == 1 and operands[0].size:
        combine = functions[_REDUCTIONS[type(op)]]
        return np.full(result.static_shape, reduce(combine, operands[0].flat), object)
    if isinstance(op, _MOVES):
        return _move(node, operands, evaluate)
    if function := functions.get(type(op)):
        try:
            return np.array(np.frompyfunc(function, len(operands), 1)(*operands), object)
        except _Undecided:
            return None
    return None


def _move(node: Node, operands: list[Array], evaluate: Evaluator) -> Array | None:
    """Run the operator on the elements' positions, and pick the elements by the result."""
    moved = operands[:1] if isinstance(node.op, ops.Gather) else operands
    indices = [value.data for value in node.inputs[len(moved) :] if value.data is not None]
    if len(moved) + len(indices) < len(operands):
        return None
    arrays = []
    start = 0
    for array in moved:
        arrays.append(np.arange(start, start + array.size).reshape(array.shape))
        start += array.size
    arrays += indices
    inputs = [Value(TensorType(array.dtype, array.shape)) for array in arrays]
    stand_in = Node(node.op, inputs, [TensorType(int64, node.output.shape)])
    try:
        (positions,) = evaluate(stand_in, arrays)
    except ExecutionError as error:
        raise ModelError(str(error)) from error
    return np.array(np.concatenate([array.ravel() for array in moved])[positions], object)
