"""Normalisations."""

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ModelError
from nnweave.ir import Dim, Value, product, require
from nnweave_onnx.context import Converter, NodeContext, Results, require_rank, require_rank_within
from nnweave_onnx.elements import Tensor, held_as
from nnweave_onnx.operators.quantization import dequantize
from nnweave_onnx.operators.reductions import Axes, average, norm

_EPSILON = 1e-5
_FUSED_EPSILON = 1e-12
"""The default of ONNX Runtime's own operators."""


def _moments(c: NodeContext, x: Value, axes: Axes, centre: bool = True) -> tuple[Value, Value]:
    """The centre, which is the mean or else zero, and the mean square about it."""
    if not centre:
        square = average(c, c.mul(x, x), axes)
        return compose.full(c.b, square.shape, 0, square.dtype), square
    mean = average(c, x, axes)
    offsets = c.sub(x, mean)
    return mean, average(c, c.mul(offsets, offsets), axes)


def _per_channel(c: NodeContext, x: Value, parameter: Value) -> Value:
    """A parameter of `[channels, ...]`, to broadcast over channels-first `x`."""
    padded = c.reshape(parameter, *parameter.shape, *[1] * (x.rank - 1 - parameter.rank))
    return c.cast(padded, x.dtype)


def _scale_and_shift(c: NodeContext, x: Value, gain: Value, bias: Value) -> Value:
    return c.add(c.mul(x, _per_channel(c, x, gain)), _per_channel(c, x, bias))


def batch_norm(
    c: NodeContext, x: Value, gain: Value, bias: Value, mean: Value, variance: Value
) -> Results:
    c.ignore("spatial")  # the parameters' shapes say the same
    momentum = c.real("momentum", 0.9)
    running = []
    if c.flag("training_mode"):
        batch = [c.reshape(m, -1) for m in _moments(c, x, (0, *range(2, x.rank)))]
        running = [
            c.add(c.mul(old, momentum), c.mul(c.cast(new, old.dtype), 1 - momentum))
            for old, new in zip((mean, variance), batch, strict=True)
        ]
        mean, variance = batch
    gain, bias, mean, variance = (c.cast(p, x.dtype) for p in (gain, bias, mean, variance))
    factor = c.div(gain, c.apply(ops.Sqrt(), c.add(variance, c.real("epsilon", _EPSILON))))
    return [_scale_and_shift(c, x, factor, c.sub(bias, c.mul(mean, factor))), *running]


def _by_groups(c: NodeContext, x: Value, groups: Dim) -> Value:
    """Normalised, as `[batch, groups, rest]`."""
    lines = c.reshape(x, x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:]))
    return c.apply(ops.Normalize(c.real("epsilon", _EPSILON)), lines)


def instance_norm(c: NodeContext, x: Value, gain: Value, bias: Value) -> Value:
    require_rank_within(x, "the input", least=2)
    return _scale_and_shift(c, c.reshape(_by_groups(c, x, x.shape[1]), *x.shape), gain, bias)


def group_norm(c: NodeContext, x: Value, gain: Value, bias: Value) -> Value:
    require_rank_within(x, "the input", least=2)
    c.ignore("stash_type")
    groups = c.integer("num_groups")
    require(groups > 0, f"num_groups must be positive, but is {groups}")
    lines = _by_groups(c, x, groups)
    if c.opset < 21:  # the parameters were for each group
        return c.reshape(_scale_and_shift(c, lines, gain, bias), *x.shape)
    return _scale_and_shift(c, c.reshape(lines, *x.shape), gain, bias)


def normalized(
    c: NodeContext, x: Value, gain: Value, bias: Value | None, epsilon: float, centre: bool = True
) -> list[Value | Tensor | None]:
    """Layer or RMS normalisation, with the mean and inverse deviation if the node names more."""
    stash = c.element_attribute("stash_type", "float32")  # never computed in less than float32
    axes = tuple(range(c.axis(x, -1), x.rank))
    epsilon = c.real("epsilon", epsilon)
    unit = c.cast(compose.normalize(c.b, x, axes, epsilon, centre), gain.dtype)
    y = c.add_optional(c.mul(unit, gain), bias)
    if not (c.wants(1) or c.wants(2)):
        return [y, None, None]
    mean, variance = _moments(c, x, axes, centre)
    statistics = mean, c.apply(ops.Rsqrt(), c.add(variance, epsilon))
    return [y, *(Tensor(c.cast(value, held_as(stash)), stash) for value in statistics)]


