"""Brings means, pools and softmax into the forms that their kernels are good at."""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from nnweave import compose, integer, ops
from nnweave.compiler.program import Ramp
from nnweave.compiler.rules.private_ops import VIEWS, Float64Sum, IntegerSum, SumPool2D, size_table
from nnweave.compiler.rules.quantized import scaled, store
from nnweave.composites import LogSoftmax
from nnweave.ir import Array, Builder, Node, Value, rewrite
from nnweave.ir.dims import ceil_div, product
from nnweave.ir.types import float32

FEW_CHANNELS = (1, 2, 3)
MAX_SHIFTS = 16
"""The most taps along one axis for a pool to run as shifted copies."""
MAX_STEPS_TO_SUBTRACTION = 4


def _averaged(b: Builder, node: Node, sums: Value, counts: Value) -> Value:
    (x,), y = node.inputs, node.output.type
    if not y.quant:
        return b.add(ops.Div(), sums, counts)
    return store(b, b.add(ops.Div(), scaled(b, sums, integer.ratio(x.type, y)), counts), y)


def _may_cancel(mean: Value, steps: int = MAX_STEPS_TO_SUBTRACTION) -> bool:
    """Whether a mean is soon subtracted, as in a variance or a spelled-out normalisation."""
    for user in mean.users if steps else ():
        if isinstance(user.op, ops.Sub | ops.SquaredDifference):
            return True
        passes_on = isinstance(user.op, (*VIEWS, ops.Mul))
        if passes_on and _may_cancel(user.output, steps - 1):
            return True
    return False


@rewrite(ops.ReduceMean)
def mean_in_float32(b: Builder, node: Node) -> Value | None:
    """Before `mean_by_sum`, without float64: the extremes keep a mean of equal numbers exact."""
    (x,), op = node.inputs, node.op_as(ops.ReduceMean)
    if x.dtype != float32 or not _may_cancel(node.output):
        return None
    count = size_table(b, np.array, (product(x.shape[axis] for axis in op.axes),), float32, ())
    mean = b.add(ops.Div(), b.add(ops.ReduceSum(op.axes), x), count)
    mean = b.add(ops.Maximum(), mean, b.add(ops.ReduceMin(op.axes), x))
    return b.add(ops.Minimum(), mean, b.add(ops.ReduceMax(op.axes), x))


@rewrite(ops.ReduceMean)
def mean_by_sum(b: Builder, node: Node) -> Value:
    (x,), op = node.inputs, node.op_as(ops.ReduceMean)
    kind: type[ops.Reduce] = IntegerSum if x.quant else ops.ReduceSum
    if x.dtype == float32 and _may_cancel(node.output):
        kind = Float64Sum  # then the mean of equal numbers is that number
    sums = b.add(kind(op.axes), x)
    count = product(x.shape[axis] for axis in op.axes)
    divisor = size_table(b, np.array, (count,), sums.dtype, (), [Ramp(count, 0, 1)])
    mean = _averaged(b, node, sums, divisor)
    return compose.cast(b, mean, node.output.dtype)


def _tap_counts(op: ops.AveragePool2D, *sizes: int) -> Array:
    """How many taps count in each window. `sizes` has five numbers for each axis."""
    counts = []
    for axis, (old, new, pad, before, after) in enumerate((sizes[:5], sizes[5:])):
        first_pixels = np.arange(new) * op.strides[axis] - pad
        step, taps = op.dilations[axis], op.window[axis]
        start = np.clip(ceil_div(-before - first_pixels, step), 0, taps)
        stop = np.clip(ceil_div(old + after - first_pixels, step), 0, taps)
        counts.append(stop - start)
    return np.asarray(np.maximum(np.outer(*counts), 1))


@rewrite(ops.AveragePool2D)
def average_by_sum(b: Builder, node: Node) -> Value:
    (x,), op = node.inputs, node.op_as(ops.AveragePool2D)
    pool = SumPool2D(op.window, strides=op.strides, dilations=op.dilations, pads=op.pads)
    sums = b.add(pool, x)
    if op.pads == op.counted_pads:
        return _averaged(b, node, sums, b.constant(op.window[0] * op.window[1], sums.dtype))
    _, height, width, _ = node.output.shape
    sizes = tuple(
        size
        for axis, new in enumerate((height, width))
        for size in (x.shape[1 + axis], new, op.pads[axis][0], *op.counted_pads[axis])
    )
    counts = size_table(b, partial(_tap_counts, op), sizes, sums.dtype, (height, width, 1))
    return _averaged(b, node, sums, counts)


@rewrite(ops.MaxPool2D, SumPool2D)
def pool_by_shifting(b: Builder, node: Node) -> Value | None:
    """A pool's lanes are channels. With very few, shifted copies of the image fill lanes better."""
    (x,), op = node.inputs, node.op
    assert isinstance(op, ops.MaxPool2D | SumPool2D)
    if x.dtype != float32 or x.shape[3] not in FEW_CHANNELS or max(op.window) > MAX_SHIFTS:
        return None
    if op.strides != (1, 1) or op.dilations != (1, 1):
        return None
    combine, neutral = (ops.Add(), 0) if isinstance(op, SumPool2D) else (ops.Maximum(), -math.inf)
    x = compose.pad(b, x, ((0, 0), *op.pads, (0, 0)), value=neutral)
    for axis, taps in enumerate(op.window, 1):
        shifts = [compose.narrow(b, x, axis, tap, node.output.shape[axis]) for tap in range(taps)]
        x = reduce(partial(b.add, combine), shifts)
    return x


@rewrite(ops.Softmax, LogSoftmax)
def softmax_on_last_axis(b: Builder, node: Node) -> Value | None:
    (x,), op = node.inputs, node.op
    assert isinstance(op, ops.Softmax | LogSoftmax)
    if x.quant or op.axis == x.rank - 1:
        return None
    moved = compose.move_axis(b, x, op.axis, -1)
    return compose.move_axis(b, b.add(replace(op, axis=x.rank - 1), moved), -1, op.axis)
