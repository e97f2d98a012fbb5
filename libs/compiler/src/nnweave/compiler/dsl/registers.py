"""Scalars and vectors with Python's operators, and the function that they are written into."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias, overload

from nnweave.compiler.dsl.emitter import Emitter, Handle
from nnweave.ir import DType
from nnweave.ir.types import bool_, int32, int64


class Register:
    """A number, or a vector of `lanes` numbers. A scalar operand is spread over the lanes.

    Integers wrap around; `//` and `%` round toward zero, and need a divisor that is not zero.
    """

    __slots__ = ("dtype", "handle", "k", "lanes")

    def __init__(self, k: Function, handle: Handle, dtype: DType, lanes: int = 1) -> None:
        self.k, self.handle, self.dtype, self.lanes = k, handle, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the code runs; use k.when or k.select")

    def __add__(self, other: Operand) -> Register:
        return self if self._is(other, 0) else self._apply(other, "+")

    def __sub__(self, other: Operand) -> Register:
        return self if self._is(other, 0) else self._apply(other, "-")

    def __mul__(self, other: Operand) -> Register:
        return self if self._is(other, 1) else self._apply(other, "*")

    def __truediv__(self, other: Operand) -> Register:
        assert self.dtype.kind == "f", "integers divide with //"
        return self._apply(other, "/")

    def __floordiv__(self, other: Operand) -> Register:
        assert self.dtype.kind != "f", "floats divide with /"
        return self if self._is(other, 1) else self._apply(other, "/")

    def __mod__(self, other: Operand) -> Register:
        return self._apply(other, "%")

    def __and__(self, other: Operand) -> Register:
        return self if other is True else self._apply(other, "&")

    def __or__(self, other: Operand) -> Register:
        return self if other is False else self._apply(other, "|")

    def __xor__(self, other: Operand) -> Register:
        return self._apply(other, "^")

    def __lshift__(self, other: Operand) -> Register:
        return self._apply(other, "<<")

    def __rshift__(self, other: Operand) -> Register:
        return self._apply(other, ">>")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __rsub__(self, other: int | float) -> Register:
        return self.like(other) - self

    def __rtruediv__(self, other: int | float) -> Register:
        return self.like(other) / self

    def __rfloordiv__(self, other: int) -> Register:
        return self.like(other) // self

    def __rmod__(self, other: int) -> Register:
        return self.like(other) % self

    def __neg__(self) -> Register:
        return self._new(self.k.emitter.negate(self)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Register:
        return self ^ (1 if self.dtype == bool_ else -1)

    def __lt__(self, other: Operand) -> Register:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Register:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Register:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Register:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Register:
        return self._compare("==", other)

    def is_nan(self) -> Register:
        return self._new(self.k.emitter.is_nan(self), bool_)

    def like(self, number: int | float) -> Register:
        return self.k.constant(number, self.dtype, self.lanes)

    def astype(self, dtype: DType) -> Register:
        """Convert. A float must be in the range of the integer type that it becomes."""
        if dtype == self.dtype:
            return self
        if dtype == bool_:
            return ~self.equals(0)
        if dtype.kind == "f" and self.dtype.kind != "f" and self.dtype.itemsize < 4:
            return self.astype(int32).astype(dtype)  # which is what machines convert
        return self._new(self.k.emitter.convert(self, dtype), dtype)

    def view(self, dtype: DType) -> Register:
        """The same bits as another type, with as many lanes as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Register(self.k, self.k.emitter.bitcast(self, dtype, lanes), dtype, lanes)

    def __getitem__(self, lane: int) -> Register:
        if self.lanes == 1:
            return self
        return Register(self.k, self.k.emitter.extract(self, lane), self.dtype)

    def splat(self, lanes: int) -> Register:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"cannot spread {self.lanes} lanes over {lanes}"
        first = self.k.vector([self], lanes)
        return first.shuffle([0] * lanes, first)

    def shuffle(self, picks: Sequence[int], other: Register | None = None) -> Register:
        """Lanes chosen from this vector, which `other` (by default zeros) continues."""
        other = self.like(0) if other is None else other
        if len(picks) == 1 or self.lanes == 1:
            return self.k.vector([(self, other)[p // self.lanes][p % self.lanes] for p in picks])
        return Register(self.k, self.k.emitter.shuffle(self, other, picks), self.dtype, len(picks))

    def resized(self, lanes: int) -> Register:
        """The first lanes, followed by zeros."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def _new(self, handle: Handle, dtype: DType | None = None) -> Register:
        return Register(self.k, handle, self.dtype if dtype is None else dtype, self.lanes)

    def _is(self, other: Operand, number: int) -> bool:
        return self.dtype.kind != "f" and not isinstance(other, Register) and other == number

    def _apply(self, other: Operand, symbol: str) -> Register:
        a, b = self.k.unify(self, other)
        return Register(a.k, a.k.emitter.arithmetic(symbol, a, b), a.dtype, a.lanes)

    def _compare(self, symbol: str, other: Operand) -> Register:
        a, b = self.k.unify(self, other)
        return a._new(self.k.emitter.compare(symbol, a, b), bool_)


Operand: TypeAlias = Register | int | float
Index: TypeAlias = Register | int
"""An integer that is known either while the code is written or only when it runs."""
Truth: TypeAlias = Register | bool


def may_hold(condition: Truth) -> bool:
    """Whether code under this condition is worth writing: it is not known to be false."""
    return isinstance(condition, Register) or condition


class Variable:
    """A changing value, for use in the block where it was made and in the blocks within that."""

    def __init__(self, initial: Register) -> None:
        self._initial, self._handle = initial, initial.k.emitter.declare(initial)

    @property
    def value(self) -> Register:
        like = self._initial
        return Register(like.k, like.k.emitter.read(self._handle), like.dtype, like.lanes)

    @value.setter
    def value(self, value: Operand) -> None:
        k = self._initial.k
        k.emitter.assign(self._handle, k.unify(self._initial, value)[1])


class Function:
    """A function being written. `with k.loop` is a loop in its code; a Python `for` unrolls."""

    index_dtype: DType = int64
    """Of sizes and loop counters. A target for which that is slow may take int32."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter

    def constant(self, number: int | float, dtype: DType = int64, lanes: int = 1) -> Register:
        return Register(self, self.emitter.constant(number, dtype, lanes), dtype, lanes)

    def as_register(self, operand: Operand) -> Register:
        """A bare number becomes an index."""
        if isinstance(operand, Register):
            return operand
        return self.constant(operand, self.index_dtype)

    def unify(self, *operands: Operand) -> list[Register]:
        """The operands with one type and one number of lanes. Bare numbers alone are indices."""
        dtype, lanes = None, 1  # plain loops, as nearly every instruction passes through here
        for x in operands:
            if isinstance(x, Register):
                assert dtype is None or x.dtype is dtype or x.dtype == dtype, (dtype, x.dtype)
                dtype = x.dtype
                if x.lanes > lanes:
                    lanes = x.lanes
        unified = []
        for x in operands:
            if not isinstance(x, Register):
                x = self.constant(x, self.index_dtype if dtype is None else dtype, lanes)
            unified.append(x if x.lanes == lanes else x.splat(lanes))
        return unified

    def vector(self, elements: Sequence[Register], lanes: int | None = None) -> Register:
        """Scalars side by side, followed by zeros."""
        lanes = lanes or len(elements)
        if lanes == 1:
            return elements[0]
        return Register(self, self.emitter.vector(elements, lanes), elements[0].dtype, lanes)

    def lane_numbers(self, lanes: int, dtype: DType = int32) -> Register:
        if lanes == 1:
            return self.constant(0, dtype)
        return Register(self, self.emitter.lane_numbers(dtype, lanes), dtype, lanes)

    def first_lanes(self, count: Index, lanes: int) -> Register:
        """A mask of the first `count` lanes."""
        limit = count.astype(int32) if isinstance(count, Register) else count
        return self.lane_numbers(lanes) < limit

    def variable(self, initial: Operand) -> Variable:
        return Variable(self.as_register(initial))

    def select(self, condition: Truth, then: Operand, otherwise: Operand) -> Register:
        a, b = self.unify(then, otherwise)
        if not isinstance(condition, Register):
            return a if condition else b
        lanes = max(a.lanes, condition.lanes)
        chosen = self.emitter.select(condition, a.splat(lanes), b.splat(lanes))
        return Register(self, chosen, a.dtype, lanes)

    @overload
    def minimum(self, a: Register, b: Operand) -> Register: ...
    @overload
    def minimum(self, a: Index, b: Index) -> Index: ...
    def minimum(self, a: Any, b: Any) -> Any:
        """The lesser; `a` if either is NaN."""
        return self._prefer(b < a, b, a)

    @overload
    def maximum(self, a: Register, b: Operand) -> Register: ...
    @overload
    def maximum(self, a: Index, b: Index) -> Index: ...
    def maximum(self, a: Any, b: Any) -> Any:
        """The greater; `a` if either is NaN."""
        return self._prefer(b > a, b, a)

    @contextmanager
    def loop(self, stop: Index, *, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """`for index in range(start, stop, step)`, for a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield start
            return
        with self.when(start < stop):
            counter = self.variable(start)
            with self.emitter.do_while(lambda: counter.value < stop):
                index = counter.value
                yield index
                counter.value = index + step

    def loop_while(self, condition: Callable[[], Register]) -> AbstractContextManager[None]:
        return self.emitter.while_loop(condition)

    def when(self, condition: Truth) -> AbstractContextManager[None]:
        if isinstance(condition, Register):
            return self.emitter.when(condition)
        return nullcontext() if condition is True else self.when(self.constant(condition, bool_))

    def ret(self, result: Register | None = None) -> None:
        self.emitter.ret(result)

    def _prefer(self, condition: Truth, then: Operand, otherwise: Operand) -> Operand:
        if isinstance(condition, Register):
            return self.select(condition, then, otherwise)
        return then if condition else otherwise