def rms_norm(c: NodeContext, x: Value, gain: Value) -> Results:
    y, _, inverse_deviation = normalized(c, x, gain, None, _EPSILON, centre=False)
    return y, inverse_deviation


def skip_layer_norm(
    c: NodeContext,
    x: Value,
    skip: Value,
    gain: Value,
    beta: Value | None = None,
    bias: Value | None = None,
) -> Results:
    total = c.add(c.add_optional(x, bias), skip)
    return [*normalized(c, total, gain, beta, _FUSED_EPSILON), total]


def skip_rms_norm(
    c: NodeContext, x: Value, skip: Value, gain: Value, bias: Value | None = None
) -> Results:
    total = c.add(c.add_optional(x, bias), skip)
    return [*normalized(c, total, gain, None, _FUSED_EPSILON, centre=False), total]


def embed_layer_norm(
    c: NodeContext,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gain: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> Results:
    require_rank(tokens, 2, "input_ids")
    c.ignore("mask_index_type")  # ONNX Runtime gives the lengths whatever it says
    positions = positions or c.positions(tokens.shape, 1)
    total = c.apply(ops.Gather(0), token_table, tokens)
    total = c.add(total, c.apply(ops.Gather(0), position_table, positions))
    if segments is not None and segment_table is not None:
        total = c.add(total, c.apply(ops.Gather(0), segment_table, segments))
    lengths = compose.full(c.b, tokens.shape[:1], 0, np.int32)
    if mask is not None:
        ones = c.cast(c.apply(ops.Equal(), mask, 1), np.int32)
        lengths = compose.reduce(c.b, ops.ReduceSum, ones, [1], keepdims=False)
    return normalized(c, total, gain, beta, _FUSED_EPSILON)[0], lengths, total


def quantized_embed_layer_norm(c: NodeContext, tokens: Value, *inputs: Value | None) -> Results:
    """After the segments come five tables, the mask, and the tables' scales and zero points."""
    require(len(inputs) == 17, f"it takes 18 inputs, not {1 + len(inputs)}")
    segments = inputs[0]
    tables = inputs[1:6]
    mask = inputs[6]
    token_table, position_table, segment_table, gain, beta = (
        table and scale and dequantize(c, table, scale, zero)
        for table, scale, zero in zip(tables, inputs[7:12], inputs[12:], strict=True)
    )
    if not (token_table and position_table and gain and beta):
        raise ModelError("only the segments' table and scale may be left out")
    return embed_layer_norm(
        c, tokens, segments, token_table, position_table, segment_table, gain, beta, mask
    )


def lp_normalize(c: NodeContext, x: Value) -> Value:
    length = norm(c, x, (c.axis(x, -1),), c.integer("p", 2))
    return c.where(c.apply(ops.Equal(), length, 0), 0, c.div(x, length))


def local_response_norm(c: NodeContext, x: Value) -> Value:
    require_rank_within(x, "the image", least=2)
    size = c.integer("size")
    damped = compose.local_response_norm(
        c.b,
        compose.channels_last(c.b, x),
        ((size - 1) // 2, size // 2),
        alpha=c.real("alpha", 1e-4),
        beta=c.real("beta", 0.75),
        bias=c.real("bias", 1.0),
    )
    return compose.channels_first(c.b, damped)


OPERATORS: dict[str, Converter] = {
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": instance_norm,
    "LayerNormalization": lambda c, x, gain, bias=None: normalized(c, x, gain, bias, _EPSILON),
    "LpNormalization": lp_normalize,
    "LRN": local_response_norm,
    "RMSNormalization": rms_norm,
    "SimplifiedLayerNormalization": rms_norm,
    "com.microsoft.EmbedLayerNormalization": embed_layer_norm,
    "com.microsoft.QEmbedLayerNormalization": quantized_embed_layer_norm,
    "com.microsoft.SkipLayerNormalization": skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": skip_rms_norm,
}
