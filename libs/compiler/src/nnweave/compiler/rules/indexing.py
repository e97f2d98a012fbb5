"""Rewrites gathers, resizes and mirrored pads to `FusedGather`, which is element-wise."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from nnweave import compose, ops
from nnweave.compiler.program import Ramp, sizes_as_array
from nnweave.compiler.rules.private_ops import Copy, FusedGather, size_table
from nnweave.compiler.rules.quantized import store, subtract_zero_point
from nnweave.ir import Array, Builder, Dim, DType, Node, Shape, Value, rewrite
from nnweave.ir.dims import bounds, maximum, product
from nnweave.ir.types import float32, index_dtype

RESIZE_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
"""The coordinates that, under a whole factor, treat each element as they do its neighbours."""
_MIN_ROW = 8
_MIN_COPIED_LINE = 32
_MAX_REPEATS = 256
_EXACT_IN_FLOAT32 = 2**20


def _gather(
    b: Builder, x: Value, axes: Sequence[int], rest: Shape, indices: Sequence[Value], checked: bool
) -> Value:
    """Index `axes` of `x`. Its other axes, reshaped to `rest`, line up with the result's."""
    x = compose.transpose(b, x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
    return b.add(
        FusedGather(checked), compose.reshape_to(b, x, x.shape[: len(axes)] + rest), *indices
    )


def with_dense_rows(b: Builder, x: Value) -> Value:
    """A transpose is only a view. If it moves the last axis, write it to memory, once."""
    source = x.operands[0] if isinstance(x.op, ops.Reshape) else x
    if x.quant or not isinstance(source.op, ops.Transpose) or source.op.perm[-1] == source.rank - 1:
        return x
    made = (user.output for user in source.users if isinstance(user.op, Copy))
    return compose.reshape_to(b, next(made, None) or b.add(Copy(), source), x.shape)


def _is_at_least(size: Dim, other: Dim) -> bool:
    """Whether `size >= other`, or for dynamic sizes whether it may be."""
    return bounds(size - other)[1] >= 0


def _along(size: Dim, axis: int, rank: int) -> Shape:
    return tuple(size if a == axis else 1 for a in range(rank))


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))


@rewrite(ops.Gather)
def gather_slices(b: Builder, node: Node) -> Value:
    (x, indices), op = node.inputs, node.op_as(ops.Gather)
    batch, gathered = indices.shape[: op.batch_axes], indices.shape[op.batch_axes :]
    before, after = x.shape[: op.axis], x.shape[op.axis + 1 :]
    lined_up = (*batch, *[1] * (op.axis - op.batch_axes), *gathered, *[1] * len(after))
    rest = (*before, *[1] * len(gathered), *after)
    if _is_at_least(product(after), _MIN_ROW) and _is_at_least(
        2 * indices.type.size, x.shape[op.axis]
    ):
        x = with_dense_rows(b, x)
    return _gather(b, x, [op.axis], rest, [compose.reshape_to(b, indices, lined_up)], checked=True)


@rewrite(ops.GatherElements)
def gather_elements(b: Builder, node: Node) -> Value:
    (x, indices), op = node.inputs, node.op_as(ops.GatherElements)
    x = compose.cut(b, x, {a: (0, n, 1) for a, n in enumerate(indices.shape) if a != op.axis})
    return _gather(b, x, [op.axis], _without(x.shape, [op.axis]), [indices], checked=True)


@rewrite(ops.GatherND)
def gather_by_coordinates(b: Builder, node: Node) -> Value:
    (x, indices), op = node.inputs, node.op_as(ops.GatherND)
    *listed, depth = indices.shape
    assert isinstance(depth, int)
    axes = range(op.batch_axes, op.batch_axes + depth)
    after = x.shape[axes.stop :]
    rest = (*x.shape[: axes.start], *[1] * (len(listed) - axes.start), *after)
    coordinates = [
        compose.reshape_to(b, column, (*listed, *[1] * len(after)))
        for column in compose.unstack(b, indices, -1)
    ]
    gathered = _gather(b, x, axes, rest, coordinates, checked=True)
    return gathered if depth else b.add(ops.Broadcast(node.output.shape), gathered)


def _padded_positions(mode: str, size: int, before: int, after: int) -> Array:
    return np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload,no-any-return]


def _padded_ramps(mode: str, size: Dim, before: Dim, after: Dim) -> tuple[list[Ramp], Dim]:
    """The same positions, and a margin that is negative if a border takes several passes."""
    first, last, step, longest = {
        "reflect": (before, size - 2, -1, size - 1),
        "symmetric": (before - 1, size - 1, -1, size),
        "wrap": (size - before, 0, 1, size),
        "edge": (0, size - 1, 0, before + after),
    }[mode]
    ramps = [Ramp(first, step, before), Ramp(0, 1, size), Ramp(last, step, after)]
    return ramps, longest - maximum(before, after)


@rewrite(ops.Pad)
def gather_mirrored(b: Builder, node: Node) -> Value | None:
    (x,), op = node.inputs, node.op_as(ops.Pad)
    if op.mode == "constant":
        return None
    axes = [axis for axis, pads in enumerate(op.pads) if pads != (0, 0)]
    last, width = x.rank - 1, x.shape[-1] if axes else 0
    if last not in axes or (isinstance(width, int) and width < _MIN_COPIED_LINE):
        return _mirrored(b, x, op, axes)
    # A gather along the lanes goes element by element, so only the two ends take that way.
    lines = _mirrored(b, x, op, axes[:-1]) if axes[:-1] else x
    before, after = op.pads[last]
    positions = _mirror_table(b, op, last, width)
    left, right = (
        _gather(b, lines, [last], _without(lines.shape, [last]), [part], checked=False)
        for start, count in ((0, before), (before + width, after))
        for part in [compose.narrow(b, positions, last, start, count)]
    )
    return compose.concat(b, [left, lines, right], last)


