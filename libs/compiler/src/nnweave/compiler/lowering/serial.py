"""Lowers running sums, top-k and scatters."""

from nnweave import ops
from nnweave.compiler.kernels.serial import CumSum, LineKernel, Scatter, TopK
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.views import Access, View, merge_axes, permuted
from nnweave.ir import Shape, Value


def lines_of(c: Context, group: Group) -> tuple[Shape, tuple[Access, ...]]:
    """The space of an operator along an axis, with that axis last, and its input and outputs."""
    node, op = group.head, group.head.op_as(ops.AlongAxis)
    outputs = [c.destination(value) for value in node.outputs]
    source = c.view_of(node.inputs[0])
    if isinstance(op, ops.TopK):
        source = _encoded_like(c, node.inputs[0], outputs[0])
    order = [*(axis for axis in range(len(source.shape)) if axis != op.axis), op.axis]
    views = [view.transposed(order) for view in (source, *outputs)]
    if isinstance(op, ops.CumSum) and op.reverse:
        views = [view.flipped(len(order) - 1) for view in views]
    return views[0].shape, tuple(view.access for view in views)


def lower_lines(c: Context, group: Group) -> LineKernel:
    """`TopK` or `CumSum`, with an item for each line."""
    op = group.head.op
    if isinstance(op, ops.TopK):
        return TopK(*lines_of(c, group), op.k, op.largest)
    assert isinstance(op, ops.CumSum)
    return CumSum(*lines_of(c, group), op.exclusive)


def lower_scatter(c: Context, group: Group) -> Scatter:
    """`ScatterElements` or `ScatterND`, as a copy and then one item."""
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


def _encoded_like(c: Context, value: Value, other: View) -> View:
    view = c.view_of(value)
    return view if view.encoding == other.encoding else c.dense_copy(value, view, other.encoding)
