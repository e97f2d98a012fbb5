"""Lowers reductions, softmax and normalisation."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from nnweave import ops
from nnweave.ir import Dim
from nnweave.ir.dims import ceil_div, product
from nnweave_cpu.kernels.fold import Fold
from nnweave_cpu.kernels.formula import Formula
from nnweave_cpu.kernels.kernel import Kernel
from nnweave_cpu.kernels.reduce import ReduceColumns, ReduceLines
from nnweave_cpu.kernels.rows import AlongRows, DownColumns, Normalize, Softmax
from nnweave_cpu.lowering.arithmetic import magnitude, sum_dtype
from nnweave_cpu.lowering.context import Context
from nnweave_cpu.lowering.fusion import Group
from nnweave_cpu.views import (
    Encoding,
    Local,
    View,
    fresh_view,
    merge_axes,
    merge_leading_axes,
    moved_last,
)

MAX_VECTORS = 8


def sum_fold(c: Context, group: Group, source: View, count: Dim) -> tuple[Fold, Formula]:
    (x,) = group.head.inputs
    dtype = sum_dtype(count * magnitude(x.type)) if x.quant else x.dtype
    return Fold("sum", dtype, source.encoding.zero), c.epilogue(group, Encoding(dtype))


def extreme_fold(
    c: Context, group: Group, source: View, kind: Literal["max", "min"]
) -> tuple[Fold, Formula]:
    """Encodings keep order, so the numbers are compared as they are stored."""
    quantized = group.head.output.quant is not None
    return Fold(kind, source.encoding.dtype), c.epilogue(group, source.encoding, saturate=quantized)


def lower_reduction(c: Context, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.Reduce)
    source = c.view_of(x)
    folded = source.transposed(op.axes)
    if isinstance(op, ops.ReduceExtreme):
        fold, formula = extreme_fold(
            c, group, source, "max" if isinstance(op, ops.ReduceMax) else "min"
        )
        fold = replace(fold, skip_nan=op.skip_nan)
    elif isinstance(op, ops.ReduceProd):
        fold, formula = Fold("product", x.dtype), c.epilogue(group, source.encoding)
    else:
        fold, formula = sum_fold(c, group, source, product(folded.shape))
    counts, (steps,) = merge_axes(folded.shape, [folded.strides])
    loops = tuple(zip(counts, steps, strict=True)) or ((1, 1),)
    space, strides = merge_axes(
        group.head.output.shape, [source.strides, *formula.strides], keep_one=True
    )
    access, formula = replace(source.access, strides=strides[0]), formula.with_strides(strides[1:])
    lanes = c.target.isa.lanes_of(fold.dtype)
    if not x.quant:
        fold = fold.for_steps(product(folded.shape))
    long_lines = loops[-1][1] == 1 and c.estimate(loops[-1][0]) >= lanes
    if long_lines or space[-1] == 1:
        return ReduceLines(space, access, loops, fold, lanes, formula)
    vectors = ceil_div(space[-1], lanes) if isinstance(space[-1], int) else 1
    blocks = max(ceil_div(vectors, MAX_VECTORS // 2 if fold.wide else MAX_VECTORS), 1)
    return ReduceColumns(
        space, access, loops, fold, lanes, formula, max(ceil_div(vectors, blocks), 1)
    )


def lower_rows(c: Context, group: Group) -> Kernel:
    (x,), op, lanes = group.head.inputs, group.head.op, c.target.isa.lanes
    assert isinstance(op, ops.Softmax | ops.Normalize)
    statistic = (
        Softmax(op.beta) if isinstance(op, ops.Softmax) else Normalize(op.epsilon, op.centre)
    )
    source = c.view_of(x)
    if 1 in source.strides[:-1]:
        # The lines were brought here by a transpose, which another is likely to undo.
        order = sorted(range(x.rank), key=lambda axis: source.strides[axis] == 1)
        for y in group.results:
            stored = fresh_view(c.placement.encoding(y), tuple(y.shape[a] for a in order), y.name)
            c.placement.homes.setdefault(y, stored.transposed(np.argsort(order).tolist()))
    formula = c.epilogue(group, Encoding(x.dtype))
    space, (own, *others) = merge_leading_axes(x.shape, [source.strides, *formula.strides])
    formula = formula.with_strides(others)
    size = c.estimate(space[-1])
    beside = [a for a, stride in enumerate(own[:-1]) if stride == 1]
    if len(space) > 1 and size <= lanes // 2:
        beside.append(len(space) - 2)
    if not beside or isinstance(source.address, Local):
        # Long vectors give the core independent work while it waits for an exponential.
        lanes *= 4 if size >= 16 * lanes else 2 if size >= 4 * lanes else 1
        return AlongRows(space, replace(source.access, strides=own), statistic, lanes, formula)
    arrange = partial(moved_last, axis=beside[0])
    lanes *= 2 if c.estimate(space[beside[0]]) >= 2 * lanes else 1
    access = replace(source.access, strides=arrange(own))
    return DownColumns(arrange(space), access, statistic, lanes, formula.rearranged(arrange))
