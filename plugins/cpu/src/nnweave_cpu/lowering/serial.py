"""Lowers searches and selections."""

from nnweave import ops
from nnweave.compiler.kernels import Kernel
from nnweave.compiler.lowering import Context, Group, lines_of
from nnweave_cpu.kernels.search import ArgExtreme
from nnweave_cpu.kernels.selection import NonMaxSuppression, NonZero
from nnweave_cpu.lowering.private_ops import PaddedSelection


def lower_search(c: Context, group: Group) -> Kernel:
    op = group.head.op
    assert isinstance(op, ops.ArgExtreme)
    return ArgExtreme(*lines_of(c, group), largest=isinstance(op, ops.ArgMax), last=op.last)


def lower_selection(c: Context, group: Group) -> Kernel:
    node, op = group.head, group.head.op
    assert isinstance(op, PaddedSelection)
    inputs = tuple(c.view_of(value).access for value in node.inputs)
    rows, count = (c.destination(value).access for value in node.outputs)
    if op.non_zero:
        return NonZero(node.inputs[0].shape, inputs, rows, count)
    return NonMaxSuppression(node.inputs[1].shape, inputs, rows, count)
