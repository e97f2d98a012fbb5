"""Fused element-wise expressions, which run alone or as the epilogue of another kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from nnweave.compiler.dsl import numeric
from nnweave.compiler.dsl.pointers import Pointer
from nnweave.compiler.dsl.registers import Index, Register
from nnweave.compiler.kernels import elementwise
from nnweave.compiler.kernels.kernel import Number
from nnweave.compiler.kernels.writer import KernelWriter
from nnweave.compiler.views import Access
from nnweave.ir import Dim, DType, Operator, Shape
from nnweave.ir.types import int32, int64
from nnweave.lazy import cached_property, dataclass


@dataclass(frozen=True)
class Result:
    """What the kernel itself computed at this position."""


@dataclass(frozen=True)
class Load:
    """The step's tensor, further moved by one argument for each of `index_strides`.

    With `limits`, the indices may count from the end, and the run fails if one is out of range.
    """

    index_strides: Shape = ()
    limits: Shape | None = None


@dataclass(frozen=True)
class Save:
    """Write the argument to the step's tensor."""


@dataclass(frozen=True)
class ExpressionStep:
    action: Operator | Number | Result | Load | Save
    dtype: DType
    arguments: tuple[int, ...] = ()
    """Earlier steps, by their positions."""
    access: Access | None = None


@dataclass(frozen=True)
class FusedExpression:
    """Steps over a space of positions, whose last axis runs along the lanes of a vector."""

    steps: tuple[ExpressionStep, ...]

    @property
    def strides(self) -> list[Shape]:
        """The strides of each tensor that it reads or writes."""
        return [step.access.strides for step in self.steps if step.access]

    def with_strides(self, strides: Sequence[Shape]) -> FusedExpression:
        """The expression over another arrangement of its space."""
        new = iter(strides)
        steps = (
            replace(step, access=step.access.with_strides(next(new))) if step.access else step
            for step in self.steps
        )
        return FusedExpression(tuple(steps))

    def rearranged(self, arrange: Callable[[Shape], Shape]) -> FusedExpression:
        return self.with_strides([arrange(strides) for strides in self.strides])

    def generalized(self, axes: int, passed: Callable[[Dim], Dim]) -> FusedExpression:
        """For `Kernel.generalized`: the strides on the first `axes` axes become parameters."""
        return self.rearranged(
            lambda strides: (*(s if s == 0 else passed(s) for s in strides[:axes]), *strides[axes:])
        )

    @cached_property
    def cost(self) -> int:
        """Roughly the number of instructions for one vector."""
        return sum(
            elementwise.cost(step.action) if isinstance(step.action, Operator) else 1
            for step in self.steps
            if step.arguments or step.access
        )


_RESULT = -1
"""Stands beside the axes for what only `Scope.finish` supplies."""


