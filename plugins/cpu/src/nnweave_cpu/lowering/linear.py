"""Lowers dense convolutions and matrix products to `Gemm`, packing their weights."""

from dataclasses import replace

import numpy as np

from nnweave import ops
from nnweave.compiler import Access, Encoding, View, Walk, merge_leading_axes, walks
from nnweave.compiler.kernels import FusedExpression
from nnweave.compiler.lowering import Group, real_weights
from nnweave.ir import Array, Dim, Node, Shape, ceil_div, int8, product
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.gemm import Excess, Gemm
from nnweave_cpu.kernels.tile_step import Reduction
from nnweave_cpu.lowering.arithmetic import choose_dot, encoding_for
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.packing import split_excess, storage_dtype, tiled
from nnweave_cpu.lowering.private_ops import WidenedConv
from nnweave_cpu.lowering.rounded_products import has_one_layout, lower_rounded
from nnweave_cpu.lowering.tiling import ProductSize, choose_tiling

MANY_ROWS = 192
"""The rows from which it pays to copy a right operand whose own rows share cache sets."""


@dataclass(frozen=True)
class _Product:
    """A product without its weights. Strides are on the axes of `space`, `[..., columns]`."""

    space: Shape
    activations: Access
    dot: Dot
    loops: tuple[Walk, ...]
    """The loops over the activations that one result sums."""
    epilogue: FusedExpression


def lower_matmul(c: CpuContext, group: Group) -> Gemm:
    node = group.head
    a, b = node.inputs
    space = node.output.shape
    batch, (rows, columns), depth = space[:-2], space[-2:], a.shape[-1]
    dot = choose_dot(node, c.target.isa)
    left = activations(c, node, dot).broadcast((*batch, rows, depth))

    right, wanted = c.view_of(b), encoding_for(b.type, dot)
    has_far_rows = right.strides[-2] != columns and c.estimate(rows) >= MANY_ROWS
    has_gaps = right.strides[-1] != 1 and columns != 1
    if right.encoding != wanted or has_far_rows or has_gaps:
        right = c.dense_copy(b, right, wanted)
    batch_strides = right.broadcast((*batch, *right.shape[-2:])).strides[:-2]

    work = _Product(
        space,
        activations=left.access.with_strides((*left.strides[:-1], 0)),
        dot=dot,
        loops=(Walk(depth, left.strides[-1]),),
        epilogue=c.epilogue(group, Encoding(dot.accumulator)),
    )
    weights = right.access.with_strides((*batch_strides, 0, 1))
    return _with_plain_weights(c, work, weights, weight_step=right.strides[-2])


def lower_fully_connected(c: CpuContext, group: Group) -> Gemm:
    """As a convolution of one group, which is the first axis of the space."""
    node = group.head
    dot = choose_dot(node, c.target.isa)
    x = activations(c, node, dot)
    channels, depth = node.inputs[1].shape
    epilogue = c.epilogue(group, Encoding(dot.accumulator))
    work = _Product(
        space=(1, *node.output.shape[:-1], channels),
        activations=x.access.with_strides((0, *x.strides[:-1], 0)),
        dot=dot,
        loops=(Walk(depth, x.strides[-1]),),
        epilogue=epilogue.rearranged(lambda strides: (0, *strides)),
    )
    return _with_packed_weights(c, node, work)


def lower_convolution(c: CpuContext, group: Group) -> Gemm:
    """The space is `[groups, batch, height, width, channels of a group]`."""
    node, op = group.head, group.head.op_as(ops.Conv2D)
    _, w, bias = node.inputs
    channels, height, width, depth = w.type.static_shape
    columns = channels // op.groups
    dot = choose_dot(node, c.target.isa)
    x = activations(c, node, dot)
    by_image, by_row, by_pixel, by_channel = x.strides

    window_strides = (by_row * op.dilations[0], by_pixel * op.dilations[1], by_channel)
    loops = walks((height, width, depth), window_strides)
    if not loops or (dot.group > 1 and loops[-1].stride != 1):
        loops += (Walk(1, 1),)  # a dot product's group must be neighbours in memory
    strides = (by_channel * depth, by_image, by_row * op.strides[0], by_pixel * op.strides[1], 0)
    epilogue = c.epilogue(group, Encoding(dot.accumulator))
    work = _Product(
        space=(op.groups, *node.output.shape[:3], columns),
        activations=x.access.with_strides(strides),
        dot=dot,
        loops=loops,
        epilogue=epilogue.rearranged(lambda strides: (strides[3] * columns, *strides)),
    )
    if w.data is not None:
        return _with_packed_weights(c, node, work)

    channels_last = c.dense_copy(w, c.view_of(w).transposed((1, 2, 3, 0)), Encoding(w.dtype))
    weights = channels_last.access.with_strides((columns, 0, 0, 0, 1))
    gemm = _with_plain_weights(c, work, weights, weight_step=channels)
    assert bias.data is not None
    padded = c.constant(np.pad(bias.data, (0, gemm.tiling.lanes)))
    return replace(gemm, bias=padded.access.with_strides(gemm.weights.strides))


