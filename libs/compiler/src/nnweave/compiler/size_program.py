"""Integer arithmetic on sizes as straight-line code, which takes microseconds to run natively.

Layers repeat their sizes, so with each distinct operation written once a model needs few.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import reduce
from typing import TypeAlias, TypeVar

import numpy as np

from nnweave.errors import LimitError
from nnweave.ir import Array, Dim, Expr
from nnweave.ir.expressions import HUGE, Atom, Symbol
from nnweave.lazy import dataclass

_Key = TypeVar("_Key")


class SizeOp(IntEnum):
    """An instruction is six int32s: this, its result's register, and those of `a, b, c, d`."""

    MULTIPLY_ADD = 0  # a * b + c
    IF_LESS = 1  # c if a < b else d
    DIVIDE = 2  # a // b, or 0 if b is 0


@dataclass(frozen=True)
class SizeProgram:
    initial: Sequence[int]
    """The registers before a run: the constants, and 0 for the inputs and results."""
    code: Array
    symbols: Mapping[str, int]
    """The register of each dynamic dimension."""
    inputs: Mapping[Hashable, int]
    """Those of the other inputs, such as addresses, which are known once a model is loaded."""

    def registers(self, inputs: Mapping[Hashable, int]) -> list[int]:
        """The registers before a run, with these inputs in place."""
        registers = list(self.initial)
        for key, register in self.inputs.items():
            registers[register] = inputs[key]
        return registers

    def run(self, registers: Sequence[int], values: Mapping[str, int]) -> list[int]:
        """The registers after a run for these dynamic dimensions. Nothing overflows here."""
        r = list(registers)
        for name, register in self.symbols.items():
            r[register] = values[name]
        multiply_add, if_less = int(SizeOp.MULTIPLY_ADD), int(SizeOp.IF_LESS)
        for op, result, a, b, c, d in self.code.tolist():
            if op == if_less:
                r[result] = r[c] if r[a] < r[b] else r[d]
            elif op == multiply_add:
                r[result] = r[a] * r[b] + r[c]
                if not -HUGE <= r[result] <= HUGE:  # squaring again and again would never finish
                    raise LimitError("with these inputs, a size is over 2**256")
            else:
                r[result] = r[a] // r[b] if r[b] else 0
        return r


class Term:
    """A number that a size program computes. Equal operations give the same object."""

    __slots__ = ("builder", "register")

    def __init__(self, builder: SizeProgramBuilder, register: int) -> None:
        self.builder, self.register = builder, register

    def __add__(self, other: Size) -> Size:
        return self.builder.multiply_add(self, 1, other)

    def __mul__(self, other: Size) -> Size:
        return self.builder.multiply_add(self, other, 0)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Size) -> Size:
        return self.builder.multiply_add(other, -1, self)

    def __rsub__(self, other: int) -> Size:
        return self.builder.multiply_add(self, -1, other)

    def __floordiv__(self, other: Size) -> Size:
        return self.builder.divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return self.builder.divide(other, self)


Size: TypeAlias = int | Term


