"""Dimensions: integers, or polynomials over named sizes that are known only at run time.

Two expressions that compare unequal may still agree at run time; `nnweave.ir.guards` covers that.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from nnweave.errors import LimitError
from nnweave.ir.expressions import HUGE, Atom, Symbol, call, floordiv
from nnweave.ir.expressions import Dim as Dim
from nnweave.ir.expressions import Expr as Expr
from nnweave.ir.expressions import bounds as bounds
from nnweave.ir.expressions import symbols_of as symbols_of
from nnweave.ir.expressions import total as total

Shape: TypeAlias = tuple[Dim, ...]
_Number = TypeVar("_Number")

MAX_EXTENT = 2**31 - 1

_fresh = itertools.count()


def symbol(name: str, low: int = 1, high: int = MAX_EXTENT) -> Expr:
    """A named size. Simplification relies on the bounds, so whoever binds it must check them."""
    return Expr({(Symbol(name, low, high),): 1})


def fresh_symbol(low: int = 0, high: int = MAX_EXTENT) -> Expr:
    """A size that depends on data, to be bound by the node that carries it."""
    return symbol(f"?{next(_fresh)}", low, high)


def is_fresh(name: str) -> bool:
    return name.startswith("?")


def depends_on_data(dim: Dim) -> bool:
    """Whether it mentions a `fresh_symbol`, which no specialization makes a number."""
    return isinstance(dim, Expr) and any(map(is_fresh, dim.symbols))


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """Dimensions that are known to be numbers, such as those of a resolved operator."""
    numbers = []
    for dim in dims:
        assert not isinstance(dim, Expr), f"{dim} has not been resolved"
        numbers.append(dim)
    return tuple(numbers)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def nominal_size(shape: Iterable[Dim]) -> int:
    """The number of elements, counting dynamic dimensions and zeros as 1.

    Limits must bound this number, since NumPy refuses a huge shape even if it has a zero.
    """
    return math.prod(dim for dim in shape if dim and isinstance(dim, int))


def ceil_div(size: _Number, divisor: _Number | int) -> _Number:
    """For a positive divisor, and anything that adds and divides as integers do."""
    return cast(_Number, (cast(Any, size) + divisor - 1) // divisor)


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def _extreme(function: str, a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (function == "min") else b
    a, b = sorted((a, b), key=str)
    low, high = map(min if function == "min" else max, bounds(a), bounds(b))
    return call(function, (a, b), low, high)


def if_negative(condition: Dim, then: Dim, otherwise: Dim) -> Dim:
    """`then if condition < 0 else otherwise`."""
    low, high = bounds(condition)
    if low >= 0 or high < 0:
        return then if high < 0 else otherwise
    if then == otherwise:
        return then
    least = min(bounds(then)[0], 0 if otherwise == condition else bounds(otherwise)[0])
    most = max(bounds(then)[1], bounds(otherwise)[1])
    return call("if_negative", (condition, then, otherwise), least, most)


def if_equal(a: Dim, b: Dim, then: Dim, otherwise: Dim) -> Dim:
    """`then if a == b else otherwise`."""
    return if_negative(a - b, otherwise, if_negative(b - a, otherwise, then))


class _Function(NamedTuple):
    on_dims: Callable[..., Dim]
    on_numbers: Callable[..., int]


_FUNCTIONS = {
    "floordiv": _Function(floordiv, lambda a, b: a // b if b else 0),
    "product": _Function(operator.mul, operator.mul),
    "min": _Function(minimum, min),
    "max": _Function(maximum, max),
    "if_negative": _Function(if_negative, lambda test, a, b: a if test < 0 else b),
}


def substitute(dim: Dim, replacements: Mapping[str, Dim]) -> Dim:
    """`dim` with other dimensions in place of the symbols named."""

    def in_dim(dim: Dim) -> Dim:
        if not isinstance(dim, Expr) or dim.symbols.isdisjoint(replacements):
            return dim
        return total(factor * product(map(in_atom, atoms)) for atoms, factor in dim.terms.items())

    @cache  # nested sizes share subexpressions
    def in_atom(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return replacements.get(atom.name, Expr({(atom,): 1}))
        return _FUNCTIONS[atom.function].on_dims(*map(in_dim, atom.arguments))

    return in_dim(dim)


class Bindings:
    """Values for symbols. Call it with a dimension to get its value."""

    def __init__(self, values: Mapping[str, int] | None = None) -> None:
        self.values = dict(values or {})
        self._known: dict[Expr, int] = {}

    def __call__(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return dim
        if name := dim.name:
            return self.values[name]
        if (value := self._known.get(dim)) is None:
            # Plain loops, since a new shape of input waits for hundreds of these.
            value = 0
            for atoms, term in dim.terms.items():
                for atom in atoms:
                    if isinstance(atom, Symbol):
                        term *= self.values[atom.name]
                    else:
                        term *= _FUNCTIONS[atom.function].on_numbers(*map(self, atom.arguments))
                value += term
            if abs(value) > HUGE:  # squaring again and again would never finish
                raise LimitError(f"with these inputs, the size {dim} is over 2**256")
            self._known[dim] = value
        return value

    def shape(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self, dims))
