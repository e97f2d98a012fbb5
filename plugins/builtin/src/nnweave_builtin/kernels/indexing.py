"""Kernels whose indices are data."""

import math
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.errors import ExecutionError
from nnweave.ir import Array
from nnweave_builtin.kernels.table import KernelCall, KernelTable

kernels = KernelTable()

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}

_VOTES_AT_ONCE = 1 << 20
"""Bounds the temporary memory of a large batch."""


def _checked(indices: Array, x: Array, axis: int) -> Array:
    size, indices = x.shape[axis], indices.astype(np.int64)
    if (bad := indices[(indices < -size) | (indices >= size)]).size:
        raise ExecutionError(
            f"the index {bad[0]} is out of range for axis {axis} of {list(x.shape)}"
        )
    return np.where(indices < 0, indices + size, indices)


def _element_coordinates(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = _checked(indices, x, axis)
    return tuple(coordinates)


def _slice_rows(x: Array, indices: Array, batch_axes: int = 0) -> tuple[Array, Array]:
    """`x` with its indexed axes merged into the first, and the rows of it that `indices` pick."""
    depth = batch_axes + indices.shape[-1]
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_axes]
    picked = (_checked(indices[..., i - batch_axes], x, i) for i in range(batch_axes, depth))
    rows = np.zeros(indices.shape[:-1], np.int64)
    for size, coordinate in zip(x.shape, (*batches, *picked), strict=False):
        rows = rows * size + coordinate
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]), rows


def _updated(x: Array, places: Any, updates: Array, combine: str) -> Array:
    y = x.copy()
    if combine == "replace":
        y[places] = updates
    else:
        _COMBINE[combine].at(y, places, updates)
    return y


@kernels.of(ops.Gather)
def gather(op: ops.Gather, call: KernelCall, x: Array, indices: Array) -> Array:
    indices = _checked(indices, x, op.axis)
    shape = x.shape[: op.axis] + indices.shape[op.batch_axes :] + x.shape[op.axis + 1 :]
    y = np.empty(shape, x.dtype)
    for batch in np.ndindex(x.shape[: op.batch_axes]) if y.size else ():
        y[batch] = x[batch].take(indices[batch], op.axis - op.batch_axes)
    return y


@kernels.of(ops.GatherElements)
def gather_elements(op: ops.GatherElements, call: KernelCall, x: Array, indices: Array) -> Any:
    return x[_element_coordinates(x, indices, op.axis)]


@kernels.of(ops.GatherND)
def gather_slices(op: ops.GatherND, call: KernelCall, x: Array, indices: Array) -> Any:
    table, rows = _slice_rows(x, indices, op.batch_axes)
    return table[rows]


@kernels.of(ops.ScatterElements)
def scatter_elements(
    op: ops.ScatterElements, call: KernelCall, x: Array, indices: Array, updates: Array
) -> Array:
    return _updated(x, _element_coordinates(x, indices, op.axis), updates, op.combine)


@kernels.of(ops.ScatterND)
def scatter_slices(
    op: ops.ScatterND, call: KernelCall, x: Array, indices: Array, updates: Array
) -> Array:
    return _updated(*_slice_rows(x, indices), updates, op.combine).reshape(x.shape)


@kernels.of(ops.NonZero)
def nonzero(op: ops.NonZero, call: KernelCall, x: Array) -> Array:
    return np.argwhere(x)


@kernels.of(ops.NonMaxSuppression)
def non_max_suppression(
    op: ops.NonMaxSuppression,
    call: KernelCall,
    boxes: Array,
    scores: Array,
    limit: Array,
    overlap: Array,
    threshold: Array,
) -> Array:
    rows = [
        (batch, label, box)
        for batch, label in np.argwhere((scores > threshold).any(-1))
        for box in _choose(boxes[batch], scores[batch, label], int(limit), overlap, threshold)
    ]
    return np.array(rows, np.int64).reshape(len(rows), 3)


def _choose(boxes: Array, scores: Array, limit: int, overlap: Array, threshold: Array) -> list[int]:
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = np.prod(high - low, -1)
    waiting = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > threshold)]
    chosen: list[int] = []
    while waiting.size and len(chosen) < limit:
        best, rest = waiting[0], waiting[1:]
        chosen.append(best)
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = np.prod(np.maximum(sides, 0), -1)
        # Two empty boxes give NaN, which suppresses nothing.
        waiting = rest[~(shared / (areas[best] + areas[rest] - shared) > overlap)]
    return chosen


@kernels.of(ops.TreeEnsemble)
def tree_ensemble(op: ops.TreeEnsemble, call: KernelCall, x: Array) -> Array:
    forest, combine = op.forest, _COMBINE.get(op.aggregate, np.add)
    trees, width = len(forest.roots), forest.weights.shape[1]
    y = np.full((len(x), forest.targets), op.identity, x.dtype)
    step = max(_VOTES_AT_ONCE // (trees * width), 1)
    for start in range(0, len(x), step):
        rows = np.repeat(np.arange(start, min(start + step, len(x))), trees)
        nodes, walking = np.resize(forest.roots, len(rows)), np.arange(len(rows))
        while (walking := walking[nodes[walking] >= 0]).size:
            here = nodes[walking]
            values, (low, high) = x[rows[walking], forest.features[here]], forest.bounds[here].T
            passes = (np.isnan(values) | (low <= values)) & (np.isnan(high) | (values <= high))
            nodes[walking] = forest.children[here, passes.astype(int)]
        targets = forest.first_targets[~nodes, None] + np.arange(width)
        combine.at(y, (rows[:, None], targets), forest.weights[~nodes])
    return y
