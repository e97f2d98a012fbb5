"""Scalars and vectors in registers, with NumPy's element types and Python's operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

from nnweave.ir import DType
from nnweave.ir.types import bool_, int32

if TYPE_CHECKING:
    from nnweave_cpu.dsl.function import Function

Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"
"""An int64 that is known either while the code is written or only when it runs."""
Truth: TypeAlias = "Value | bool"

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def may_hold(condition: Truth) -> bool:
    """Whether code under this condition is worth writing: it is not known to be false."""
    return isinstance(condition, Value) or condition


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if lanes > 1:
        return ir.VectorType(llvm_type(dtype), lanes)
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return ir.IntType(1 if dtype == bool_ else 8 * dtype.itemsize)


def llvm_constant(number: int | float, dtype: DType, lanes: int = 1) -> Any:
    scalar = ir.Constant(llvm_type(dtype), float(number) if dtype.kind == "f" else int(number))
    if lanes == 1:
        return scalar
    return _VectorText(llvm_type(dtype, lanes), f"splat ({scalar})")


class _VectorText(ir.Constant):  # type: ignore[misc]
    """A constant vector, already written out. llvmlite would make an object of each lane."""

    def __init__(self, type_: Any, text: str) -> None:
        self.type, self.constant, self._text = type_, (), text

    def _get_reference(self) -> str:
        return self._text


class Value:
    """A number, or a vector of `lanes` numbers. A scalar operand is spread over the lanes.

    Integers wrap around; `//` and `%` round toward zero, and need a divisor that is not zero.
    """

    def __init__(self, k: Function, llvm: Any, dtype: DType, lanes: int = 1) -> None:
        self.k, self.llvm, self.dtype, self.lanes = k, llvm, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the code runs; use k.when or k.select")

    def __add__(self, other: Operand) -> Value:
        return self if self._is(other, 0) else self._apply(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Value:
        return self if self._is(other, 0) else self._apply(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Value:
        return self if self._is(other, 1) else self._apply(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._apply(other, "fdiv", "")

    def __floordiv__(self, other: Operand) -> Value:
        return self if self._is(other, 1) else self._apply(other, "", "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._apply(other, "", "srem", "urem")

    def __and__(self, other: Operand) -> Value:
        return self if other is True else self._apply(other, "", "and_")

    def __or__(self, other: Operand) -> Value:
        return self if other is False else self._apply(other, "", "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._apply(other, "", "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._apply(other, "", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._apply(other, "", "ashr", "lshr")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __rsub__(self, other: int | float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: int | float) -> Value:
        return self.like(other) / self

    def __rfloordiv__(self, other: int) -> Value:
        return self.like(other) // self

    def __rmod__(self, other: int) -> Value:
        return self.like(other) % self

    def __neg__(self) -> Value:
        return self._new(self.k.builder.fneg(self.llvm)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == bool_ else -1)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def is_nan(self) -> Value:
        return self._new(self.k.builder.fcmp_unordered("uno", self.llvm, self.llvm), bool_)

    def like(self, number: int | float) -> Value:
        return self.k.constant(number, self.dtype, self.lanes)

    def astype(self, dtype: DType) -> Value:
        """Convert. A float must be in the range of the integer type that it becomes."""
        if dtype == self.dtype:
            return self
        if dtype == bool_:
            return ~self.equals(0)
        signed, wider = self.dtype.kind == "i", dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if wider else "fptrunc"
        elif self.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            if self.dtype.itemsize < 4:
                return self.astype(int32).astype(dtype)
            instruction = "sitofp" if signed else "uitofp"
        elif wider or self.dtype == bool_:
            instruction = "sext" if signed else "zext"
        else:
            instruction = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        convert = getattr(self.k.builder, instruction)
        return self._new(convert(self.llvm, llvm_type(dtype, self.lanes)), dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type, with as many lanes as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        bits = self.k.builder.bitcast(self.llvm, llvm_type(dtype, lanes))
        return Value(self.k, bits, dtype, lanes)

    def __getitem__(self, lane: int) -> Value:
        if self.lanes == 1:
            return self
        element = self.k.builder.extract_element(self.llvm, llvm_constant(lane, int32))
        return Value(self.k, element, self.dtype)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"cannot spread {self.lanes} lanes over {lanes}"
        return self.k.vector([self], lanes).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lanes chosen from this vector, which `other` (by default zeros) continues."""
        other = self.like(0) if other is None else other
        if len(picks) == 1 or self.lanes == 1:
            return self.k.vector([(self, other)[p // self.lanes][p % self.lanes] for p in picks])
        text = "<" + ", ".join(f"i32 {pick}" for pick in picks) + ">"
        mask = _VectorText(llvm_type(int32, len(picks)), text)
        shuffled = self.k.builder.shuffle_vector(self.llvm, other.llvm, mask)
        return Value(self.k, shuffled, self.dtype, len(picks))

    def resized(self, lanes: int) -> Value:
        """The first lanes, followed by zeros."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def _new(self, llvm: Any, dtype: DType | None = None) -> Value:
        return Value(self.k, llvm, self.dtype if dtype is None else dtype, self.lanes)

    def _is(self, other: Operand, number: int) -> bool:
        return self.dtype.kind != "f" and not isinstance(other, Value) and other == number

    def _apply(self, other: Operand, floating: str, signed: str, unsigned: str = "") -> Value:
        a, b = self.k.unify(self, other)
        name = {"f": floating, "i": signed}.get(a.dtype.kind, unsigned or signed)
        return a._new(getattr(self.k.builder, name)(a.llvm, b.llvm))

    def _compare(self, relation: str, other: Operand) -> Value:
        a, b = self.k.unify(self, other)
        name = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return a._new(getattr(self.k.builder, name)(relation, a.llvm, b.llvm), bool_)
