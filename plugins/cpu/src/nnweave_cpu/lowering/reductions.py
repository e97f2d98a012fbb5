"""Lowers reductions, softmax and normalisation."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from nnweave import ops
from nnweave.compiler import (
    Encoding,
    Local,
    View,
    Walk,
    fresh_view,
    merge_axes,
    merge_leading_axes,
    moved_last,
    permuted,
    walks,
)
from nnweave.compiler.kernels import FusedExpression, Kernel
from nnweave.compiler.lowering import Group
from nnweave.compiler.rules import Float64Sum
from nnweave.ir import Dim, ceil_div, float64, product
from nnweave_cpu.kernels.fold import Fold
from nnweave_cpu.kernels.reduce import ReduceColumns, ReduceLines
from nnweave_cpu.kernels.rows import AlongRows, DownColumns, Normalize, Softmax
from nnweave_cpu.lowering.arithmetic import magnitude, sum_dtype
from nnweave_cpu.lowering.context import CpuContext

MAX_VECTORS = 8


def sum_fold(c: CpuContext, group: Group, source: View, count: Dim) -> tuple[Fold, FusedExpression]:
    (x,) = group.head.inputs
    dtype = sum_dtype(count * magnitude(x.type)) if x.quant else x.dtype
    return Fold("sum", dtype, source.encoding.zero), c.epilogue(group, Encoding(dtype))


def extreme_fold(
    c: CpuContext, group: Group, source: View, kind: Literal["max", "min"]
) -> tuple[Fold, FusedExpression]:
    """Encodings keep order, so the numbers are compared as they are stored."""
    quantized = group.head.output.quant is not None
    return Fold(kind, source.encoding.dtype), c.epilogue(group, source.encoding, saturate=quantized)


def lower_reduction(c: CpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.Reduce)
    source = c.view_of(x)
    folded_shape = permuted(source.shape, op.axes)
    loops = walks(folded_shape, permuted(source.strides, op.axes)) or (Walk(1, 1),)
    fold, epilogue = _reduction_fold(c, group, source, product(folded_shape))
    space, (source_strides, *epilogue_strides) = merge_axes(
        group.head.output.shape, [source.strides, *epilogue.strides], keep_one=True
    )
    access = source.access.with_strides(source_strides)
    epilogue = epilogue.with_strides(epilogue_strides)

    lanes = c.target.isa.lanes_of(fold.dtype)
    has_long_lines = loops[-1].stride == 1 and c.estimate(loops[-1].extent) >= lanes
    if has_long_lines or space[-1] == 1:
        return ReduceLines(space, access, loops, fold, lanes, epilogue)
    vectors = max(ceil_div(space[-1], lanes), 1) if isinstance(space[-1], int) else 1
    blocks = ceil_div(vectors, MAX_VECTORS // 2 if fold.wide else MAX_VECTORS)
    return ReduceColumns(space, access, loops, fold, lanes, epilogue, ceil_div(vectors, blocks))


def _reduction_fold(
    c: CpuContext, group: Group, source: View, count: Dim
) -> tuple[Fold, FusedExpression]:
    (x,), op = group.head.inputs, group.head.op
    if isinstance(op, ops.ReduceProd):
        return Fold("product", x.dtype), c.epilogue(group, source.encoding)
    if isinstance(op, Float64Sum):
        return Fold("sum", float64), c.epilogue(group, Encoding(float64))
    if isinstance(op, ops.ReduceExtreme):
        is_max = isinstance(op, ops.ReduceMax)
        fold, epilogue = extreme_fold(c, group, source, "max" if is_max else "min")
        return replace(fold, skip_nan=op.skip_nan), epilogue
    fold, epilogue = sum_fold(c, group, source, count)
    return (fold if x.quant else fold.for_steps(count)), epilogue


def lower_rows(c: CpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.Softmax | ops.Normalize)
    statistic = (
        Softmax(op.beta) if isinstance(op, ops.Softmax) else Normalize(op.epsilon, op.centre)
    )
    source = c.view_of(x)
    if 1 in source.strides[:-1]:
        _store_results_like(c, group, source)
    epilogue = c.epilogue(group, Encoding(x.dtype))
    space, (strides, *others) = merge_leading_axes(x.shape, [source.strides, *epilogue.strides])
    access, epilogue = source.access.with_strides(strides), epilogue.with_strides(others)

    lanes, size = c.target.isa.lanes, c.estimate(space[-1])
    lane_axis = None  # along which each lane would get a line of its own
    if 1 in strides[:-1]:
        lane_axis = strides.index(1)
    elif len(space) > 1 and size <= lanes // 2:
        lane_axis = len(space) - 2
    # Long vectors give the core independent work while it waits for an exponential.
    if lane_axis is None or isinstance(source.address, Local):
        if size >= 4 * lanes:
            lanes *= 4 if size >= 16 * lanes else 2
        return AlongRows(space, access, statistic, lanes, epilogue)
    if c.estimate(space[lane_axis]) >= 2 * lanes:
        lanes *= 2
    arrange = partial(moved_last, axis=lane_axis)
    access = access.with_strides(arrange(strides))
    return DownColumns(arrange(space), access, statistic, lanes, epilogue.rearranged(arrange))


def _store_results_like(c: CpuContext, group: Group, source: View) -> None:
    """A transpose brought the lines to the last axis, and another is likely to undo that."""
    order = sorted(range(len(source.shape)), key=lambda axis: source.strides[axis] == 1)
    for y in group.results:
        stored = fresh_view(c.buffers.encoding(y), permuted(y.shape, order), y.name)
        c.buffers.homes.setdefault(y, stored.transposed(np.argsort(order).tolist()))
