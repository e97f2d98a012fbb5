"""Moves reshapes downstream, out from between an elementwise operator and its producer."""

from dataclasses import replace

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Shape, Value, rewrite
from nnweave.passes.axes import axis_groups, permuted
from nnweave.passes.matching import ends_long_run, has_channel_scales, unshaped

MAX_USERS = 8
"""Each user looks at all the others, which must not take quadratic time."""


def _is_in_the_way(value: Value) -> bool:
    """Whether it is a `Reshape` that nothing would need if its users moved ahead of it."""
    return (
        isinstance(value.op, ops.Reshape)
        and len(value.users) <= MAX_USERS
        and not ends_long_run(value)
        and all(isinstance(user.op, ops.Elementwise) for user in value.users)
    )


def _operand_shape(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape that broadcasts over `new` as `operand` does over `old`, if there is one."""
    if operand == old:
        return new
    if all(dim == 1 for dim in operand):
        return ()
    if (groups := axis_groups(old, new)) is None:
        return None
    operand = (1,) * (len(old) - len(operand)) + operand
    kept = []
    for old_axes, new_axes in groups:
        dims = permuted(operand, old_axes)
        if dims == permuted(old, old_axes):
            kept += new_axes
        elif set(dims) != {1}:
            return None
    return tuple(dim if axis in kept else 1 for axis, dim in enumerate(new))


@rewrite(ops.Elementwise)
def sink_reshape(b: Builder, node: Node) -> Value | None:
    """Compute in the shape of the operand into whose producer the operator is best fused."""
    if not any(map(_is_in_the_way, node.inputs)):
        return None
    shape = node.output.shape
    sources = [unshaped(value) for value in node.inputs if value.shape == shape]
    if not sources or isinstance(node.op, ops.Dequantize) or has_channel_scales(node):
        return None
    anchor = max(sources, key=lambda v: (isinstance(v.op, ops.Linear), v.producer is not None))
    if anchor.shape == shape or not anchor.producer:
        return None
    operands = []
    for value in node.inputs:
        if (fitted := _operand_shape(value.shape, shape, anchor.shape)) is None:
            return None
        operands.append(compose.reshape_to(b, unshaped(value), fitted))
    return compose.reshape_to(b, b.add(node.op, *operands), shape)


@rewrite(ops.Softmax, ops.Normalize)
def sink_reshape_of_lines(b: Builder, node: Node) -> Value | None:
    """Operators along the last axis do not care how the others are shaped."""
    op, (x,) = node.op, node.inputs
    source = unshaped(x)
    if source is x or not x.only_user or source.shape[-1:] != x.shape[-1:]:
        return None
    if isinstance(op, ops.Softmax):
        if op.axis != x.rank - 1:
            return None
        op = replace(op, axis=source.rank - 1)
    return compose.reshape_to(b, b.add(op, source), x.shape)


@rewrite(ops.Conv2D)
def lay_signal_along_width(b: Builder, node: Node) -> Value | None:
    """A 1-D convolution has one form: an image of height 1, whose row backends can tile."""
    op, (x, w, bias) = node.op_as(ops.Conv2D), node.inputs
    if x.shape[1] == 1 or (x.shape[2], w.shape[2], op.pads[1]) != (1, 1, (0, 0)):
        return None
    turned = replace(op, strides=op.strides[::-1], dilations=op.dilations[::-1], pads=op.pads[::-1])
    x, w = (compose.reshape_to(b, value, permuted(value.shape, (0, 2, 1, 3))) for value in (x, w))
    return compose.reshape_to(b, b.add(turned, x, w, bias), node.output.shape)


RULES = (sink_reshape, sink_reshape_of_lines, lay_signal_along_width)