class Scope:
    """An expression at a partly fixed position. Each step runs as soon as all its axes are fixed.

    So what does not change along a loop is computed outside it, and what does not change along
    the lanes is computed as a scalar.
    """

    def __init__(self, k: KernelWriter, expression: FusedExpression, rank: int, lanes: int) -> None:
        self._k, self.expression, self._steps = k, expression, expression.steps
        self.lanes, self.last_axis = lanes, rank - 1
        self._free = frozenset({_RESULT, *range(rank)})
        self._axes: list[frozenset[int]] = []
        """For each step, the axes along which it changes."""
        for step in self._steps:
            own = {a for a, s in enumerate(step.access.strides) if s != 0} if step.access else set()
            if isinstance(step.action, Result | Save):
                own |= self._free
            self._axes.append(frozenset(own).union(*(self._axes[a] for a in step.arguments)))
        self._count: Index = lanes
        self._pointers = {n: k.start(s.access) for n, s in enumerate(self._steps) if s.access}
        self._values: dict[int, Register] = {}
        self._spread: dict[int, Register] = {}
        """The same values, each over all the lanes."""
        self._run_ready()

    def shift(self, axis: int, index: Index) -> Scope:
        """Move along an axis, which stays free."""
        moved = self._copy()
        moved._pointers = {
            n: self._k.advance(pointer, index, self._stride(n, axis))
            for n, pointer in self._pointers.items()
        }
        return moved

    def at(self, axis: int, index: Index, count: Index | None = None) -> Scope:
        """Fix an axis. On the last one, `count` is the number of lanes in use."""
        fixed = self.shift(axis, index)
        fixed._free = self._free - {axis}
        fixed._count = self._count if count is None else count
        fixed._run_ready()
        return fixed

    def at_leading(self, position: Sequence[Index]) -> Scope:
        scope = self
        for axis, index in enumerate(position):
            scope = scope.at(axis, index)
        return scope

    def finish(self, result: Register | None = None) -> None:
        """Run the remaining steps and store the outputs. All axes must be fixed."""
        self._finished(result)

    def compute(self, result: Register | None = None) -> Register:
        """`finish` for an expression that stores nothing: gives the value of its last step."""
        return self._finished(result)._spread[len(self._steps) - 1]

    def _finished(self, result: Register | None) -> Scope:
        assert self._free == {_RESULT}
        done = self._copy()
        done._free = frozenset()
        done._run_ready(result)
        return done

    def _copy(self) -> Scope:
        twin = object.__new__(type(self))  # five times as fast as `copy.copy`
        vars(twin).update(vars(self))
        return twin

    def _stride(self, n: int, axis: int) -> Dim:
        access = self._steps[n].access
        assert access
        return access.strides[axis]

    def _run_ready(self, result: Register | None = None) -> None:
        self._values, self._spread = dict(self._values), dict(self._spread)
        for n, step in enumerate(self._steps):
            if n in self._values or self._axes[n] & self._free:
                continue
            lanes = self.lanes if self.last_axis in self._axes[n] else 1
            arguments = [(self._spread if lanes > 1 else self._values)[a] for a in step.arguments]
            match step.action:
                case Result():
                    assert result is not None
                    value = result
                case Number():
                    value = self._k.parameter(step.action)
                case Load():
                    value = self._load(n, step.action, lanes)
                case Save():
                    self._pointers[n].store(arguments[0], self._count, self._lane_stride(n))
                    continue
                case _:
                    value = elementwise.emit(step.action, arguments)
            self._values[n], self._spread[n] = value, value.splat(self.lanes)

    def _lane_stride(self, n: int) -> Index:
        return self._k.size(self._stride(n, self.last_axis))

    def _load(self, n: int, load: Load, lanes: int) -> Register:
        k, pointer, stride = self._k, self._pointers[n], self._lane_stride(n)
        offsets: Register | None = None
        for position, argument in enumerate(self._steps[n].arguments):
            index = self._only_in_use(self._values[argument])
            if load.limits is not None:
                index = checked_index(k, index.astype(int64), k.size(load.limits[position]))
            offset = index.astype(k.index_dtype) * k.size(load.index_strides[position])
            if index.lanes == 1:
                pointer += offset
            else:
                offsets = offset if offsets is None else offsets + offset
        if offsets is not None:
            return self._gather(pointer, offsets, stride)
        if isinstance(stride, int) and stride == 0:
            return pointer.load().splat(lanes)
        return pointer.load(lanes, self._count, stride)

    def _gather(self, pointer: Pointer, offsets: Register, stride: Index) -> Register:
        if isinstance(stride, Register) or stride != 0:
            lanes = self._only_in_use(self._k.lane_numbers(offsets.lanes, int32))
            offsets += lanes.astype(offsets.dtype) * stride
        return pointer.gather(offsets)

    def _only_in_use(self, index: Register) -> Register:
        """Zero in the lanes past the end, whose indices could be anything."""
        if index.lanes == 1 or (isinstance(self._count, int) and self._count == index.lanes):
            return index
        return self._k.select(self._k.first_lanes(self._count, index.lanes), index, 0)


def checked_index(k: KernelWriter, index: Register, limit: Index) -> Register:
    """An index that may count from the end, from the start. The run fails if it is out of range."""
    limit = limit.astype(index.dtype) if isinstance(limit, Register) else limit
    index = k.select(index < 0, index + limit, index)
    k.fail_if(numeric.any_lane((index < 0) | (index >= limit)))
    return index