def _mirrored(b: Builder, x: Value, op: ops.Pad, axes: Sequence[int]) -> Value:
    indices = [_mirror_table(b, op, axis, x.shape[axis]) for axis in axes]
    return _gather(b, x, axes, _without(x.shape, axes), indices, checked=False)


def _mirror_table(b: Builder, op: ops.Pad, axis: int, size: Dim) -> Value:
    sizes = size, *op.pads[axis]
    shape = _along(sum(sizes), axis, len(op.pads))
    positions, ramps = partial(_padded_positions, op.mode), _padded_ramps(op.mode, *sizes)
    return size_table(b, positions, sizes, index_dtype(size), shape, *ramps)


def _tap_indices(op: ops.Resize2D, axis: int, tap: int, old: int, new: int) -> Array:
    indices, _ = op.taps(axis, old, new)
    return indices[:, tap]


def _tap_weights(op: ops.Resize2D, axis: int, tap: int, old: int, new: int) -> Array:
    _, weights = op.taps(axis, old, new)
    return weights[:, tap]


def _repeating_ramp(op: ops.Resize2D, axis: int, old: Dim, new: Dim) -> tuple[list[Ramp], Dim]:
    """The indices of a resize that only repeats each element, as a ramp with its margin."""
    factor = new // old if old != 0 else 0
    if not (isinstance(factor, int) and 0 < factor <= _MAX_REPEATS and new == old * factor):
        return [], 0
    is_exact = not (op.by_step and factor & (factor - 1))
    is_periodic = op.coordinates in _PERIODIC and (not op.scales or op.scales[axis] == factor)
    if not (op.mode == "nearest" and is_exact and is_periodic):
        return [], 0
    repeats = np.array_equal(_tap_indices(op, axis, 0, 3, 3 * factor), np.arange(3).repeat(factor))
    return [Ramp(0, 1, new, factor)] * repeats, _EXACT_IN_FLOAT32 - new


def is_read_by_planes(image: Value) -> bool:
    """Whether a channels-last image is only wanted with its channels first."""
    return bool(image.only_user and image.only_user.op == ops.Transpose((0, 3, 1, 2)))


def shrinks(node: Node, axis: int, factor: int = 1) -> bool:
    """Whether a resize is known to leave at most one in `factor` pixels along an axis."""
    old, new = node.inputs[0].shape[axis], node.output.shape[axis]
    return isinstance(old, int) and isinstance(new, int) and factor * new <= old


@rewrite(ops.Resize2D)
def gather_taps(b: Builder, node: Node) -> Value:
    (x,), op = node.inputs, node.op_as(ops.Resize2D)

    def tables(contents: Callable[..., Array], dtype: DType, axis: int) -> list[Value]:
        """For each tap, a number for each new row or column."""
        sizes, shape = (x.shape[1 + axis], op.size[axis]), _along(op.size[axis], 1 + axis, x.rank)
        taps = range(RESIZE_TAPS[op.mode])
        ramps = _repeating_ramp(op, axis, *sizes)
        return [
            size_table(b, partial(contents, op, axis, tap), sizes, dtype, shape, *ramps)
            for tap in taps
        ]

    rows, columns = (tables(_tap_indices, index_dtype(x.shape[1 + a]), a) for a in (0, 1))

    reads_rows = _is_at_least(x.shape[3], _MIN_ROW) and not is_read_by_planes(node.output)
    image = with_dense_rows(b, x) if reads_rows and not shrinks(node, 2, factor=2) else x

    def pixel(row: Value, column: Value) -> Value:
        return _gather(b, image, [1, 2], _without(x.shape, [1, 2]), [row, column], checked=False)

    if op.mode == "nearest" and is_read_by_planes(node.output) and not shrinks(node, axis=1):
        # Lanes will follow the width, so each row is gathered once and then copied.
        planes = compose.channels_first(b, x)
        for axis, (table,) in ((3, columns), (2, rows)):
            indices = compose.reshape_to(b, table, _along(table.shape[axis - 1], axis, 4))
            planes = _gather(b, planes, [axis], _without(planes.shape, [axis]), [indices], False)
        return compose.channels_last(b, planes)
    if op.mode == "nearest":
        return pixel(rows[0], columns[0])
    weights = [tables(_tap_weights, float32, axis) for axis in (0, 1)]

    def blend(axis: int, values: list[Value]) -> Value:
        terms = (
            b.add(ops.Mul(), subtract_zero_point(b, value) if value.quant else value, weight)
            for value, weight in zip(values, weights[axis], strict=True)
        )
        return reduce(partial(b.add, ops.Add()), terms)

    result = blend(0, [blend(1, [pixel(row, column) for column in columns]) for row in rows])
    return store(b, result, x.type) if x.quant else result


@rewrite(ops.DimValues, ops.Iota)
def tabulate_sizes(b: Builder, node: Node) -> Value:
    y = node.output
    if isinstance(node.op, ops.DimValues):
        ramps = [Ramp(dim, 0, 1) for dim in node.op.values]
        return size_table(b, sizes_as_array, node.op.values, y.dtype, y.shape, ramps)
    return size_table(b, np.arange, y.shape, y.dtype, y.shape, [Ramp(0, 1, y.shape[0])])
