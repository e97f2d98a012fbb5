"""Lowers running sums, searches and scatters."""

from nnweave import ops
from nnweave.compiler import Access, View, merge_axes, permuted
from nnweave.compiler.kernels import Kernel
from nnweave.compiler.lowering import Context, Group
from nnweave.ir import Value
from nnweave_cpu.kernels.selection import NonMaxSuppression, NonZero
from nnweave_cpu.kernels.serial import ArgExtreme, CumSum, Scatter, TopK
from nnweave_cpu.lowering.private_ops import PaddedSelection


def lower_lines(c: Context, group: Group) -> Kernel:
    node, op = group.head, group.head.op
    assert isinstance(op, ops.AlongAxis)
    outputs = [c.destination(value) for value in node.outputs]
    source = c.view_of(node.inputs[0])
    if isinstance(op, ops.TopK):
        source = _encoded_like(c, node.inputs[0], outputs[0])
    order = [*(axis for axis in range(len(source.shape)) if axis != op.axis), op.axis]
    views = [view.transposed(order) for view in (source, *outputs)]
    if isinstance(op, ops.CumSum) and op.reverse:
        views = [view.flipped(len(order) - 1) for view in views]
    space, tensors = views[0].shape, tuple(view.access for view in views)
    if isinstance(op, ops.TopK):
        return TopK(space, tensors, op.k, op.largest)
    if isinstance(op, ops.CumSum):
        return CumSum(space, tensors, op.exclusive)
    assert isinstance(op, ops.ArgExtreme)
    return ArgExtreme(space, tensors, largest=isinstance(op, ops.ArgMax), last=op.last)


def lower_scatter(c: Context, group: Group) -> Scatter:
    (x, indices, updates), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.ScatterElements | ops.ScatterND)
    target = c.copy(x, c.view_of(x), c.destination(group.head.output))
    where = c.view_of(indices)
    new = _encoded_like(c, updates, target)
    # The target moves by its strides on the axes of the updates, and by an index on `axes`.
    if isinstance(op, ops.ScatterElements):
        axes = [op.axis]
        coordinates = [where.access]
        walked = tuple(0 if a == op.axis else stride for a, stride in enumerate(target.strides))
    else:
        *listed, depth = indices.shape
        assert isinstance(depth, int)
        axes = list(range(depth))
        strides = (*where.strides[:-1], *[0] * (x.rank - depth))
        coordinates = [where.narrowed(len(listed), a, 1).access.with_strides(strides) for a in axes]
        walked = (*[0] * len(listed), *target.strides[depth:])
    tensors = [target.access.with_strides(walked), new.access, *coordinates]
    space, merged = merge_axes(updates.shape, [access.strides for access in tensors], keep_one=True)
    tensors = list(map(Access.with_strides, tensors, merged))
    return Scatter(
        space,
        target=tensors[0],
        updates=tensors[1],
        indices=tuple(tensors[2:]),
        limits=permuted(x.shape, axes),
        index_strides=permuted(target.strides, axes),
        combine=op.combine,
    )


def lower_selection(c: Context, group: Group) -> Kernel:
    node, op = group.head, group.head.op
    assert isinstance(op, PaddedSelection)
    inputs = tuple(c.view_of(value).access for value in node.inputs)
    rows, count = (c.destination(value).access for value in node.outputs)
    if op.non_zero:
        return NonZero(node.inputs[0].shape, inputs, rows, count)
    return NonMaxSuppression(node.inputs[1].shape, inputs, rows, count)


def _encoded_like(c: Context, value: Value, other: View) -> View:
    view = c.view_of(value)
    return view if view.encoding == other.encoding else c.dense_copy(value, view, other.encoding)
