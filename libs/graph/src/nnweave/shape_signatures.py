"""Shape signatures: the shapes of a model's inputs, with a symbol for each dynamic dimension.

A graph that was traced for a signature serves the shapes that `match` it and pass `check_guards`.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from nnweave.errors import ExecutionError
from nnweave.ir import Bindings, Dim, Expr, Graph, Guard, Origin, Shape, Value, symbol
from nnweave.ir.dims import bounds, symbols_of

ShapeSignature: TypeAlias = tuple[Shape, ...]
Shapes: TypeAlias = tuple[tuple[int, ...], ...]


def is_fixed(signature: ShapeSignature) -> bool:
    return not any(isinstance(dim, Expr) for shape in signature for dim in shape)


def spelled(signature: ShapeSignature) -> tuple[tuple[int | str, ...], ...]:
    """With names in place of symbols. Unlike a symbol, the name "1" does not print as 1 does."""
    return tuple(tuple(map(_spelling, shape)) for shape in signature)


def _spelling(dim: Dim) -> int | str:
    if isinstance(dim, int):
        return dim
    assert dim.name is not None, "a shape signature holds no expressions"
    return dim.name


def match(signature: ShapeSignature, shapes: Shapes) -> dict[str, int] | None:
    """The symbols' values, if the shapes fit. Only those of unused inputs may stand for zero."""
    values: dict[str, int] = {}
    for dims, shape in zip(signature, shapes, strict=True):
        if len(dims) != len(shape):
            return None
        for dim, size in zip(dims, shape, strict=True):
            if isinstance(dim, Expr):
                low, high = bounds(dim)
                fits = low <= size <= high and values.setdefault(str(dim.name), size) == size
            else:
                fits = dim == size
            if not fits:
                return None
    return values


def loosen_unused(graph: Graph, count: int) -> None:
    """Let those of the first inputs that nothing reads have any size where they are dynamic.

    A merged decoder's first step ignores its past, for which callers pass empty arrays.
    """
    unused = {at: x for at, x in enumerate(graph.inputs[:count]) if not (x.users or x.is_output)}
    used = [x for x in graph.inputs if x not in unused.values()]
    given = symbols_of(dim for x in used[: count - len(unused)] for dim in x.shape)
    needed = replace(graph, inputs=used).symbols - given
    for at, x in unused.items():
        shape = (
            dim if isinstance(dim, int) or dim.name in needed else symbol(f"unused{at}.{axis}", 0)
            for axis, dim in enumerate(x.shape)
        )
        graph.inputs[at] = Value(x.type.with_shape(shape), labels=x.labels)


def widen(signature: ShapeSignature, shapes: Shapes) -> ShapeSignature:
    """The signature with a new symbol wherever these shapes differ from it.

    Axes of several inputs that change alike, as batches do, get one symbol.
    """
    values: dict[Expr, int] = {}
    added: dict[tuple[int, object, int], Expr] = {}
    taken = {dim for shape in signature for dim in shape}

    def widened(position: int, axis: int, dim: Dim | None, size: int) -> Dim:
        """`dim` is `None` where the signature has another rank."""
        if size == 0:
            return 0
        expected = values.setdefault(dim, size) if isinstance(dim, Expr) else dim
        if dim is not None and size == expected:
            return dim
        name = f"input{position}.{axis}"
        while symbol(name) in taken:
            name += "'"
        before = f"input{position}" if dim is None else dim
        return added.setdefault((axis, before, size), symbol(name))

    return tuple(
        tuple(
            widened(position, axis, dims[axis] if len(dims) == len(shape) else None, size)
            for axis, size in enumerate(shape)
        )
        for position, (dims, shape) in enumerate(zip(signature, shapes, strict=True))
    )


def with_ones(signature: ShapeSignature, shapes: Shapes) -> ShapeSignature:
    """The signature with 1 wherever the shapes have it, since 1 broadcasts and can be squeezed."""
    return tuple(
        tuple(1 if size == 1 else dim for dim, size in zip(dims, shape, strict=True))
        for dims, shape in zip(signature, shapes, strict=True)
    )


def candidates(
    known: Sequence[ShapeSignature], shapes: Shapes
) -> Iterator[tuple[ShapeSignature, ShapeSignature]]:
    """The signatures to try for these shapes, each with the one to remember if it works."""
    yield from zip(known, known, strict=True)
    wide = widen(known[-1], shapes)
    for signature in dict.fromkeys([wide, with_ones(wide, shapes)]):
        if signature not in known:
            yield signature, wide


def samples(signature: ShapeSignature) -> Sequence[Shapes]:
    """Shapes to try when a model must be compiled before any call: a batch of one, and other
    sizes that common strides divide."""
    batches = {shape[0] for shape in signature if len(shape) > 1}

    def filled(size: int, ones: Container[Dim] = ()) -> Shapes:
        def fill(dim: Dim) -> int:
            if isinstance(dim, int):
                return dim
            return 1 if dim in ones else size

        return tuple(tuple(map(fill, shape)) for shape in signature)

    return list(dict.fromkeys([filled(256, ones=batches), filled(1), filled(64)]))


class GuardFailure(ExecutionError):
    """The sizes break an assumption of the graph. Compiled for fixed shapes, it may need none."""

    symbols: frozenset[str] = frozenset()
    may_broadcast: bool = False
    """Two sizes had to be equal and one is 1, so they may only have been meant to broadcast."""


def without_implied(guards: Mapping[Guard, Origin | None]) -> dict[Guard, Origin | None]:
    """Drop the guards that an earlier one implies, as each layer of a chain repeats them.

    None of those could be the first to fail, so messages stay the same.
    """
    least: dict[frozenset[object], int] = {}
    kept = {}
    for guard, origin in guards.items():
        if not guard.exact and isinstance(margin := guard.left - guard.right, Expr):
            factors = {atoms: factor for atoms, factor in margin.terms.items() if atoms}
            common = math.gcd(*factors.values())
            subject = frozenset((atoms, factor // common) for atoms, factor in factors.items())
            needed = -(margin.terms.get((), 0) // common)
            if needed <= least.get(subject, needed - 1):
                continue
            least[subject] = needed
        kept[guard] = origin
    return kept


def check_guards(guards: Mapping[Guard, Origin | None], sizes: Bindings) -> None:
    """A guard on a symbol that nothing binds is left from nodes that were pruned."""
    for guard, origin in guards.items():
        try:
            holds = guard.holds(sizes)
        except KeyError:
            continue
        if not holds:
            failure = GuardFailure((f"{origin}: " if origin else "") + guard.complaint(sizes))
            failure.symbols = guard.symbols
            failure.may_broadcast = guard.exact and 1 in sizes.shape((guard.left, guard.right))
            raise failure
