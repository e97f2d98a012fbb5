"""Chooses the `Fold` of a pool or a reduction."""

from dataclasses import replace
from typing import Literal

from nnweave import ops
from nnweave.compiler.kernels import Fold, FusedExpression
from nnweave.compiler.lowering.arithmetic import magnitude, sum_dtype
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.rules.private_ops import Float64Sum
from nnweave.compiler.views import Encoding, View
from nnweave.ir import Dim, float64


def sum_fold(c: Context, group: Group, source: View, count: Dim) -> tuple[Fold, FusedExpression]:
    """The exact sum of `count` numbers of `source`, and the group's epilogue."""
    (x,) = group.head.inputs
    dtype = sum_dtype(count * magnitude(x.type)) if x.quant else x.dtype
    return Fold("sum", dtype, source.encoding.zero), c.epilogue(group, Encoding(dtype))


def extreme_fold(
    c: Context, group: Group, source: View, kind: Literal["max", "min"]
) -> tuple[Fold, FusedExpression]:
    """Encodings keep order, so the numbers are compared as they are stored."""
    quantized = group.head.output.quant is not None
    return Fold(kind, source.encoding.dtype), c.epilogue(group, source.encoding, saturate=quantized)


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
        fold, epilogue = extreme_fold(c, group, source, "max" if is_max else "min")
        return replace(fold, skip_nan=op.skip_nan), epilogue
    fold, epilogue = sum_fold(c, group, source, count)
    return (fold if x.quant else fold.for_steps(count)), epilogue
