"""Merges transpositions, and moves them past their neighbours."""

from dataclasses import replace

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Operator, Shape, Value, rewrite
from nnweave.passes.axes import Group, Perm, axis_groups, inverse, moves_data, permuted
from nnweave.passes.matching import ends_long_run, has_channel_scales, is_constant, unshaped


def transposed(b: Builder, x: Value, perm: Perm) -> Value:
    """`x`, broadcast to the rank of `perm`, in that order of axes."""
    if x.rank < len(perm) and all(dim == 1 for dim in x.shape):
        return x
    if isinstance(x.op, ops.Transpose) and x.rank == len(perm):
        perm, x = permuted(x.op.perm, perm), x.operands[0]
    return compose.transpose(b, compose.with_rank(b, x, len(perm)), perm)


def takes_any_layout(node: Node) -> bool:
    """Whether `in_layout` can rewrite the node, and it would run about as well."""
    op = node.op
    if isinstance(op, ops.AlongAxis):
        return op.axis != node.inputs[0].rank - 1
    if isinstance(op, ops.Elementwise):
        return not has_channel_scales(node)
    return isinstance(op, (ops.Pad, ops.Slice, ops.Concat, ops.Reduce, ops.Broadcast))


def _permuted_op(op: Operator, perm: Perm) -> Operator:
    match op:
        case ops.Pad():
            return replace(op, pads=permuted(op.pads, perm))
        case ops.Slice():
            return ops.Slice(
                permuted(op.starts, perm), permuted(op.sizes, perm), permuted(op.steps, perm)
            )
        case ops.Broadcast():
            return ops.Broadcast(permuted(op.shape, perm))
        case ops.Concat() | ops.AlongAxis():
            return replace(op, axis=perm.index(op.axis))
        case ops.Reduce():
            return replace(op, axes=tuple(sorted(map(perm.index, op.axes))))
    return op


def in_layout(b: Builder, node: Node, perm: Perm) -> list[Value]:
    """The node's results, computed on operands transposed by `perm` and transposed back."""
    operands = [transposed(b, value, perm) for value in node.inputs]
    results = b.add_all(_permuted_op(node.op, perm), *operands)
    return [compose.transpose(b, result, inverse(perm)) for result in results]


@rewrite(ops.Transpose)
def merge_transposes(b: Builder, node: Node) -> Value | None:
    perm, (x,) = node.op_as(ops.Transpose).perm, node.inputs
    if isinstance(x.op, ops.Transpose):
        return transposed(b, x, perm)
    return None if moves_data(x.shape, perm) else compose.reshape_to(b, x, node.output.shape)


def _order_of_runs(groups: list[Group], places: Perm, shape: Shape) -> Perm | None:
    """The order of `shape` that sorts the groups' old axes by their `places`, if one does."""
    groups = sorted(groups, key=lambda group: places[group[0][0]])
    found = [places[axis] for old, _ in groups for axis in old]
    if found != sorted(found):
        return None
    moved = iter(axis for _, new in groups for axis in new)
    return tuple(axis if dim == 1 else next(moved) for axis, dim in enumerate(shape))


@rewrite(ops.Reshape)
def reshape_before_transpose(b: Builder, node: Node) -> Value | None:
    """Possible where each run of axes that is reshaped was a run before the transposition too."""
    (x,), shape = node.inputs, node.output.shape
    if not isinstance(x.op, ops.Transpose) or has_channel_scales(node):
        return None
    users = node.output.users
    merges = bool(users) and all(isinstance(user.op, ops.Transpose) for user in users)
    if not (merges or (x.only_user and any(map(takes_any_layout, users)))):
        return None
    if (groups := axis_groups(x.shape, shape)) is None:
        return None
    if (order := _order_of_runs(groups, x.op.perm, shape)) is None:
        return None
    (source,) = x.operands
    return compose.transpose(
        b, compose.reshape_to(b, source, permuted(shape, order)), inverse(order)
    )


@rewrite(ops.Transpose)
def transpose_before_reshape(b: Builder, node: Node) -> Value | None:
    """To merge with an earlier one, as in a channel shuffle. Each reshaped run must move whole."""
    perm, (x,) = node.op_as(ops.Transpose).perm, node.inputs
    source = unshaped(x)
    if not (isinstance(source.op, ops.Transpose) and x.only_user and source.only_user):
        return None
    if has_channel_scales(node) or (groups := axis_groups(x.shape, source.shape)) is None:
        return None
    if (order := _order_of_runs(groups, inverse(perm), source.shape)) is None:
        return None
    return compose.reshape_to(b, transposed(b, source, order), node.output.shape)


@rewrite(ops.Transpose)
def transpose_before_pad(b: Builder, node: Node) -> Value | None:
    """Moves padding next to the convolution that follows, which can then absorb it."""
    perm, (x,) = node.op_as(ops.Transpose).perm, node.inputs
    if not isinstance(x.op, ops.Pad) or x.op.mode != "constant" or not x.only_user:
        return None
    if not any(isinstance(user.op, ops.Conv2D) for user in node.output.users):
        return None
    return b.add(_permuted_op(x.op, perm), transposed(b, x.operands[0], perm))


@rewrite(ops.Elementwise)
def sink_transpose(b: Builder, node: Node) -> list[Value] | None:
    """Move a transposition past an operator wherever that adds no other."""
    for x in node.inputs:
        if isinstance(x.op, ops.Transpose) and x.only_user and x.shape == node.output.shape:
            back = inverse(x.op.perm)
            are_free = all(
                value.op == x.op or is_constant(value) or not moves_data(value.shape, back)
                for value in node.inputs
            )
            stays = isinstance(node.op, ops.Dequantize) or ends_long_run(x)
            if are_free and takes_any_layout(node) and not stays:
                return in_layout(b, node, back)
    return None


RULES = (merge_transposes, reshape_before_transpose, transpose_before_reshape, transpose_before_pad)
