"""Divides a long reduction with few results among threads. Those of one tensor share a pass."""

from dataclasses import replace

from nnweave import compose, ops
from nnweave.compiler import merge_axes, permuted, walks
from nnweave.compiler.kernels import Fold, Kernel
from nnweave.compiler.lowering import Group
from nnweave.ir import Builder, Node, Rule, Value, float32, product, rewrite
from nnweave_cpu.kernels.reduce import PARTIALS, ReduceParts
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.private_ops import PartialReductions

PARTS = 16
"""The parts of a reduction. It is fixed, so that a sum does not depend on the threads."""
MIN_ELEMENTS = 1 << 15
MAX_RESULTS = 3
_KINDS = ops.ReduceSum, ops.ReduceMin, ops.ReduceMax


def partial_reductions_rule(c: CpuContext) -> Rule:
    @rewrite(*_KINDS)
    def reduce_by_parts(b: Builder, node: Node) -> Value | None:
        (x,), y, op = node.inputs, node.output, node.op_as(ops.Reduce)
        is_long = c.estimate(x.type.size) >= MIN_ELEMENTS and c.estimate(y.type.size) <= MAX_RESULTS
        is_along_lines = op.axes[-1:] == (x.rank - 1,) and not isinstance(x.op, ops.Transpose)
        if not (x.dtype == float32 and is_long and is_along_lines):
            return None
        found = (
            output
            for user in x.users
            if isinstance(user.op, PartialReductions)
            for each, output in zip(user.op.reductions, user.outputs, strict=True)
            if each == op
        )
        if (parts := next(found, None)) is None:
            others = (u.op for u in x.users if isinstance(u.op, _KINDS) and u.op.axes == op.axes)
            parts, *_ = b.add_all(PartialReductions(tuple(dict.fromkeys((op, *others))), PARTS), x)
        return compose.reshape_to(b, b.add(replace(op, axes=(0,)), parts), y.shape)

    return reduce_by_parts


def lower_partial_reductions(c: CpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op_as(PartialReductions)
    source, axes = c.view_of(x), op.reductions[0].axes
    folded = permuted(source.shape, axes)
    targets = [c.destination(y).access for y in group.head.outputs]
    space, (strides, *others) = merge_axes(
        group.head.outputs[0].shape[1:], [source.strides, *(y.strides[1:] for y in targets)]
    )
    loops, lanes = walks(folded, permuted(source.strides, axes)), c.target.isa.lanes
    if loops[-1].stride == 1 and c.estimate(loops[-1].extent) >= PARTIALS * lanes:
        lanes *= PARTIALS
    return ReduceParts(
        space,
        source.access.with_strides(strides),
        loops,
        tuple(_fold(each).for_steps(product(folded)) for each in op.reductions),
        tuple(y.with_strides((y.strides[0], *s)) for y, s in zip(targets, others, strict=True)),
        op.parts,
        lanes,
    )


def _fold(op: ops.Reduce) -> Fold:
    if not isinstance(op, ops.ReduceExtreme):
        return Fold("sum", float32)
    return Fold("max" if isinstance(op, ops.ReduceMax) else "min", float32, skip_nan=op.skip_nan)
