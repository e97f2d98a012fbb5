"""Turns the element-wise nodes around attention's scores into the steps of one expression.

A mask that is computed from positions then never exists as a tensor, however many layers share it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from nnweave import compose, ops
from nnweave.compiler.kernels import elementwise
from nnweave.compiler.kernels.expression import ExpressionStep, Load, Result
from nnweave.compiler.kernels.kernel import Number
from nnweave.compiler.rules.score_chains import Link, is_plain_step
from nnweave.ir import Builder, Dim, DType, Node, Operator, Shape, Value
from nnweave.ir.types import float32

MAX_STEPS = 40
"""A longer mask is cheaper to read than to compute again for each head."""
MAX_VIEWS = 8
_SLOW_FOR_INTEGERS = ops.Div | ops.FloorDiv | ops.FloorMod | ops.Rem


class _View(NamedTuple):
    op: Operator
    old: Shape
    new: Shape


class ScoreSteps:
    """Steps over `space`. The first is the product, and each `Load` reads one of `tensors`."""

    PRODUCT = 0

    def __init__(self, b: Builder, space: Shape) -> None:
        self._b, self._space = b, space
        self.steps = [ExpressionStep(Result(), float32)]
        self.tensors: list[Value] = []
        self._taken: dict[tuple[Value, Shape, tuple[_View, ...]], int] = {}
        self._begun = 0

    def apply(self, op: Operator, *arguments: int, dtype: DType = float32) -> int:
        return self._add(ExpressionStep(op, dtype, arguments))

    def number(self, number: float, dtype: DType = float32) -> int:
        return self._add(ExpressionStep(Number(number, dtype), dtype))

    def follow(self, links: Sequence[Link]) -> tuple[ExpressionStep, ...]:
        """Add the nodes that follow the product, each of which reads the one before it."""
        score = self.PRODUCT
        for (before, _), link in pairwise(links):
            node, y = link.node, link.node.output
            if not node.op.rearranges:
                turn = ops.Transpose((*range(y.rank - 2), y.rank - 1, y.rank - 2))
                views = (_View(turn, y.shape, link.shape),) if link.is_turned else ()
                taken = [
                    score if x is before.output else self.take(x, link.shape, views)
                    for x in node.inputs
                ]
                score = self.apply(node.op, *taken, dtype=y.dtype)
        return tuple(self.steps)

    def take(self, value: Value, shape: Shape, views: tuple[_View, ...] = ()) -> int:
        """The step for a value that, after `views`, broadcasts to `shape`: the space, reshaped."""
        if (key := (value, shape, views)) not in self._taken:
            self._taken[key] = self._compute(value, shape, views)
        return self._taken[key]

    def _compute(self, value: Value, shape: Shape, views: tuple[_View, ...]) -> int:
        if value.data is not None and value.data.size == 1:
            return self.number(value.data.item(), value.dtype)
        node, self._begun = value.producer, self._begun + 1
        if node and _is_matrix(value) and self._begun < MAX_STEPS:
            if _is_cheap(node):
                arguments = [self.take(x, shape, views) for x in node.inputs]
                return self.apply(node.op, *arguments, dtype=value.dtype)
            if _keeps_broadcasts(node) and len(views) < MAX_VIEWS:
                (x,) = node.inputs
                return self.take(x, shape, (_View(node.op, x.shape, value.shape), *views))
        for view in views:
            value = _viewed(self._b, value, view)
        self.tensors.append(regrouped(self._b, value, shape, self._space))
        return self._add(ExpressionStep(Load(), value.dtype))

    def _add(self, step: ExpressionStep) -> int:
        self.steps.append(step)
        return len(self.steps) - 1


def _is_matrix(value: Value) -> bool:
    return value.rank >= 2 and 1 not in value.shape[-2:]


def regrouped(b: Builder, x: Value, old: Shape, new: Shape) -> Value:
    """From a tensor that broadcasts to `old`, one that broadcasts to `old` reshaped to `new`."""
    x = compose.with_rank(b, x, len(old))
    if (shape := _split_like(x.shape, old, new)) is not None:
        return compose.reshape_to(b, x, shape)
    matrix = x.shape[-2:]
    if set(x.shape[:-2]) <= {1}:
        return compose.with_rank(b, compose.reshape_to(b, x, matrix), len(new))
    return compose.reshape_to(b, compose.expand(b, x, (*old[:-2], 1, 1)), (*new[:-2], *matrix))


def _split_like(own: Shape, old: Shape, new: Shape) -> Sequence[Dim] | None:
    """`own` with its axes split as those of `old` are in `new`, unless `new` merges any."""
    split: list[Dim] = []
    for mine, whole in zip(own, old, strict=True):
        covered: Dim = 1
        while covered != whole:
            if len(split) == len(new):
                return None
            covered *= new[len(split)]
            split.append(1 if mine == 1 else new[len(split)])
    return split + [1] * (len(new) - len(split))


def _is_cheap(node: Node) -> bool:
    is_slow = isinstance(node.op, _SLOW_FOR_INTEGERS) and node.output.dtype.kind != "f"
    return is_plain_step(node) and elementwise.cost(node.op) == 1 and not is_slow


def _keeps_broadcasts(node: Node) -> bool:
    """Whether it is a view that can be taken of each operand of its input instead."""
    if isinstance(node.op, ops.Reshape):
        old = node.inputs[0].shape
        return _split_like(old, old, node.output.shape) is not None
    return isinstance(node.op, ops.Broadcast | ops.Transpose | ops.Slice)


def _viewed(b: Builder, x: Value, view: _View) -> Value:
    """The view of a tensor that broadcasts to its input. Axes of size 1 stay so."""
    op, old, new = view
    x = compose.with_rank(b, x, len(old))
    if isinstance(op, ops.Reshape):
        return regrouped(b, x, old, new)
    if isinstance(op, ops.Transpose):
        return b.add(op, x)
    if isinstance(op, ops.Slice):
        spans = enumerate(zip(op.starts, op.sizes, op.steps, strict=True))
        return compose.cut(b, x, {axis: span for axis, span in spans if x.shape[axis] != 1})
    return x