class SizeProgramBuilder:
    """Writes a program, or more of `base`. Call it with a dimension, as you would `Bindings`."""

    def __init__(self, base: SizeProgram | None = None) -> None:
        base = base or SizeProgram((), np.empty((0, 6), np.int32), {}, {})
        self._initial, self._earlier = list(base.initial), base.code
        self._symbols, self._inputs = dict(base.symbols), dict(base.inputs)
        self._code: list[tuple[int, ...]] = []
        self._constants: dict[int, int] = {}
        self._terms: dict[Hashable, Term] = {}
        self._dims: dict[Expr | Atom, Size] = {}

    def __call__(self, dim: Dim) -> Size:
        if not isinstance(dim, Expr):
            return dim
        if dim not in self._dims:
            total: Size = dim.terms.get((), 0)
            for atoms, factor in dim.terms.items():
                if atoms:
                    product = reduce(lambda a, b: a * b, map(self._atom, atoms))
                    total = self.multiply_add(product, factor, total)
            self._dims[dim] = total
        return self._dims[dim]

    def input(self, key: Hashable) -> Term:
        return self._named(self._inputs, key)

    def symbols(self) -> list[Term]:
        """The dynamic dimensions that have been used so far, sorted by name."""
        return [self._named(self._symbols, name) for name in sorted(self._symbols)]

    def multiply_add(self, a: Size, b: Size, c: Size) -> Size:
        if a == 0 or b == 0:
            return c
        if not isinstance(a, Term) and not isinstance(b, Term):
            return self.multiply_add(c, 1, a * b) if isinstance(c, Term) else a * b + c
        if c == 0 and 1 in (a, b):
            return b if a == 1 else a
        return self._write(SizeOp.MULTIPLY_ADD, a, b, c, c)

    def divide(self, a: Size, b: Size) -> Size:
        if not isinstance(a, Term) and not isinstance(b, Term):
            return a // b if b else 0
        return a if b == 1 else self._write(SizeOp.DIVIDE, a, b, b, b)

    def if_less(self, a: Size, b: Size, then: Size, otherwise: Size) -> Size:
        if not isinstance(a, Term) and not isinstance(b, Term):
            return then if a < b else otherwise
        return then if then == otherwise else self._write(SizeOp.IF_LESS, a, b, then, otherwise)

    def minimum(self, *sizes: Size) -> Size:
        return self._extreme(sizes, min, lambda a, b: self.if_less(a, b, a, b))

    def maximum(self, *sizes: Size) -> Size:
        return self._extreme(sizes, max, lambda a, b: self.if_less(a, b, b, a))

    def registers(self, sizes: Iterable[Size]) -> Array:
        """Where a run leaves each of these."""
        return np.array([*map(self._register, sizes)], np.int32)

    def finish(self) -> SizeProgram:
        code = np.concatenate([self._earlier, np.array(self._code, np.int32).reshape(-1, 6)])
        return SizeProgram(tuple(self._initial), code, dict(self._symbols), dict(self._inputs))

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return self._named(self._symbols, atom.name)
        if atom not in self._dims:
            functions: dict[str, Callable[..., Size]] = {
                "floordiv": self.divide,
                "product": lambda a, b: a * b,
                "min": self.minimum,
                "max": self.maximum,
                "if_negative": lambda test, a, b: self.if_less(test, 0, a, b),
            }
            self._dims[atom] = functions[atom.function](*map(self, atom.arguments))
        return self._dims[atom]

    def _extreme(
        self,
        sizes: Sequence[Size],
        of_numbers: Callable[[list[int]], int],
        of_two: Callable[[Size, Size], Size],
    ) -> Size:
        """In one order, so that the same sizes give the same term."""
        terms = sorted({s for s in sizes if isinstance(s, Term)}, key=lambda term: term.register)
        numbers = [size for size in sizes if not isinstance(size, Term)]
        operands: Sequence[Size] = [of_numbers(numbers), *terms] if numbers else terms
        return reduce(of_two, operands)

    def _named(self, registers: dict[_Key, int], key: _Key) -> Term:
        if key not in registers:
            registers[key] = self._new_register(0)
        return self._terms.setdefault(registers[key], Term(self, registers[key]))

    def _write(self, op: SizeOp, *operands: Size) -> Term:
        if (term := self._terms.get(key := (op, *operands))) is None:
            registers = [*map(self._register, operands)]
            term = self._terms[key] = Term(self, self._new_register(0))
            self._code.append((op, term.register, *registers))
        return term

    def _register(self, size: Size) -> int:
        if isinstance(size, Term):
            return size.register
        if size not in self._constants:
            self._constants[size] = self._new_register(int(size))
        return self._constants[size]

    def _new_register(self, initial: int) -> int:
        self._initial.append(initial)
        return len(self._initial) - 1
