"""Joins gathers with the reduction of their weighted rows, as in resampling or embedding bags."""

from collections.abc import Sequence

from nnweave import ops
from nnweave.compiler import merge_axes, permuted
from nnweave.compiler.kernels import ExpressionStep, FusedExpression, Kernel, Save
from nnweave.compiler.lowering import Context, Group, reduction_fold
from nnweave.compiler.rules import FusedGather
from nnweave.ir import float32, product
from nnweave_cpu.isa import Isa, fitted_lanes
from nnweave_cpu.kernels.reduce import PARTIALS, ReduceExpression


def is_gathered_sum(groups: Sequence[Group]) -> bool:
    """Whether all that the first group does is to gather and weigh what the second reduces."""
    if len(groups) < 2 or not isinstance(groups[1].head.op, ops.Reduce):
        return False
    terms, total = groups[:2]
    value, *others = terms.results
    return (
        isinstance(total.head.op, ops.ReduceSum | ops.ReduceExtreme)
        and isinstance(terms.head.op, ops.Elementwise)
        and any(isinstance(node.op, FusedGather) for node in terms.nodes)
        and not others
        and value.only_user is total.head
        and value.dtype == float32
        and value.type.size != 0
        and value.rank - 1 not in total.head.op.axes
    )


def lower_gathered_sum(c: Context, groups: Sequence[Group], isa: Isa) -> Kernel:
    terms, total = groups
    (x,), op = total.head.inputs, total.head.op_as(ops.Reduce)
    *steps, save = c.expression(terms).steps
    assert isinstance(save.action, Save)
    expression = FusedExpression(
        (*steps, ExpressionStep(ops.Cast(float32), float32, save.arguments))
    )
    folded = permuted(x.shape, op.axes)
    fold, epilogue = reduction_fold(c, total, c.view_of(x), product(folded))
    space, merged = merge_axes(
        total.head.output.shape, [*expression.strides, *epilogue.strides], keep_one=True
    )
    strides = [
        (*kept[:-1], *permuted(old, op.axes), kept[-1])
        for kept, old in zip(merged, expression.strides, strict=False)
    ]
    expression = expression.with_strides(strides)
    epilogue = epilogue.with_strides(merged[len(strides) :])
    lanes = fitted_lanes(isa.lanes * (PARTIALS if _reads_rows(expression) else 1), space[-1])
    return ReduceExpression(space, folded, expression, fold, lanes, epilogue)


def _reads_rows(expression: FusedExpression) -> bool:
    """Whether lanes are neighbours in all that is gathered, so that long vectors cost no code."""
    gathers = (step for step in expression.steps if step.access and step.arguments)
    return all(step.access and step.access.strides[-1] == 1 for step in gathers)
