"""Lowers reductions, softmax and normalisation."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nnweave import ops
from nnweave.compiler import (
    fresh_view,
    moved_last,
    permuted,
)
from nnweave.compiler.kernels import Kernel, Normalize, Statistic
from nnweave.compiler.lowering import (
    Group,
    reduction_operands,
    row_operands,
)
from nnweave.ir import Operator, ceil_div
from nnweave_cpu.kernels.reduce import ReduceColumns, ReduceLines
from nnweave_cpu.kernels.rows import AlongRows, DownColumns, LogSoftmax, Softmax
from nnweave_cpu.lowering.context import CpuContext

MAX_VECTORS = 8


def lower_reduction(c: CpuContext, group: Group) -> Kernel:
    space, access, loops, fold, epilogue = reduction_operands(c, group)

    lanes = c.target.isa.lanes_of(fold.dtype)
    has_long_lines = loops[-1].stride == 1 and c.estimate(loops[-1].extent) >= lanes
    if has_long_lines or space[-1] == 1:
        return ReduceLines(space, access, loops, fold, lanes, epilogue)
    vectors = max(ceil_div(space[-1], lanes), 1) if isinstance(space[-1], int) else 1
    blocks = ceil_div(vectors, MAX_VECTORS // 2 if fold.wide else MAX_VECTORS)
    return ReduceColumns(space, access, loops, fold, lanes, epilogue, ceil_div(vectors, blocks))


def _statistic(op: Operator) -> Statistic:
    if isinstance(op, ops.Normalize):
        return Normalize(op.epsilon, op.centre)
    return Softmax(op.beta) if isinstance(op, ops.Softmax) else LogSoftmax()


def lower_rows(c: CpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op
    statistic = _statistic(op)
    source = c.view_of(x)
    if 1 in source.strides[:-1]:
        # A transpose brought the lines to the last axis, and another is likely to undo that.
        order = sorted(range(x.rank), key=lambda axis: source.strides[axis] == 1)
        store_results_in_order(c, group, order)
    space, access, epilogue = row_operands(c, group)
    strides = access.strides

    lanes, size = c.target.isa.lanes, c.estimate(space[-1])
    lane_axis = None  # along which each lane would get a line of its own
    if 1 in strides[:-1]:
        lane_axis = strides.index(1)
    elif len(space) > 1 and size <= lanes // 2:
        lane_axis = len(space) - 2
    # Long vectors give the core independent work while it waits for an exponential.
    if lane_axis is None:
        if size >= 4 * lanes:
            lanes *= 4 if size >= 16 * lanes else 2
        return AlongRows(space, access, statistic, lanes, epilogue)
    if c.estimate(space[lane_axis]) >= 2 * lanes:
        lanes *= 2
    arrange = partial(moved_last, axis=lane_axis)
    access = access.with_strides(arrange(strides))
    return DownColumns(arrange(space), access, statistic, lanes, epilogue.rearranged(arrange))


def store_results_in_order(c: CpuContext, group: Group, order: Sequence[int]) -> None:
    """Lay out a group's results with this order of axes, unless their places are already chosen."""
    for y in group.results:
        user = y.only_user
        stored = fresh_view(c.buffers.encoding(y), permuted(y.shape, order), y.name)
        if user and user.op == ops.Transpose(tuple(order)):
            stored = c.buffers.homes.get(user.output, stored)
        c.buffers.homes.setdefault(y, stored.transposed(np.argsort(order).tolist()))
