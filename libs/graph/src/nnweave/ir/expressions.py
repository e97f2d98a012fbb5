"""Polynomials over named sizes, and the canonical form that makes `==` a proof of equality.

`nnweave.ir.dims` has the functions to make and use them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary
from zlib import crc32

from nnweave.errors import LimitError, UnsupportedError
from nnweave.lazy import cached_property

MAX_TEXT = 200
MAX_EXPANSION = 64
"""A larger product is not multiplied out, which could take exponential time."""
MAX_NESTING = 96
"""Of calls within calls. Evaluating and pickling recurse, and must stay within Python's stack."""
HUGE = 2**256
"""Past this, bounds count as infinite; exact ones would grow ever longer as sizes nest."""
MAX_FACTOR = HUGE**4


class Symbol(NamedTuple):
    name: str
    low: int
    high: int

    def __str__(self) -> str:
        return self.name


class Call(NamedTuple):
    """What a polynomial cannot express, such as a minimum, with bounds on its result."""

    function: str
    arguments: tuple[Dim, ...]
    low: float
    high: float
    nesting: int

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Atom: TypeAlias = Symbol | Call
Terms: TypeAlias = Mapping[tuple[Atom, ...], int]
"""The factor of each product of atoms. The empty product has the constant."""
Bounds: TypeAlias = tuple[float, float]


