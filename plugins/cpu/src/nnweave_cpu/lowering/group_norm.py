"""Normalises groups of channels where they lie, between channels-last layers."""

from nnweave import compose, ops
from nnweave.compiler import Encoding
from nnweave.compiler.kernels import ExpressionStep, FusedExpression, Kernel, Load, Result
from nnweave.compiler.lowering import Group
from nnweave.ir import (
    Builder,
    Node,
    Operator,
    Rule,
    TensorType,
    Value,
    float32,
    float64,
    operator,
    product,
    rewrite,
)
from nnweave_cpu.kernels.moments import Moments
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.long_reductions import MIN_ELEMENTS, PARTS
from nnweave_cpu.lowering.reductions import store_results_in_order

MIN_CHANNELS = 8


@operator
class ChannelMoments(Operator):
    """For `parts` shares of `[batch, pixels, channels]`, the sums and the sums of squares."""

    folds = False
    parts: int

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(float64, (x.shape[0], self.parts, 2, x.shape[2]))


@operator
class ChannelsLast(Operator):
    """Its channels-first input. What is computed from it is stored with the channels last."""

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return x


def group_norm_rule(c: CpuContext) -> Rule:
    @rewrite(ops.Normalize)
    def normalize_in_place(b: Builder, node: Node) -> Value | None:
        (lines,), op = node.inputs, node.op_as(ops.Normalize)
        if not (op.centre and lines.rank == 3 and isinstance(lines.op, ops.Reshape)):
            return None
        (x,), (batch, groups, _) = lines.operands, lines.shape
        if x.rank < 3 or x.op != ops.Transpose((0, x.rank - 1, *range(1, x.rank - 1))):
            return None
        channels = x.shape[1]
        if not (isinstance(channels, int) and isinstance(groups, int) and 0 < groups < channels):
            return None
        is_whole = x.shape[0] == batch and channels % groups == 0 and channels >= MIN_CHANNELS
        if not (is_whole and c.estimate(x.type.size) >= MIN_ELEMENTS):
            return None
        mean, scale = _statistics(b, x, groups, op.epsilon)
        y = b.add(ops.Mul(), b.add(ops.Sub(), b.add(ChannelsLast(), x), mean), scale)
        return compose.reshape_to(b, y, lines.shape)

    return normalize_in_place


@rewrite(ops.Reshape)
def drop_round_trip(b: Builder, node: Node) -> Value | None:
    """The rule above leaves one, which would keep the following steps out of its kernel."""
    (x,) = node.inputs
    is_back = isinstance(x.op, ops.Reshape) and x.operands[0].shape == node.output.shape
    return x.operands[0] if is_back else None


def _statistics(b: Builder, x: Value, groups: int, epsilon: float) -> list[Value]:
    """Each channel's mean and inverse deviation. Float64 has digits to spare for cancelling."""
    batch, channels, *sizes = x.shape
    pixels, width = product(sizes), channels // groups
    image = compose.reshape_to(b, x.operands[0], (batch, pixels, channels))
    parts = compose.reshape_to(
        b, b.add(ChannelMoments(PARTS), image), (batch, PARTS, 2, groups, width)
    )
    count = compose.cast(b, b.from_dims(pixels * width), float64)
    moments = b.add(ops.Div(), b.add(ops.ReduceSum((1, 4)), parts), count)
    spread = b.add(ops.Broadcast((batch, 1, 2, groups, width)), moments)
    mean, square = (compose.narrow(b, spread, 2, power, 1) for power in (0, 1))
    variance = b.add(ops.Clip(low=0), b.add(ops.Sub(), square, b.add(ops.Mul(), mean, mean)))
    scale = b.add(ops.Rsqrt(), compose.apply(b, ops.Add(), variance, epsilon))
    shape = (batch, channels, *[1] * len(sizes))
    return [compose.reshape_to(b, compose.cast(b, y, float32), shape) for y in (mean, scale)]


def lower_moments(c: CpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op_as(ChannelMoments)
    source, target = c.view_of(x), c.destination(group.head.output)
    if source.strides[-1] != 1:
        source = c.dense_copy(x, source, source.encoding)
    return Moments(x.shape, source.access, target.access, op.parts, 2 * c.target.isa.lanes)


def lower_channels_last(c: CpuContext, group: Group) -> Kernel:
    (x,) = group.head.inputs
    store_results_in_order(c, group, (0, *range(2, x.rank), 1))
    load = ExpressionStep(Load(), x.dtype, access=c.view_of(x).access)
    steps = c.epilogue(group, Encoding(x.dtype)).steps
    expression = FusedExpression(tuple(load if s.action == Result() else s for s in steps))
    return c.expression_kernel(x.shape, expression)
