"""Dimensions: integers, or polynomials over named sizes that are known only at run time.

Expressions are kept in a canonical form, so `==` is a proof of equality. Two expressions that
compare unequal may still agree at run time; `nnweave.ir.guards` covers that case.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypeVar, cast
from zlib import crc32

MAX_EXTENT = 2**31 - 1
MAX_TEXT = 200
MAX_EXPANSION = 64
"""A larger product is not multiplied out, which could take exponential time."""
_HUGE = 2**256
"""Past this, bounds count as infinite; exact ones would grow ever longer as sizes nest."""


@dataclass(frozen=True)
class _Symbol:
    name: str
    low: int
    high: int

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Call:
    """What a polynomial cannot express: one of `_FUNCTIONS`, with bounds on its result."""

    function: str
    arguments: tuple[Dim, ...]
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


_Atom: TypeAlias = _Symbol | _Call
_Terms: TypeAlias = Mapping[tuple[_Atom, ...], int]


class Expr:
    """A dimension that depends on symbols. Supports `+ - * // %` with integers and other dims."""

    def __init__(self, terms: _Terms) -> None:
        self._terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __reduce__(self) -> tuple[type[Expr], tuple[_Terms]]:
        return Expr, (self._terms,)  # string hashes differ between processes

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self._terms == other._terms)

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self._terms)
        for atoms, factor in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if isinstance(other, Expr) and _factors(self) * _factors(other) > MAX_EXPANSION:
            return _call("product", (self, other), *_product_bounds(bounds(self), bounds(other)))
        terms: dict[tuple[_Atom, ...], int] = defaultdict(int)
        for (left, a), (right, b) in itertools.product(self._terms.items(), _terms(other).items()):
            terms[tuple(sorted(left + right, key=str))] += a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        ordered = sorted(self._terms.items(), key=lambda term: (not term[0], *map(str, term[0])))
        products = (
            "*".join(map(str, atoms if factor == 1 and atoms else (factor, *atoms)))
            for atoms, factor in ordered
        )
        text = " + ".join(products).replace("+ -", "- ")
        # Nested sizes share their parts, so their full text could be exponentially long.
        return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}...{crc32(text.encode()):x}"

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        low: float = 0
        high: float = 0
        for atoms, factor in self._terms.items():
            ends: tuple[float, float] = (factor, factor)
            for atom in atoms:
                ends = _product_bounds(ends, (atom.low, atom.high))
            low, high = low + ends[0], high + ends[1]
        for atoms, factor in self._terms.items() if -math.inf < low < 0 < high < math.inf else ():
            match atoms:
                case (_Call("floordiv", (dividend, int(divisor))),):
                    # Times its divisor it is the dividend less a remainder, and that may cancel.
                    rest = self - Expr({atoms: factor})
                    least, most = bounds(rest * divisor + factor * dividend)
                    slack = -factor * (divisor - 1)
                    least, most = least + min(slack, 0), most + max(slack, 0)
                    if math.isfinite(least - most):
                        return max(low, -(-least // divisor)), min(high, most // divisor)
        return low, high

    @property
    def name(self) -> str | None:
        """The symbol's name, if this is a bare symbol."""
        atom = _lone_atom(self._terms)
        return atom.name if isinstance(atom, _Symbol) else None

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The names of all symbols that this depends on."""
        return frozenset[str]().union(
            *(
                {atom.name} if isinstance(atom, _Symbol) else symbols_of(atom.arguments)
                for atoms in self._terms
                for atom in atoms
            )
        )


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
_Number = TypeVar("_Number")

_fresh = itertools.count()


def symbol(name: str, low: int = 1, high: int = MAX_EXTENT) -> Expr:
    """A named size. Simplification relies on the bounds, so whoever binds it must check them."""
    return Expr({(_Symbol(name, low, high),): 1})


def fresh_symbol(low: int = 0, high: int = MAX_EXTENT) -> Expr:
    """A size that depends on data, to be bound by the node that carries it."""
    return symbol(f"?{next(_fresh)}", low, high)


def is_fresh(name: str) -> bool:
    return name.startswith("?")


def depends_on_data(dim: Dim) -> bool:
    """Whether it mentions a `fresh_symbol`, so that building again would not make it a number."""
    return any(map(is_fresh, symbols_of([dim])))


def symbols_of(dims: Iterable[Dim]) -> frozenset[str]:
    return frozenset[str]().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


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


def ceil_div(size: _Number, divisor: _Number | int) -> _Number:
    """For a positive divisor, and anything that adds and divides as integers do."""
    return cast(_Number, (cast(Any, size) + divisor - 1) // divisor)


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and greatest value that `dim` can take; not always tight."""
    return dim._bounds if isinstance(dim, Expr) else (dim, dim)


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def if_negative(condition: Dim, then: Dim, otherwise: Dim) -> Dim:
    """`then if condition < 0 else otherwise`."""
    low, high = bounds(condition)
    if low >= 0 or high < 0:
        return then if high < 0 else otherwise
    if then == otherwise:
        return then
    least = min(bounds(then)[0], 0 if otherwise == condition else bounds(otherwise)[0])
    most = max(bounds(then)[1], bounds(otherwise)[1])
    return _call("if_negative", (condition, then, otherwise), least, most)