class Expr:
    """A dimension that depends on symbols. Supports `+ - * // %` with integers and other dims."""

    terms: Terms
    _hash: int

    def __new__(cls, terms: Terms) -> Expr:
        """Equal expressions are one object, or comparing nested ones takes exponential time."""
        key = frozenset(terms.items())
        if (self := _living.get(key)) is None:
            if max(map(abs, terms.values())) > MAX_FACTOR:
                raise LimitError("the expression for a size has a factor past any tensor's size")
            self = super().__new__(cls)
            self.terms, self._hash = terms, hash(key)
            _living[key] = self
        return self

    def __reduce__(self) -> tuple[type[Expr], tuple[Terms]]:
        return Expr, (self.terms,)  # string hashes differ between processes

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # Two threads may each make their own.
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        """For people. Use `name` or the object itself as a key, since texts are not unique."""
        return self._text

    @cached_property
    def name(self) -> str | None:
        """The symbol's name, if this is a bare symbol."""
        atom = _lone_atom(self)
        return atom.name if isinstance(atom, Symbol) else None

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The names of all symbols that this depends on."""
        names: set[str] = set()
        for atom in itertools.chain.from_iterable(self.terms):
            names |= {atom.name} if isinstance(atom, Symbol) else symbols_of(atom.arguments)
        return frozenset(names)

    @cached_property
    def _text(self) -> str:
        ordered = sorted(self.terms.items(), key=lambda term: (not term[0], *map(str, term[0])))
        products = (
            "*".join(map(str, atoms if factor == 1 and atoms else (factor, *atoms)))
            for atoms, factor in ordered
        )
        text = " + ".join(products).replace("+ -", "- ")
        # Nested sizes share subexpressions, so their full text could be exponentially long.
        return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}...{crc32(text.encode()):x}"

    @cached_property
    def _bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for atoms, factor in self.terms.items():
            ends: Bounds = (factor, factor)
            for atom in atoms:
                ends = _product_bounds(ends, (atom.low, atom.high))
            low, high = low + ends[0], high + ends[1]
        if -math.inf < low < 0 < high < math.inf and len(self.terms) <= MAX_EXPANSION:
            least, most = _bounds_without_quotient(self)
            return max(low, least), min(high, most)
        return low, high


Dim: TypeAlias = int | Expr

_living: WeakValueDictionary[frozenset[object], Expr] = WeakValueDictionary()
_NO_SYMBOLS = frozenset[str]()
_remembered = lru_cache(maxsize=1024, typed=True)
"""The layers of a model ask for the same few sums, products and quotients."""


def bounds(dim: Dim) -> Bounds:
    """The least and greatest value that `dim` can take; not always tight."""
    return dim._bounds if isinstance(dim, Expr) else (dim, dim)


def symbols_of(dims: Iterable[Dim]) -> frozenset[str]:
    return _NO_SYMBOLS.union(*[dim.symbols for dim in dims if isinstance(dim, Expr)])


def total(dims: Iterable[Dim]) -> Dim:
    """As `sum`, which takes quadratic time over many symbols."""
    terms: dict[tuple[Atom, ...], int] = defaultdict(int)
    for dim in dims:
        for atoms, factor in _terms(dim).items():
            terms[atoms] += factor
    return _polynomial(terms)


def call(function: str, arguments: tuple[Dim, ...], low: float, high: float) -> Expr:
    inner = (atom for dim in arguments for atoms in _terms(dim) for atom in atoms)
    nesting = 1 + max((atom.nesting for atom in inner if isinstance(atom, Call)), default=0)
    if nesting > MAX_NESTING:
        raise UnsupportedError(f"the expression for a size nests over {MAX_NESTING} steps deep")
    return Expr({(Call(function, arguments, low, high, nesting),): 1})


@_remembered
def _add(dim: Expr, other: Dim) -> Dim:
    return dim if other == 0 else total((dim, other))


@_remembered
def _multiply(dim: Expr, other: Dim) -> Dim:
    if other == 1:
        return dim
    if isinstance(other, Expr) and _atom_count(dim) * _atom_count(other) > MAX_EXPANSION:
        return call("product", (dim, other), *_product_bounds(bounds(dim), bounds(other)))
    terms: dict[tuple[Atom, ...], int] = defaultdict(int)
    for (left, a), (right, b) in itertools.product(dim.terms.items(), _terms(other).items()):
        terms[tuple(sorted(left + right, key=str)) if right else left] += a * b
    return _polynomial(terms)


@_remembered
def floordiv(dim: Dim, divisor: Dim) -> Dim:
    """As `//`, but dividing by 0 gives 0."""
    if isinstance(divisor, Expr):
        return _divide_by_expression(dim, divisor)
    if divisor <= 0:
        return floordiv(-dim, -divisor) if divisor else 0
    if not isinstance(dim, Expr):
        return dim // divisor
    whole = _polynomial({atoms: factor // divisor for atoms, factor in dim.terms.items()})
    rest = dim - whole * divisor
    if not isinstance(rest, Expr):
        return whole
    common = math.gcd(divisor, *(factor for atoms, factor in rest.terms.items() if atoms))
    if common > 1:
        reduced = _polynomial({atoms: factor // common for atoms, factor in rest.terms.items()})
        return whole + reduced // (divisor // common)
    offset = rest.terms.get((), 0)
    match _lone_atom(rest - offset):
        case Call("floordiv", (dividend, int(first))) if first * divisor < HUGE:
            return whole + (dividend + offset * first) // (first * divisor)
    low, high = (end // divisor if abs(end) < math.inf else end for end in bounds(rest))
    if low == high:
        return whole + int(low)
    return whole + call("floordiv", (rest, divisor), low, high)


def _divide_by_expression(dim: Dim, divisor: Expr) -> Dim:
    """Long division, which finds the quotient where it is exact, as in a reshape's -1."""

    def leading(polynomial: Dim) -> tuple[tuple[Atom, ...], int]:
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
    return call("floordiv", (dim, divisor), 0 if is_natural else -reach, reach)


def _bounds_without_quotient(dim: Expr) -> Bounds:
    """A quotient times its divisor is the dividend less a remainder, and that may cancel."""
    for atoms, factor in dim.terms.items():
        match atoms:
            case (Call("floordiv", (dividend, int(divisor))),):
                rest = dim - Expr({atoms: factor})
                least, most = bounds(rest * divisor + factor * dividend)
                if -math.inf < least and most < math.inf:
                    slack = -factor * (divisor - 1)
                    least, most = least + min(slack, 0), most + max(slack, 0)
                    return -(-least // divisor), most // divisor
                break
    return -math.inf, math.inf


def _product_bounds(left: Bounds, right: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in _coarse(*left) for b in _coarse(*right)]
    return _coarse(min(corners), max(corners))


def _coarse(low: float, high: float) -> Bounds:
    return (
        min(low, HUGE) if low > -HUGE else -math.inf,
        max(high, -HUGE) if high < HUGE else math.inf,
    )


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): operator.index(dim)}


def _polynomial(terms: Terms) -> Dim:
    kept = {atoms: factor for atoms, factor in terms.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _atom_count(dim: Expr) -> int:
    return sum(map(len, dim.terms))


def _lone_atom(dim: Dim) -> Atom | None:
    match list(_terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None
