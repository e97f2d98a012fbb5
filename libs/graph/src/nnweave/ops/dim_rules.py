"""What operators make of tensors that hold dimensions. The IR folds sizes by these rules."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from nnweave.errors import ExecutionError, ModelError
from nnweave.ir.dim_folding import apply_rule, keeps_order
from nnweave.ir.dims import Dim, bounds, if_equal, if_negative, maximum, minimum
from nnweave.ir.folding import Evaluator
from nnweave.ir.graph import Node, Value
from nnweave.ir.operator import Operator
from nnweave.ir.types import Array, TensorType, int64
from nnweave.ops.binary import (
    Add,
    And,
    Div,
    Equal,
    FloorDiv,
    FloorMod,
    Less,
    LessEqual,
    Maximum,
    Minimum,
    Mul,
    NotEqual,
    Or,
    Sub,
    Where,
    Xor,
)
from nnweave.ops.conversion import Cast
from nnweave.ops.indexing import Gather
from nnweave.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose
from nnweave.ops.reduction import ReduceMax, ReduceMin, ReduceProd, ReduceSum
from nnweave.ops.unary import Abs, Neg, Not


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


_ELEMENTWISE: dict[type[Operator], Callable[..., Dim]] = {
    Add: lambda a, b: a + b,
    Sub: lambda a, b: a - b,
    Mul: lambda a, b: a * b,
    Div: _truncating_divide,
    FloorDiv: lambda a, b: a // b if b != 0 else 0,
    FloorMod: lambda a, b: a % b if b != 0 else 0,
    Neg: lambda a: -a,
    Abs: lambda a: maximum(a, -a),
    Minimum: minimum,
    Maximum: maximum,
    Equal: _equal,
    NotEqual: lambda a, b: not _equal(a, b),
    Less: _less,
    LessEqual: lambda a, b: not _less(b, a),
    Where: lambda condition, a, b: a if condition else b,
}
_CONDITIONS: dict[type[Operator], Callable[..., Dim]] = _ELEMENTWISE | {
    Equal: lambda a, b: if_equal(a, b, 1, 0),
    NotEqual: lambda a, b: if_equal(a, b, 0, 1),
    Less: lambda a, b: if_negative(a - b, 1, 0),
    LessEqual: lambda a, b: if_negative(b - a, 0, 1),
    Where: lambda condition, a, b: if_negative(-condition, a, b),
    Not: lambda a: 1 - a,
    And: minimum,
    Or: maximum,
    Xor: lambda a, b: if_equal(a, b, 0, 1),
}
_REDUCTIONS: dict[type[Operator], type[Operator]] = {
    ReduceSum: Add,
    ReduceProd: Mul,
    ReduceMin: Minimum,
    ReduceMax: Maximum,
}
_MOVES = (Reshape, Transpose, Slice, Concat, Broadcast, Gather)


def _cast(
    op: Cast, node: Node, operands: list[Array], evaluate: Evaluator, as_condition: bool
) -> Array | None:
    if as_condition and op.dtype.kind == "b":
        return np.array(np.frompyfunc(_CONDITIONS[NotEqual], 2, 1)(operands[0], 0), object)
    return operands[0] if op.dtype.kind == "i" and op.dtype.itemsize >= 4 else None


def _reduce(op: Operator, node: Node, operands: list[Array], *_: object) -> Array | None:
    if node.output.type.size != 1 or not operands[0].size:
        return None
    combine = _ELEMENTWISE[_REDUCTIONS[type(op)]]
    return np.full(node.output.type.static_shape, reduce(combine, operands[0].flat), object)


def _elementwise(
    op: Operator, node: Node, operands: list[Array], evaluate: Evaluator, as_condition: bool
) -> Array | None:
    if not (function := (_CONDITIONS if as_condition else _ELEMENTWISE).get(type(op))):
        return None
    if isinstance(op, Not | And | Or | Xor) and node.output.dtype.kind != "b":
        return None  # on integers they are bitwise
    try:
        return np.array(np.frompyfunc(function, len(operands), 1)(*operands), object)
    except _Undecided:
        return None


def _move(
    op: Operator, node: Node, operands: list[Array], evaluate: Evaluator, _: bool
) -> Array | None:
    """Run the operator on the elements' positions, and pick the elements by the result."""
    moved = operands[:1] if isinstance(op, Gather) else operands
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
    stand_in = Node(op, inputs, [TensorType(int64, node.output.shape)])
    try:
        (positions,) = evaluate(stand_in, arrays)
    except ExecutionError as error:
        raise ModelError(str(error)) from error
    return np.array(np.concatenate([array.ravel() for array in moved])[positions], object)


def register_dim_rules() -> None:
    for kinds, rule in ((_CONDITIONS, _elementwise), (_REDUCTIONS, _reduce), (_MOVES, _move)):
        for kind in kinds:
            apply_rule.register(kind, rule)
    apply_rule.register(Cast, _cast)
    keeps_order.register(Concat, lambda op: op.axis == 0)
    keeps_order.register(Reshape, lambda op: True)
    keeps_order.register(Cast, lambda op: True)
