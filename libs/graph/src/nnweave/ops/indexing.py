"""Operators whose indices are data.

Indices are int32 or int64, and negative ones count from the end. One that is out of range makes
the run fail with `ExecutionError`.
"""

from typing import Literal, TypeAlias

from nnweave.errors import ModelError
from nnweave.ir.dims import Expr, Shape
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import TensorType, bool_, float32, int32, int64
from nnweave.ops.checks import (
    NUMBER,
    require_alike,
    require_axis,
    require_choice,
    require_one_scale,
    require_plain,
    require_rank,
    require_shape,
)

Combine: TypeAlias = Literal["replace", "add", "mul", "min", "max"]


def _check_indexing(x: TensorType, indices: TensorType, batch_axes: int = 0) -> None:
    require_one_scale(x)
    require(
        indices.dtype in (int32, int64) and not indices.quant,
        f"indices must be int32 or int64, but are {indices}",
    )
    require(0 <= batch_axes <= indices.rank, f"{indices} cannot have {batch_axes} batch axes")
    require_shape(indices.shape[:batch_axes], x.shape[:batch_axes], "the batch of indices")


def _check_elements(x: TensorType, indices: TensorType, along: int) -> None:
    _check_indexing(x, indices)
    require_axis(x, along)
    require_rank(indices, x.rank, "the indices")
    for axis in set(range(x.rank)) - {along}:
        require_at_least(x.shape[axis], indices.shape[axis], f"the size of axis {axis}")


def _slices_shape(x: TensorType, indices: TensorType, batch_axes: int = 0) -> Shape:
    _check_indexing(x, indices, batch_axes)
    depth = indices.shape[-1] if indices.rank > batch_axes else None
    if not isinstance(depth, int) or batch_axes + depth > x.rank:
        raise ModelError(
            f"the last axis of {indices} must have a fixed size that fits the rank of {x}"
        )
    return indices.shape[:-1] + x.shape[batch_axes + depth :]


def _check_updates(x: TensorType, updates: TensorType, shape: Shape, combine: Combine) -> None:
    require_choice(combine, Combine, "the way to combine")
    require_alike(x, updates)
    require_shape(updates.shape, shape, "the updates")
    if combine != "replace":
        require_plain(x, NUMBER)


@operator
class Gather(Operator):
    """`numpy.take` along `axis`, separately for each index into the first `batch_axes` axes."""

    axis: int
    batch_axes: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require_axis(x, self.axis)
        require(self.batch_axes <= self.axis, "the batch axes must come before the gathered axis")
        _check_indexing(x, indices, self.batch_axes)
        picked = indices.shape[self.batch_axes :]
        return x.with_shape(x.shape[: self.axis] + picked + x.shape[self.axis + 1 :])


@operator
class GatherElements(Operator):
    """For each position in `indices`, the element of `x` there, but at the index along `axis`."""

    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_elements(x, indices, self.axis)
        return x.with_shape(indices.shape)


@operator
class GatherND(Operator):
    """The slices of `x` whose leading coordinates, after `batch_axes`, end `indices`."""

    batch_axes: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return x.with_shape(_slices_shape(x, indices, self.batch_axes))


@operator
class ScatterElements(Operator):
    """A copy of `x` with the elements that `GatherElements` would read updated, in order."""

    axis: int
    combine: Combine = "replace"

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _check_elements(x, indices, self.axis)
        _check_updates(x, updates, indices.shape, self.combine)
        return x


@operator
class ScatterND(Operator):
    """A copy of `x` with the slices that `GatherND` would read updated, in order."""

    combine: Combine = "replace"

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _check_updates(x, updates, _slices_shape(x, indices), self.combine)
        return x


@operator
class Selection(Operator):
    """Gives `count` rows, a number that depends on the data."""

    count: Expr

    @property
    def binds(self) -> tuple[Expr, ...]:
        return (self.count,)


@operator
class NonZero(Selection):
    """The coordinates of the true elements in row-major order, as int64 `[count, rank]`."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == bool_, f"the input must be boolean, but is {x}")
        return TensorType(int64, (self.count, x.rank))


@operator
class NonMaxSuppression(Selection):
    """Greedy choice of boxes, as int64 rows of `(batch, class, box)`.

    Boxes are `[batch, n, 4]`, as two opposite corners; scores are `[batch, classes, n]`. For each
    batch and class, take boxes by falling score (ties: the earlier) while the score is above
    `threshold`, up to `limit` of them, skipping any whose intersection over union with one already
    taken is above `overlap`. The last three inputs are scalars.
    """

    def infer(
        self,
        boxes: TensorType,
        scores: TensorType,
        limit: TensorType,
        overlap: TensorType,
        threshold: TensorType,
    ) -> TensorType:
        require_rank(scores, 3, "the scores")
        require_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4), "the boxes")
        require(boxes.dtype == scores.dtype == float32, "boxes and scores must be float32")
        require(limit == TensorType(int64, ()), f"the limit must be an int64 scalar, not {limit}")
        require(overlap == threshold == TensorType(float32, ()), "thresholds must be float scalars")
        return TensorType(int64, (self.count, 3))
