"""Decision trees."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from nnweave.errors import ModelError
from nnweave.ir.dims import Shape
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import Array, TensorType
from nnweave.ops.checks import FLOAT, require_choice, require_plain, require_rank

Aggregate: TypeAlias = Literal["sum", "min", "max"]

MAX_ENTRIES = 1 << 27
"""Of each table, so that a kernel may lay several side by side and index them in 32 bits."""


class Forest:
    """Trees in which every walk ends at a leaf. Branch `n` is named `n`, and leaf `n` is `~n`.

    A branch tests whether its feature lies within its two `bounds`, in an order in which NaN
    follows infinity. Its two `children` are where a failed test leads, and where a passed one does.
    A leaf has a row of `weights`, for as many consecutive targets, starting at `first_targets`.
    """

    def __init__(
        self,
        *,
        roots: Array,
        features: Array,
        bounds: Array,
        children: Array,
        weights: Array,
        first_targets: Array,
        targets: int,
        describe: Callable[[int], str] = "branch {}".format,
    ) -> None:
        self.roots, self.features, self.bounds, self.children = roots, features, bounds, children
        self.weights, self.first_targets, self.targets = weights, first_targets, targets
        (leaves, width), branches = weights.shape, len(features)
        fit = bounds.shape == children.shape == (branches, 2) and first_targets.shape == (leaves,)
        require(fit and width and bounds.dtype == weights.dtype, "the trees' tables do not match")
        require(len(roots), "it has no trees")
        require(max(branches + len(roots), weights.size, targets) < MAX_ENTRIES, "it is too large")
        for subject, numbers, start, stop in (
            ("root", roots, -leaves, branches),
            ("child", children, -leaves, branches),
            ("feature", features, 0, MAX_ENTRIES),
            ("target", first_targets, 0, targets - width + 1),
        ):
            if (bad := numbers[(numbers < start) | (numbers >= stop)]).size:
                raise ModelError(f"the {subject} {bad[0]} is out of range")
        self.columns = int(features.max(initial=-1)) + 1
        """How many features a row needs."""
        self._refuse_cycles(describe)

    def __repr__(self) -> str:
        return f"<{len(self.roots)} trees of {len(self.weights)} leaves>"

    def _refuse_cycles(self, describe: Callable[[int], str]) -> None:
        if np.all((self.children < 0) | (self.children > np.arange(len(self.children))[:, None])):
            return  # parents come first, as exporters write them
        from graphlib import CycleError, TopologicalSorter

        try:
            TopologicalSorter(dict(enumerate(self.children.tolist()))).prepare()
        except CycleError as error:
            raise ModelError(f"{describe(error.args[1][0])} leads back to itself") from None


@operator
class TreeEnsemble(Operator):
    """For each row of features and each target, the aggregate of the leaves that the row reaches.

    Trees count in their order. A target for which no leaf has a weight gets the `identity`.
    """

    forest: Forest
    aggregate: Aggregate = "sum"

    @property
    def identity(self) -> float:
        return {"sum": -0.0, "min": np.inf, "max": -np.inf}[self.aggregate]

    def infer(self, x: TensorType) -> TensorType:
        require_choice(self.aggregate, Aggregate, "the aggregate")
        require_plain(x, FLOAT)
        require_rank(x, 2, "the features")
        require(x.dtype == self.forest.bounds.dtype, f"the trees cannot compare {x}")
        require_at_least(x.shape[1], self.forest.columns, "the number of features")
        return x.with_shape((x.shape[0], self.forest.targets))

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
        trees, (leaves, width) = len(self.forest.roots), self.forest.weights.shape
        return outputs[0][0], trees, (leaves // trees).bit_length() + width
