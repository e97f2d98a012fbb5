"""Lowers dense convolutions and matrix products to `Gemm`, packing their weights."""

from dataclasses import dataclass, replace

import numpy as np

from nnweave import ops
from nnweave.ir import Array, Dim, Node, Shape
from nnweave.ir.dims import ceil_div, product
from nnweave.ir.types import int8
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.formula import Formula
from nnweave_cpu.kernels.gemm import Gemm
from nnweave_cpu.kernels.tile import Reduction
from nnweave_cpu.lowering.arithmetic import choose_dot, encoding_for, real_weights
from nnweave_cpu.lowering.context import Context
from nnweave_cpu.lowering.fusion import Group
from nnweave_cpu.lowering.packing import split_excess, storage_dtype, tiled
from nnweave_cpu.lowering.tiling import choose_tiling
from nnweave_cpu.views import Access, Encoding, View, merge_axes, merge_leading_axes

MANY_ROWS = 192


@dataclass(frozen=True)
class _Product:
    """A product over `[..., columns]`, with each operand's strides on those axes."""

    space: Shape
    activations: View
    loops: tuple[tuple[Dim, Dim], ...]
    """The counts and strides of the elements that one result sums."""
    formula: Formula


def lower_matmul(c: Context, group: Group) -> Gemm:
    node, dot = group.head, choose_dot(group.head, c.target.isa)
    (a, b), space = node.inputs, node.output.shape
    left, right = activations(c, node, dot), c.view_of(b)
    wanted = encoding_for(b.type, dot)
    # Rows far apart share cache sets, which hurts once many tiles go over them.
    scattered = right.strides[-2] != space[-1] and c.estimate(space[-2]) >= MANY_ROWS
    if right.encoding != wanted or scattered or (right.strides[-1] != 1 and space[-1] != 1):
        right = c.dense_copy(b, right, wanted)
    left = left.broadcast((*space[:-1], a.shape[-1]))
    loops, weight_step = ((a.shape[-1], left.strides[-1]),), right.strides[-2]
    batch = right.broadcast((*space[:-2], *right.shape[-2:])).strides[:-2]
    work = _Product(
        space,
        replace(left, strides=(*left.strides[:-1], 0)),
        loops,
        c.epilogue(group, Encoding(dot.accumulator)),
    )
    return _with_plain_weights(c, work, dot, replace(right, strides=(*batch, 0, 1)), weight_step)


def lower_fully_connected(c: Context, group: Group) -> Gemm:
    node, dot = group.head, choose_dot(group.head, c.target.isa)
    x, (channels, depth) = activations(c, node, dot), node.inputs[1].shape
    formula = c.epilogue(group, Encoding(dot.accumulator))
    work = _Product(
        (1, *node.output.shape[:-1], channels),
        replace(x, strides=(0, *x.strides[:-1], 0)),
        ((depth, x.strides[-1]),),
        formula.rearranged(lambda strides: (0, *strides)),
    )
    return _with_packed_weights(c, node, work, dot)


def lower_convolution(c: Context, group: Group) -> Gemm:
    node, dot = group.head, choose_dot(group.head, c.target.isa)
    op, (_, w, bias) = node.op, node.inputs
    assert isinstance(op, ops.Conv2D)
    x, (channels, height, width, depth) = activations(c, node, dot), w.type.static_shape
    batch, down, across, deep = x.strides
    columns = channels // op.groups
    window = (down * op.dilations[0], across * op.dilations[1], deep)
    counts, (strides,) = merge_axes((height, width, depth), [window])
    loops = tuple(zip(counts, strides, strict=True))
    if not loops or (dot.group > 1 and loops[-1][1] != 1):
        loops += ((1, 1),)
    formula = c.epilogue(group, Encoding(dot.accumulator))
    work = _Product(
        (op.groups, *node.output.shape[:3], columns),
        replace(x, strides=(deep * depth, batch, down * op.strides[0], across * op.strides[1], 0)),
        loops,
        formula.rearranged(lambda strides: (strides[3] * columns, *strides)),
    )
    if w.data is not None:
        return _with_packed_weights(c, node, work, dot)
    weights = c.dense_copy(w, c.view_of(w).transposed((1, 2, 3, 0)), Encoding(w.dtype))
    gemm = _with_plain_weights(
        c, work, dot, replace(weights, strides=(columns, 0, 0, 0, 1)), channels
    )
    assert bias.data is not None
    padded = c.constant(np.pad(bias.data, (0, gemm.tiling.lanes)))
    return replace(gemm, bias=replace(padded.access, strides=gemm.weights.strides))


