"""Spells out float operators in those that embedded runtimes have for integers."""

import math
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Composite, Node, Value, int32, product, rewrite
from nnweave_quantize.layers import is_real

_LEAST_SPREAD = 1e-3
_MAX_PIECES = 32


def normalized(b: Builder, op: ops.Normalize, x: Value) -> Value:
    """In two stages, as the variances of rows can differ by more than 16 bits hold.

    The first brings each row near to unit size by its mean magnitude. Any error in that factor is
    the same along the row, so the second, exact stage removes it.
    """
    f, mean = partial(compose.apply, b), ops.ReduceMean((2,))
    rows = compose.reshape(b, x, (1, product(x.shape[:-1]), x.shape[-1]))
    if op.centre:
        rows = f(ops.Sub(), rows, f(mean, rows))
    floor = math.sqrt(op.epsilon)
    spread = f(ops.Add(), f(mean, f(ops.Abs(), rows)), max(floor, _LEAST_SPREAD))
    factor = _square(b, f(ops.Rsqrt(), spread))
    rows = f(ops.Mul(), rows, factor)
    epsilon = _square(b, f(ops.Mul(), factor, floor))
    variance = f(ops.Add(), f(mean, _square(b, rows)), epsilon)
    return compose.reshape(b, f(ops.Mul(), rows, f(ops.Rsqrt(), variance)), x.shape)


def _square(b: Builder, x: Value) -> Value:
    return b.add(ops.Mul(), x, x)


@rewrite(Composite)
def decompose(b: Builder, node: Node) -> Value:
    assert isinstance(node.op, Composite)
    return node.op.decompose(b, *node.inputs)


@rewrite(ops.Neg, ops.Maximum, ops.Minimum)
def as_sums(b: Builder, node: Node) -> Value | None:
    """The integer MAXIMUM and MINIMUM cannot change the scale."""
    if not is_real(node.output):
        return None
    if isinstance(node.op, ops.Neg):
        return compose.apply(b, ops.Mul(), *node.inputs, -1)
    x, y = node.inputs
    excess = b.add(ops.Clip(0), b.add(ops.Sub(), x, y))
    is_maximum = isinstance(node.op, ops.Maximum)
    return b.add(ops.Add(), y, excess) if is_maximum else b.add(ops.Sub(), x, excess)


@rewrite(ops.Div)
def divide_by_rsqrt(b: Builder, node: Node) -> Value | None:
    x, divisor = node.inputs
    if not is_real(divisor):
        return None
    if divisor.data is not None and divisor.data.all():
        return b.add(ops.Mul(), x, b.constant(1 / divisor.data))
    if isinstance(divisor.op, ops.Sqrt):
        return b.add(ops.Mul(), x, b.add(ops.Rsqrt(), *divisor.operands))
    if _is_never_negative(divisor):
        return b.add(ops.Mul(), x, _square(b, b.add(ops.Rsqrt(), divisor)))
    return None


@rewrite(ops.Sqrt)
def sqrt_by_rsqrt(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    user = node.output.only_user
    if user and isinstance(user.op, ops.Div) and user.inputs[1] is node.output:
        return None  # the division takes it in
    above_zero = compose.apply(b, ops.Add(), x, _LEAST_SPREAD**2)
    return b.add(ops.Mul(), x, b.add(ops.Rsqrt(), above_zero))


def _is_never_negative(x: Value) -> bool:
    if x.data is not None:
        return bool((x.data >= 0).all())
    match x.op:
        case ops.Abs() | ops.Exp() | ops.Rsqrt() | ops.Sigmoid() | ops.Softmax() | ops.Sqrt():
            return True
        case ops.Clip(low=low):
            return low >= 0
        case ops.Mul() if x.operands[0] is x.operands[1]:
            return True
        case ops.Add() | ops.Mul() | ops.ReduceSum() | ops.ReduceMean() | ops.Reshape():
            return all(map(_is_never_negative, x.operands))
    return False


@rewrite(ops.Gather)
def gather_as_slices(b: Builder, node: Node) -> Value | None:
    """An NPU has no GATHER, and TFLite Micro has none for int16 or for indices in int64."""
    (x, indices), op = node.inputs, node.op
    assert isinstance(op, ops.Gather)
    if indices.data is None or op.batch_axes or not indices.data.size:
        return None
    places = indices.data.ravel() % x.type.static_shape[op.axis]
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    if len(runs) > _MAX_PIECES:
        return None if indices.dtype == int32 else b.add(op, x, compose.cast(b, indices, int32))
    pieces = [compose.cut(b, x, {op.axis: (int(run[0]), len(run), 1)}) for run in runs]
    return compose.reshape(b, compose.concat(b, pieces, op.axis), node.output.shape)


@rewrite(ops.ScatterND)
def scatter_as_concat(b: Builder, node: Node) -> Value | None:
    """TensorFlow's loops collect their results so, a row in each step."""
    x, indices, row = node.inputs
    if node.op != ops.ScatterND() or indices.data is None or indices.data.size != 1:
        return None
    count = x.type.static_shape[0]
    is_in_rows = x.op == ops.Concat(0) and len(x.operands) == count
    rows = list(x.operands) if is_in_rows else list(compose.split(b, x, 0, count))
    at = int(indices.data.item())
    if not -count <= at < count or rows[at].type.size != row.type.size:
        return None
    rows[at] = compose.reshape(b, row, rows[at].shape)
    return compose.concat(b, rows, 0)


@rewrite(ops.Reshape)
def reshape_parts(b: Builder, node: Node) -> Value | None:
    """Lets a slice of an unrolled loop's rows, such as the last, find its step."""
    (x,), y = node.inputs, node.output
    if not (isinstance(x.op, ops.Concat) and x.only_user and y.only_user):
        return None
    joined = product(x.shape[: x.op.axis]), x.shape[x.op.axis]
    axes = [axis for axis in range(y.rank) if (product(y.shape[:axis]), y.shape[axis]) == joined]
    if not axes or not isinstance(y.only_user.op, ops.Slice | ops.Gather):
        return None
    shape = (*y.shape[: axes[0]], -1, *y.shape[axes[0] + 1 :])
    return compose.concat(b, [compose.reshape(b, part, shape) for part in x.operands], axes[0])


RULES = (
    decompose,
    as_sums,
    divide_by_rsqrt,
    sqrt_by_rsqrt,
    gather_as_slices,
    scatter_as_concat,
    reshape_parts,
)
