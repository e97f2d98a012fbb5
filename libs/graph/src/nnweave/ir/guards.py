"""What a type rule demands of its operands.

A demand that fails for certain raises at once. One that depends on symbols is assumed and
recorded as a guard on the graph, to be checked for each new set of sizes.

A subject may have a `{}` for each of the shapes that follow it. They are written out only on a
failure, with the sizes of that run in place of their expressions.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import field

from nnweave.errors import ModelError
from nnweave.ir.dims import Bindings, Dim, Expr, Shape, bounds, depends_on_data, symbols_of
from nnweave.ir.expressions import HUGE
from nnweave.lazy import dataclass

MAX_PRESUMED = 8
"""How far a size may fall short, for the tiniest inputs, of what is presumed of it."""


@dataclass(frozen=True)
class Guard:
    """`left == right` if `exact`, else `left >= right`."""

    left: Dim
    right: Dim
    exact: bool
    subject: str = field(compare=False)
    shapes: tuple[Shape, ...] = field(default=(), compare=False)

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of((self.left, self.right))

    @property
    def is_remote(self) -> bool:
        """Whether only a size of billions breaks it, as where a size must fit an integer type."""
        margin = self.left - self.right
        return not self.exact and isinstance(margin, Expr) and margin.terms.get((), 0) >= 1 << 30

    def holds(self, sizes: Bindings) -> bool:
        left, right = sizes(self.left), sizes(self.right)
        return left == right if self.exact else left >= right

    def complaint(self, sizes: Bindings | None = None) -> str:
        def shown(dim: Dim) -> Dim:
            return sizes(dim) if sizes and symbols_of([dim]) <= sizes.values.keys() else dim

        shapes = [list(map(shown, shape)) for shape in self.shapes]
        subject = self.subject.format(*shapes) if shapes else self.subject
        relation = "be" if self.exact else "be at least"
        left, right = (_brief(shown(dim)) for dim in (self.left, self.right))
        return f"{subject} must {relation} {right}, but is {left}"


def _brief(dim: Dim) -> str:
    """Python refuses to write an integer of thousands of digits."""
    return "over 2**256" if isinstance(dim, int) and abs(dim) > HUGE else str(dim)


_recorded: ContextVar[list[Guard]] = ContextVar("guards")


class recording:
    """Collect the guards of the type rules that run inside.

    If the block succeeds, `keep` gets each. Every node enters one, which a generator would slow.
    """

    def __init__(self, keep: Callable[[Guard], object] | None = None) -> None:
        self._keep = keep

    def __enter__(self) -> list[Guard]:
        self._guards: list[Guard] = []
        self._token = _recorded.set(self._guards)
        return self._guards

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _recorded.reset(self._token)
        if self._keep and kind is None:
            for guard in self._guards:
                self._keep(guard)


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ModelError(complaint)


def require_equal(found: Dim, expected: Dim, subject: str, *shapes: Shape) -> Dim:
    """Demand that two sizes agree, and return the simpler one."""
    if found == expected:
        return found
    low, high = bounds(found - expected)
    _assume(Guard(found, expected, True, subject, shapes), possible=low <= 0 <= high)
    return min(expected, found, key=lambda dim: (isinstance(dim, Expr), len(str(dim))))


def require_at_least(found: Dim, least: Dim, subject: str, *shapes: Shape) -> None:
    if bounds(found)[0] >= bounds(least)[1]:
        return
    low, high = bounds(found - least)
    if low < 0:
        _assume(Guard(found, least, False, subject, shapes), possible=high >= 0)


def presume_at_least(found: Dim, least: int, subject: str) -> bool:
    """Whether a size is at least this much, presuming so if only tiny inputs fall short.

    For those the guard fails, and the model is specialized for their sizes.
    """
    low, high = bounds(found - least)
    if -MAX_PRESUMED <= low < 0 and high > MAX_PRESUMED and not depends_on_data(found):
        require_at_least(found, least, subject)
        return True
    return low >= 0


def _assume(guard: Guard, possible: bool) -> None:
    if not possible:
        raise ModelError(guard.complaint())
    _recorded.get().append(guard)