def activations(c: Context, node: Node, dot: Dot) -> View:
    x = node.inputs[0]
    view, wanted, depth = c.view_of(x), encoding_for(x.type, dot), node.inputs[1].shape[-1]
    # A group of activations may reach past a tensor's end.
    groups_fit = dot.group == 1 or (
        (view.strides[-1] == 1 or x.shape[-1] == 1) and (depth % dot.group == 0 or view.has_slack)
    )
    return view if view.encoding == wanted and groups_fit else c.dense_copy(x, view, wanted)


def _as_rows(work: _Product, weight_strides: Shape) -> tuple[_Product, Shape]:
    """Merge the leading axes. The last of them is the rows, which must share their weights."""
    tensors = [work.activations.strides, weight_strides, *work.formula.strides]
    space, merged = merge_leading_axes(work.space, tensors)
    if len(space) == 1 or merged[1][-2] != 0:  # then each line has a single row
        space = (*space[:-1], 1, space[-1])
        merged = [(*strides[:-1], 0, strides[-1]) for strides in merged]
    own, weights, *others = merged
    view = replace(work.activations, strides=own)
    return _Product(space, view, work.loops, work.formula.with_strides(others)), weights


def _with_plain_weights(c: Context, work: _Product, dot: Dot, weights: View, step: Dim) -> Gemm:
    work, strides = _as_rows(work, weights.strides)
    reduction = Reduction(dot, work.loops, step)
    *lines, rows, columns = work.space
    space, steps = (product(lines), rows, columns), product(count for count, _ in work.loops)
    tiling = choose_tiling(c.target.isa, dot, c.estimate, space, steps, 0)
    access = replace(weights.access, strides=strides)
    return Gemm(
        work.space, work.activations.access, access, None, False, reduction, tiling, work.formula
    )


def _with_packed_weights(c: Context, node: Node, work: _Product, dot: Dot) -> Gemm:
    """`work`'s first axis counts groups, each with weights of its own."""
    _, w, bias = node.inputs
    assert bias.data is not None
    groups, columns = c.estimate(work.space[0]), c.estimate(work.space[-1])
    work, by_group = _as_rows(work, (1, *[0] * (len(work.space) - 1)))
    *outer, (run, stride) = work.loops
    runs = c.estimate(product(count for count, _ in outer))
    run_steps = ceil_div(c.estimate(run), dot.group)
    *lines, rows, _ = work.space
    values = real_weights(w).reshape(groups, columns, runs, c.estimate(run))
    stored = storage_dtype(values, dot, c.estimate(product(lines) * rows), c.target)
    reduction = Reduction(dot, (*outer, (run_steps, stride * dot.group)), 0)
    steps, lanes, space = runs * run_steps, dot.lanes(c.target.isa), (product(lines), rows, columns)
    tiling = choose_tiling(c.target.isa, dot, c.estimate, space, steps, stored.itemsize)
    initial = bias.data.reshape(groups, columns)
    if zero := work.activations.encoding.zero:
        initial = initial - zero * values.sum((2, 3), np.int64)
    initial = np.pad(initial.astype(dot.accumulator), ((0, 0), (0, -columns % lanes)))

    def place(array: Array, last_stride: int | None = None) -> Access:
        view = c.constant(array)
        leading = (count * view.strides[0] for count in by_group[:-1])
        return replace(view.access, strides=(*leading, last_stride or view.strides[1]))

    weights, excess = tiled(values, tiling.panel, dot.group), None
    if dot.weight == int8:
        weights, extra, positions = split_excess(weights, dot)
        if positions.size:
            ended = np.pad(positions, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
            excess = place(ended), place(extra)
    return Gemm(
        work.space,
        work.activations.access,
        place(weights.astype(stored, copy=False), steps * dot.group),
        place(initial),
        True,
        replace(reduction, weight_step=tiling.panel * dot.group),
        tiling,
        work.formula,
        excess,
    )
