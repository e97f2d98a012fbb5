"""Builds the fused expression of a group's element-wise nodes.

In registers a quantized number is a float32 less its zero point. Loads and stores convert it from
and to the tensor's encoding.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnweave import integer, ops
from nnweave.compiler.kernels.elementwise import (
    Bound,
    Convert,
    Narrow,
    RoundBetween,
    RoundSmall,
    RoundToInteger,
)
from nnweave.compiler.kernels.expression import ExpressionStep, FusedExpression, Load, Result, Save
from nnweave.compiler.kernels.kernel import Number
from nnweave.compiler.rules.private_ops import Copy, FusedGather, Position, Store, SubtractZeroPoint
from nnweave.compiler.views import Encoding, View
from nnweave.ir import DType, Node, Operator, Shape, Value
from nnweave.ir.types import float32, int32, uint8
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class _Term:
    step: int
    unrounded: bool = False
    """Rounding waits, since storing an integer does it for free."""
    source: tuple[int, Encoding] | None = None
    """The step that it was converted from, which lets a copy skip the conversions."""


def _is_clipped_to_fit(x: Value, dtype: DType) -> bool:
    """Whether one clamp can do for a clip and the cast to bytes after it, with 0 for NaN."""
    is_clip = isinstance(x.op, ops.Clip) and x.op.low == 0 <= x.op.high <= 255
    return is_clip and x.dtype == float32 and dtype == uint8


def _greatest_size(x: Value, steps: int = 4) -> float:
    """A bound on `abs(x)` if it is a sum of scaled integers. Otherwise it may be NaN: no bound."""
    if x.dtype.kind != "f" or isinstance(x.op, SubtractZeroPoint):
        return 2.0**64
    if x.data is not None:
        return float(np.abs(x.data).max(initial=1))
    if not steps or not isinstance(x.op, ops.Cast | ops.Add | ops.Sub | ops.Mul):
        return math.inf
    sizes = [_greatest_size(operand, steps - 1) for operand in x.operands]
    return math.prod(sizes) if isinstance(x.op, ops.Mul) else sum(sizes)


class ExpressionBuilder:
    def __init__(
        self, space: Shape, view_of: Callable[[Value], View], clamps_integers: bool = False
    ) -> None:
        self._space, self._view_of, self._clamps_integers = space, view_of, clamps_integers
        self._steps: list[ExpressionStep] = []
        self._terms: dict[Value, _Term] = {}

    def take_result(self, value: Value, encoding: Encoding) -> None:
        """The kernel itself supplies `value`, in this encoding."""
        result = self._add(ExpressionStep(Result(), encoding.dtype))
        self._terms[value] = self._decoded(result, encoding, value)

    def saturate(self, value: Value) -> None:
        """Keep a quantized result within its type."""
        zero, limits = integer.quantization(value.type).zero_point, np.iinfo(value.dtype)
        self._terms[value] = self._bounded(value, limits.min - zero, limits.max - zero)

    def take_constant(self, value: Value, stored: float) -> None:
        encoding = Encoding.of(value.type)
        self._terms[value] = self._decoded(self._number(stored, value.dtype), encoding, value)

    def take_view(self, value: Value, view: View) -> None:
        load = ExpressionStep(
            Load(), view.encoding.dtype, access=view.broadcast(self._space).access
        )
        self._terms[value] = self._decoded(self._add(load), view.encoding, value)

    def compute(self, node: Node) -> None:
        self._terms[node.output] = self._term_of(node)

    def save(self, value: Value, view: View) -> None:
        encoded = self._encoded(value, view.encoding)
        self._add(ExpressionStep(Save(), view.encoding.dtype, (encoded,), view.access))

    def finish(self) -> FusedExpression:
        """The steps that the stores depend on."""
        needed = {n for n, step in enumerate(self._steps) if isinstance(step.action, Save)}
        for n in reversed(range(len(self._steps))):
            if n in needed:
                needed.update(self._steps[n].arguments)
        places = {old: new for new, old in enumerate(sorted(needed))}
        steps = []
        for step in (self._steps[n] for n in places):
            steps.append(replace(step, arguments=tuple(places[n] for n in step.arguments)))
        return FusedExpression(tuple(steps))

    def _term_of(self, node: Node) -> _Term:
        op, y = node.op, node.output
        x, *others = node.inputs
        match op:
            case SubtractZeroPoint():
                return _Term(self._exact(x))
            case Copy():
                return self._term(x)
            case Store() if self._clamps_integers and _greatest_size(x) < 2.0**127:
                zero = op.quant.zero_point
                rounding = RoundBetween(zero, op.low + zero, op.high + zero)
                whole = self._apply(rounding, int32, self._exact(x))
                return self._decoded(whole, Encoding(int32, zero), y)
            case Store():
                return self._bounded(x, op.low, op.high)
            case Position():
                zero = Encoding.of(x.type).zero - np.iinfo(x.dtype).min
                return _Term(self._encoded(x, Encoding(int32, zero)))
            case FusedGather():
                return self._gathered(op, x, others, y)
            case ops.Reinterpret():
                stored = self._encoded(x, Encoding.of(x.type))
                bits = self._apply(ops.Reinterpret(y.dtype), y.dtype, stored)
                return self._decoded(bits, Encoding.of(y.type), y)
            case ops.Cast() if y.dtype == float32 and (source := self._term(x).source):
                return _Term(self._apply(Convert(float32), float32, source[0]))
            case ops.Cast() if _is_clipped_to_fit(x, y.dtype) and x.operands[0] in self._terms:
                assert isinstance(x.op, ops.Clip)
                bounded = self._bounded(x.operands[0], 0, x.op.high).step
                whole = self._apply(Convert(int32), int32, bounded)
                return _Term(self._apply(Narrow(y.dtype), y.dtype, whole))
        dtype = float32 if y.quant else y.dtype
        return _Term(self._apply(op, dtype, *map(self._exact, node.inputs)))

    def _gathered(self, op: FusedGather, x: Value, indices: list[Value], y: Value) -> _Term:
        view, count = self._view_of(x), len(indices)
        rest = replace(view, shape=view.shape[count:], strides=view.strides[count:])
        load = Load(view.strides[:count], view.shape[:count] if op.checked else None)
        arguments = tuple(map(self._exact, indices))
        access = rest.broadcast(self._space).access
        loaded = self._add(ExpressionStep(load, access.dtype, arguments, access))
        return self._decoded(loaded, view.encoding, y)

    def _term(self, value: Value) -> _Term:
        if value not in self._terms:
            if value.data is not None and value.data.size == 1:
                self.take_constant(value, value.data.item())
            else:
                self.take_view(value, self._view_of(value))
        return self._terms[value]

    def _exact(self, value: Value) -> int:
        term = self._term(value)
        return self._apply(RoundSmall(), float32, term.step) if term.unrounded else term.step

    def _bounded(self, value: Value, low: float, high: float) -> _Term:
        bounds = (self._number(bound, float32) for bound in (low, high))
        return _Term(self._apply(Bound(), float32, self._exact(value), *bounds), unrounded=True)

    def _decoded(self, step: int, encoding: Encoding, value: Value) -> _Term:
        converted = self._converted(step, float32 if value.quant else value.dtype)
        return _Term(self._shifted(converted, -encoding.zero), source=(step, encoding))

    def _encoded(self, value: Value, encoding: Encoding) -> int:
        term, dtype = self._term(value), encoding.dtype
        if not value.quant or dtype.kind == "f":
            return self._converted(self._exact(value), dtype)
        if term.source and term.source[1].dtype.kind != "f":
            step, stored = term.source
            return self._shifted(self._converted(step, dtype), encoding.zero - stored.zero)
        whole = self._shifted(self._apply(RoundToInteger(), int32, term.step), encoding.zero)
        return whole if dtype == int32 else self._apply(Narrow(dtype), dtype, whole)

    def _converted(self, step: int, dtype: DType) -> int:
        return (
            step if self._steps[step].dtype == dtype else self._apply(Convert(dtype), dtype, step)
        )

    def _shifted(self, step: int, amount: int) -> int:
        dtype = self._steps[step].dtype
        if not amount:
            return step
        wrapped = np.array(amount).astype(dtype).item()
        return self._apply(ops.Add(), dtype, step, self._number(wrapped, dtype))

    def _number(self, number: float, dtype: DType) -> int:
        return self._add(ExpressionStep(Number(number, dtype), dtype))

    def _apply(self, op: Operator, dtype: DType, *arguments: int) -> int:
        return self._add(ExpressionStep(op, dtype, arguments))

    def _add(self, step: ExpressionStep) -> int:
        self._steps.append(step)
        return len(self._steps) - 1
