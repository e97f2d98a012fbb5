"""Winograd's minimal filtering along one axis, by the Cook-Toom construction."""

from collections.abc import Sequence

import numpy as np

from nnweave.compiler.dsl import Index, Register, numeric
from nnweave.ir import Array
from nnweave.lazy import cached_property, dataclass

_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)
MAX_SIZE = len(_POINTS) + 1
_QUIET_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
"""Points for a size of 6 that take more multiplications, but amplify errors a third less."""


@dataclass(frozen=True)
class Transform:
    """`outputs` results of a filter of `taps` from `size` products: `A @ ((G @ w) * (B @ x))`."""

    outputs: int
    taps: int
    is_quiet: bool = False
    """Whether small rounding errors matter more than a cheap transform."""

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @cached_property
    def for_filter(self) -> Array:
        """The matrix G. It takes all the divisions, since it is applied only once."""
        points = np.array(self._points)
        spans = [np.prod(point - np.delete(points, i)) for i, point in enumerate(points)]
        return np.asarray(self._powers(self.taps) / np.array([*spans, 1.0])[:, None])

    @cached_property
    def for_input(self) -> Array:
        """The matrix B: the polynomials that vanish at all points but one, and at all."""
        points = self._points
        roots = [points[:i] + points[i + 1 :] for i in range(self.size)]
        rows = [np.atleast_1d(np.poly(row))[::-1] for row in roots]
        return np.array([np.pad(row, (0, self.size - len(row))) for row in rows])

    @cached_property
    def for_output(self) -> Array:
        """The matrix A."""
        return self._powers(self.outputs).T

    @cached_property
    def amplification(self) -> float:
        """How much the products' relative error grows at the worst result, for random numbers."""
        variances = (self.for_filter**2).sum(1) * (self.for_input**2).sum(1) / self.taps
        return float(np.sqrt((self.for_output**2 @ variances).max()))

    @property
    def _points(self) -> tuple[float, ...]:
        return _QUIET_POINTS if self.is_quiet and self.size == 6 else _POINTS[: self.size - 1]

    def recovery_point(self, n: Index) -> Index:
        """`taps` of the products' points determine a filter: the first few, and the last."""
        return n + (n + 1) // self.taps * (self.size - self.taps)

    @property
    def for_recovery(self) -> Array:
        """Gives `w` from `G @ w` at each `recovery_point`."""
        return np.linalg.inv(self.for_filter[[*range(self.taps - 1), -1]])

    def spread(self, x: Sequence[Register]) -> list[Register]:
        """`B @ x`. The rows of opposite points share their even and odd halves."""
        matrix, results = self.for_input, list[Register]()
        parity = (-1.0) ** (np.arange(self.size) + self.size)
        while (i := len(results)) < self.size:
            row = matrix[i]
            if i + 1 < self.size and np.array_equal(row * parity, matrix[i + 1]):
                same, opposite = (_weigh(row * (parity == sign), x) for sign in (1, -1))
                results += [same + opposite, same - opposite]
            else:
                results.append(_weigh(row, x))
        return results

    def gather(self, products: Sequence[Register]) -> list[Register]:
        """`A @ products`, from the sums and differences of opposite points."""
        matrix, terms = self.for_output.copy(), list(products)
        for i in range(1, self.size - 2, 2):
            terms[i : i + 2] = terms[i] + terms[i + 1], terms[i] - terms[i + 1]
            matrix[::2, i + 1] = matrix[1::2, i] = 0
            matrix[1::2, i + 1] *= -1
        return [_weigh(row, terms) for row in matrix]

    def _powers(self, count: int) -> Array:
        """A row for each point, and a last one for infinity."""
        finite = np.vander(self._points, count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])


def _weigh(weights: Array, values: Sequence[Register]) -> Register:
    terms = [(float(w), x) for w, x in zip(weights, values, strict=True) if w]
    (weight, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    if weight != 1:
        total *= weight
    for weight, x in others:
        if abs(weight) == 1:
            total = total + x if weight > 0 else total - x
        else:
            total = numeric.muladd(x, weight, total)
    return total
