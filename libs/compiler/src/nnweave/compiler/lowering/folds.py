"""What any backend's kernel for a pool, a reduction or a softmax reads, and how it folds."""

from dataclasses import replace
from typing import Literal, NamedTuple

from nnweave import ops
from nnweave.compiler.kernels import Fold, FusedExpression
from nnweave.compiler.lowering.arithmetic import sum_dtype
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.rules.private_ops import Float64Sum, SumPool2D
from nnweave.compiler.views import (
    Access,
    Encoding,
    View,
    Walk,
    merge_axes,
    merge_leading_axes,
    permuted,
    walks,
)
from nnweave.integer import magnitude
from nnweave.ir import Dim, Shape, float64, product


class ReductionOperands(NamedTuple):
    space: Shape
    """The result's, with its axes merged."""
    source: Access
    loops: tuple[Walk, ...]
    """Over the numbers that one result folds."""
    fold: Fold
    epilogue: FusedExpression


def reduction_operands(c: Context, group: Group) -> ReductionOperands:
    """The operands of a group whose head is a reduction."""
    (x,), axes = group.head.inputs, group.head.op_as(ops.Reduce).axes
    source, folded = c.view_of(x), permuted(x.shape, axes)
    loops = walks(folded, permuted(source.strides, axes)) or (Walk(1, 1),)
    fold, epilogue = reduction_fold(c, group, source, product(folded))
    space, (strides, *others) = merge_axes(
        group.head.output.shape, [source.strides, *epilogue.strides], keep_one=True
    )
    access = source.access.with_strides(strides)
    return ReductionOperands(space, access, loops, fold, epilogue.with_strides(others))


def row_operands(c: Context, group: Group) -> tuple[Shape, Access, FusedExpression]:
    """The space, input and epilogue of a softmax or a normalisation along the last axis."""
    (x,) = group.head.inputs
    source, epilogue = c.view_of(x), c.epilogue(group, Encoding(x.dtype))
    space, (strides, *others) = merge_leading_axes(x.shape, [source.strides, *epilogue.strides])
    return space, source.access.with_strides(strides), epilogue.with_strides(others)


def pool_fold(c: Context, group: Group, source: View) -> tuple[Fold, FusedExpression]:
    """How a group's pool folds a window of `source`, and its epilogue."""
    if isinstance(op := group.head.op, SumPool2D):
        return _sum_fold(c, group, source, product(op.window))
    return _extreme_fold(c, group, source, "max")


def reduction_fold(
    c: Context, group: Group, source: View, count: Dim
) -> tuple[Fold, FusedExpression]:
    """How a group's reduction folds `count` numbers of `source`, and its epilogue."""
    (x,), op = group.head.inputs, group.head.op
    if isinstance(op, ops.ReduceProd):
        return Fold("product", x.dtype), c.epilogue(group, source.encoding)
    if isinstance(op, Float64Sum):
        return Fold("sum", float64), c.epilogue(group, Encoding(float64))
    if isinstance(op, ops.ReduceExtreme):
        is_max = isinstance(op, ops.ReduceMax)
        fold, epilogue = _extreme_fold(c, group, source, "max" if is_max else "min")
        return replace(fold, skip_nan=op.skip_nan), epilogue
    fold, epilogue = _sum_fold(c, group, source, count)
    return (fold if x.quant else fold.for_steps(count)), epilogue


def _sum_fold(c: Context, group: Group, source: View, count: Dim) -> tuple[Fold, FusedExpression]:
    """The exact sum of `count` numbers of `source`, and the group's epilogue."""
    (x,) = group.head.inputs
    dtype = sum_dtype(count * magnitude(x.type)) if x.quant else x.dtype
    return Fold("sum", dtype, source.encoding.zero), c.epilogue(group, Encoding(dtype))


def _extreme_fold(
    c: Context, group: Group, source: View, kind: Literal["max", "min"]
) -> tuple[Fold, FusedExpression]:
    """Encodings keep order, so the numbers are compared as they are stored."""
    quantized = group.head.output.quant is not None
    return Fold(kind, source.encoding.dtype), c.epilogue(group, source.encoding, saturate=quantized)