def activations(c: CpuContext, node: Node, dot: Dot) -> View:
    """The node's first input, copied if `dot` cannot read it where it lies."""
    x, w, *_ = node.inputs
    view, wanted = c.view_of(x), encoding_for(x.type, dot)
    is_dense = view.strides[-1] == 1 or x.shape[-1] == 1
    # The last group of activations may reach past the tensor's end.
    can_read_groups = dot.group == 1 or (
        is_dense and (w.shape[-1] % dot.group == 0 or view.has_slack)
    )
    return view if view.encoding == wanted and can_read_groups else c.dense_copy(x, view, wanted)


def _as_rows(work: _Product, weight_strides: Shape) -> tuple[_Product, Shape]:
    """Merge the leading axes. The last of them is the rows, which must share their weights."""
    tensors = [work.activations.strides, weight_strides, *work.epilogue.strides]
    space, merged = merge_leading_axes(work.space, tensors)
    if len(space) == 1 or merged[1][-2] != 0:  # then each line has a single row
        space = (*space[:-1], 1, space[-1])
        merged = [(*strides[:-1], 0, strides[-1]) for strides in merged]
    activation_strides, weight_strides, *epilogue_strides = merged
    work = replace(
        work,
        space=space,
        activations=work.activations.with_strides(activation_strides),
        epilogue=work.epilogue.with_strides(epilogue_strides),
    )
    return work, weight_strides


def _with_plain_weights(c: CpuContext, work: _Product, weights: Access, weight_step: Dim) -> Gemm:
    """For weights that are computed during the run, and read where they lie."""
    work, weight_strides = _as_rows(work, weights.strides)
    reduction = Reduction(work.dot, work.loops, weight_step)
    size = ProductSize.of(work.space, reduction.steps, c.estimate)
    return Gemm(
        space=work.space,
        activations=work.activations,
        weights=weights.with_strides(weight_strides),
        reduction=reduction,
        tiling=choose_tiling(c.target.isa, work.dot, size, packed_itemsize=0),
        epilogue=work.epilogue,
    )


def _with_packed_weights(c: CpuContext, node: Node, work: _Product) -> Gemm:
    """For constant weights. `work`'s first axis counts groups, each with weights of its own."""
    x, w, bias = node.inputs
    assert bias.data is not None
    dot = work.dot
    # These sizes come from the filter, so their estimates are exact.
    groups, columns = c.estimate(work.space[0]), c.estimate(work.space[-1])
    *outer, inner = work.loops
    runs, run = c.estimate(product(loop.extent for loop in outer)), c.estimate(inner.extent)
    values = real_weights(w).reshape(groups, columns, runs, run)
    run_steps = ceil_div(run, dot.group)
    steps = runs * run_steps

    work, group_strides = _as_rows(work, (1, *[0] * (len(work.space) - 1)))
    if rounded := lower_rounded(
        c, node, work.space, work.activations, work.loops, values, work.epilogue
    ):
        return rounded
    has_gaps, rows = isinstance(node.op, WidenedConv), c.estimate(product(work.space[:-1]))
    stored = dot.weight if has_gaps else storage_dtype(values, dot, rows, c.target)
    size = ProductSize.of(work.space, steps, c.estimate)
    one_layout = has_one_layout(c, node, values.size * stored.itemsize)
    if (
        rows == 1
        and values.nbytes <= 4 * c.target.isa.core.far_bytes
        and c.is_minor(2 * values.size)
    ):
        # Such as a squeeze-and-excitation layer, which stays minor in a batch of any size.
        size = replace(size, is_minor=True)
    tiling = choose_tiling(c.target.isa, dot, size, stored.itemsize, one_layout)

    def place(array: Array, last_stride: int | None = None) -> Access:
        """A constant whose first axis counts groups; by default its second is the last one."""
        view = c.constant(array)
        leading = (stride * view.strides[0] for stride in group_strides[:-1])
        return view.access.with_strides((*leading, last_stride or view.strides[1]))

    weights = tiled(values, tiling.panel, dot.group)
    excess = None
    if dot.weight == int8:
        weights, extra, positions = split_excess(weights, dot)
        if positions.size:
            ended = np.pad(positions, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
            excess = Excess(place(ended), place(extra))

    initial = bias.data.reshape(groups, columns)
    if zero := encoding_for(x.type, dot).zero:
        initial = initial - zero * values.sum((2, 3), np.int64)
    initial = np.pad(initial.astype(dot.accumulator), ((0, 0), (0, -columns % tiling.lanes)))

    loops = (*outer, Walk(run_steps, inner.stride * dot.group))
    return Gemm(
        space=work.space,
        activations=work.activations,
        weights=place(weights.astype(stored, copy=False), last_stride=steps * dot.group),
        bias=place(initial),
        reduction=Reduction(dot, loops, weight_step=tiling.panel * dot.group),
        tiling=tiling,
        epilogue=work.epilogue,
        packed=True,
        excess=excess,
        has_gaps=has_gaps,
    )