def if_equal(a: Dim, b: Dim, then: Dim, otherwise: Dim) -> Dim:
    """`then if a == b else otherwise`."""
    return if_negative(a - b, otherwise, if_negative(b - a, otherwise, then))


def substitute(dim: Dim, replacements: Mapping[str, Dim]) -> Dim:
    """`dim` with other dimensions in place of the symbols named."""
    if not isinstance(dim, Expr) or dim.symbols.isdisjoint(replacements):
        return dim

    def replaced(atom: _Atom) -> Dim:
        if isinstance(atom, _Symbol):
            return replacements.get(atom.name, Expr({(atom,): 1}))
        return _FUNCTIONS[atom.function](*(substitute(x, replacements) for x in atom.arguments))

    return sum(factor * product(map(replaced, atoms)) for atoms, factor in dim._terms.items())


class Bindings:
    """Values for symbols. Call it with a dimension to get its value."""

    def __init__(self, values: Mapping[str, int] | None = None) -> None:
        self.values = dict(values or {})
        self._known: dict[Expr, int] = {}

    def __call__(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return dim
        if (value := self._known.get(dim)) is None:
            value = self._known[dim] = sum(
                math.prod(map(self._atom, atoms), start=factor)
                for atoms, factor in dim._terms.items()
            )
        return value

    def shape(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self, dims))

    def _atom(self, atom: _Atom) -> int:
        if isinstance(atom, _Symbol):
            return self.values[atom.name]
        return self(_FUNCTIONS[atom.function](*map(self, atom.arguments)))


def _terms(dim: Dim) -> _Terms:
    return dim._terms if isinstance(dim, Expr) else {(): operator.index(dim)}


def _polynomial(terms: _Terms) -> Dim:
    kept = {atoms: factor for atoms, factor in terms.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _factors(dim: Expr) -> int:
    return sum(map(len, dim._terms))


def _product_bounds(left: tuple[float, float], right: tuple[float, float]) -> tuple[float, float]:
    corners = [a * b if a and b else 0 for a in left for b in right]
    low, high = min(corners), max(corners)
    return min(low, _HUGE) if low > -_HUGE else -math.inf, max(
        high, -_HUGE
    ) if high < _HUGE else math.inf


def _call(function: str, arguments: tuple[Dim, ...], low: float, high: float) -> Expr:
    return Expr({(_Call(function, arguments, low, high),): 1})


def _lone_atom(terms: _Terms) -> _Atom | None:
    match list(terms.items()):
        case [((atom,), 1)]:
            return atom
    return None


def _extreme(function: str, a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (function == "min") else b
    a, b = sorted((a, b), key=str)
    low, high = map(min if function == "min" else max, bounds(a), bounds(b))
    return _call(function, (a, b), low, high)


@lru_cache(maxsize=1024, typed=True)
def _floordiv(dim: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        return _divide_by_expression(dim, divisor)
    if divisor <= 0:
        return _floordiv(-dim, -divisor) if divisor else 0
    if not isinstance(dim, Expr):
        return dim // divisor
    whole = _polynomial({atoms: factor // divisor for atoms, factor in _terms(dim).items()})
    rest = dim - whole * divisor
    if not isinstance(rest, Expr):
        return whole
    if (common := math.gcd(divisor, *(f for atoms, f in rest._terms.items() if atoms))) > 1:
        reduced = _polynomial({atoms: f // common for atoms, f in rest._terms.items()})
        return whole + reduced // (divisor // common)
    offset = rest._terms.get((), 0)
    inner = _lone_atom(_terms(rest - offset))
    match inner:
        case _Call("floordiv", (dividend, int(first))):
            return whole + (dividend + offset * first) // (first * divisor)
    low, high = (end // divisor if math.isfinite(end) else end for end in bounds(rest))
    if low == high:
        return whole + int(low)
    return whole + _call("floordiv", (rest, divisor), low, high)


def _divide_by_expression(dim: Dim, divisor: Expr) -> Dim:
    """Long division, which finds the quotient where it is exact, as in a reshape's -1."""

    def leading(polynomial: Dim) -> tuple[tuple[_Atom, ...], int]:
        return max(_terms(polynomial).items(), key=lambda t: (len(t[0]), *map(str, t[0][::-1])))

    atoms, factor = leading(divisor)
    quotient: Dim = 0
    rest = dim
    for _ in range(MAX_EXPANSION):
        if rest == 0:
            return quotient
        rest_atoms, rest_factor = leading(rest)
        if rest_factor % factor or Counter(atoms) - Counter(rest_atoms):
            break
        remaining = (Counter(rest_atoms) - Counter(atoms)).elements()
        term = _polynomial({tuple(sorted(remaining, key=str)): rest_factor // factor})
        quotient, rest = quotient + term, rest - term * divisor
    low, high = bounds(dim)
    reach = max(-low, high)
    is_natural = low >= 0 and bounds(divisor)[0] >= 0
    return _call("floordiv", (dim, divisor), 0 if is_natural else -reach, reach)


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": _floordiv,
    "product": operator.mul,
    "min": minimum,
    "max": maximum,
    "if_negative": if_negative,
}
