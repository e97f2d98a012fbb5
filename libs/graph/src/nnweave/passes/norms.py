"""Recognises layer and RMS normalisation in the ways that exporters spell them out."""

import math
from typing import NamedTuple

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Operator, Value, rewrite
from nnweave.ir.dims import product
from nnweave.passes.axes import permuted
from nnweave.passes.edges import sum_meets_edge
from nnweave.passes.matching import as_affine, either_order, is_float, is_square, number, unshaped


class _Norm(NamedTuple):
    """A normalisation of `x` over `axes`, as far as it has been matched."""

    x: Value
    axes: tuple[int, ...]
    centre: bool
    epsilon: float = 0

    def is_mean(self, value: Value) -> bool:
        mean = unshaped(value)
        return mean.op == ops.ReduceMean(self.axes) and mean.operands == (self.x,)

    def lines_up(self, statistic: Value) -> bool:
        """Whether it has one element for each line of `x`, and broadcasts along that line."""
        lines = tuple(1 if axis in self.axes else dim for axis, dim in enumerate(self.x.shape))
        return (1,) * (self.x.rank - statistic.rank) + statistic.shape == lines

    def is_deviation(self, value: Value) -> bool:
        if not self.centre:
            return value is self.x
        if not isinstance(value.op, ops.Sub):
            return False
        x, mean = value.operands
        return x is self.x and self.is_mean(mean) and self.lines_up(mean)

    def build(self, b: Builder, gain: Value | None) -> Value:
        normal = compose.normalize(b, self.x, self.axes, self.epsilon, self.centre)
        return b.add(ops.Mul(), normal, gain) if gain else normal


def _root_of_square(value: Value) -> Value | None:
    match value.op, value.operands:
        case ops.Mul(), (left, right) if left is right:
            return left
    return None


def _mean_square(value: Value) -> _Norm | None:
    mean = unshaped(value)
    if not isinstance(mean.op, ops.ReduceMean):
        return None
    (square,), axes = mean.operands, mean.op.axes
    if isinstance(square.op, ops.SquaredDifference):
        x, centre = square.operands
        norm = _Norm(x, axes, centre=True)
        return norm if norm.is_mean(centre) and norm.lines_up(centre) else None
    if not (deviation := _root_of_square(square)):
        return None
    if isinstance(deviation.op, ops.Sub):
        norm = _Norm(deviation.operands[0], axes, centre=True)
        if norm.is_deviation(deviation):
            return norm
    return _Norm(deviation, axes, centre=False)


def _variance(value: Value) -> _Norm | None:
    """A mean square, or the mean of squares less the squared mean, perhaps kept from below 0."""
    value = unshaped(value)
    if value.op == ops.Clip(low=0):
        value = unshaped(value.operands[0])
    if not isinstance(value.op, ops.Sub):
        return _mean_square(value)
    moment, mean = _mean_square(value.operands[0]), _root_of_square(unshaped(value.operands[1]))
    if moment and mean and not moment.centre and moment.is_mean(mean):
        return moment._replace(centre=True)
    return None


def _spread(value: Value, root: type[Operator]) -> _Norm | None:
    """Match `root(variance + epsilon)` over trailing axes."""
    source = unshaped(value)
    if not isinstance(source.op, root):
        return None
    for variance, addend in either_order(unshaped(source.operands[0]), ops.Add):
        epsilon = number(addend)
        if epsilon is not None and 0 <= epsilon < math.inf and (norm := _variance(variance)):
            trailing = tuple(range(norm.x.rank - len(norm.axes), norm.x.rank))
            if norm.axes and norm.axes == trailing and norm.lines_up(value):
                return norm._replace(epsilon=epsilon)
    return None


def _factor(value: Value) -> tuple[_Norm, Value | None] | None:
    """Match the reciprocal of the spread, perhaps already multiplied by a gain."""
    for reciprocal, gain in ((value, None), *either_order(value, ops.Mul)):
        if reciprocal and (norm := _spread(reciprocal, ops.Rsqrt)):
            return norm, gain
    return None


@rewrite(ops.Div)
def divided_deviation(b: Builder, node: Node) -> Value | None:
    deviation, spread = node.inputs
    norm = _spread(spread, ops.Sqrt) if is_float(spread) else None
    return norm.build(b, None) if norm and norm.is_deviation(deviation) else None


@rewrite(ops.Mul)
def scaled_deviation(b: Builder, node: Node) -> Value | None:
    if not is_float(node.output):
        return None
    for deviation, factor in either_order(node.output, ops.Mul):
        if found := _factor(factor):
            norm, gain = found
            if norm.is_deviation(deviation):
                return norm.build(b, gain)
    return None


@rewrite(ops.Add)
def scale_and_shift(b: Builder, node: Node) -> Value | None:
    """`x * factor + (bias - mean * factor)`, which is how TensorFlow writes it."""
    for scaled, shift in either_order(node.output, ops.Add):
        if not (is_float(shift) and isinstance(shift.op, ops.Sub)):
            continue
        bias, scaled_mean = shift.operands
        for x, factor in either_order(scaled, ops.Mul):
            if not (found := _factor(factor)):
                continue
            norm, gain = found
            if not norm.centre or x is not norm.x:
                continue
            for mean, same in either_order(scaled_mean, ops.Mul):
                if same is factor and norm.is_mean(mean) and norm.lines_up(mean):
                    return b.add(ops.Add(), norm.build(b, gain), bias)
    return None


@rewrite(ops.Mul, ops.Div)
def sum_as_mean(b: Builder, node: Node) -> Value | None:
    if not any(isinstance(unshaped(value).op, ops.ReduceSum) for value in node.inputs):
        return None
    affine = as_affine(node.output)
    if not affine or affine.scale.size != 1 or not affine.x.only_user:
        return None
    total = unshaped(affine.x)
    if not isinstance(total.op, ops.ReduceSum) or not total.only_user:
        return None
    count = product(permuted(total.operands[0].shape, total.op.axes))
    if not isinstance(count, int) or not math.isclose(affine.scale.item() * count, 1, rel_tol=1e-7):
        return None
    is_variance = is_square(total.operands[0].producer)
    if isinstance(node.op, ops.Mul) and not is_variance and sum_meets_edge(node.output):
        return None  # a mean divides, which rounds differently
    mean = b.add(ops.ReduceMean(total.op.axes), *total.operands)
    return compose.reshape_to(b, mean, node.output.shape)


RULES = (divided_deviation, scaled_deviation, scale_and_shift, sum_as_mean)
