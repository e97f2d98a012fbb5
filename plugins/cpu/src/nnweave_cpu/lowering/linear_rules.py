"""Brings every convolution and matrix product into one of the few forms that have kernels."""

from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, Node, Quantization, Value, rewrite
from nnweave.ir.dims import ceil_div, maximum
from nnweave.ops.window import NO_PADS


def is_depthwise(node: Node) -> bool:
    """Whether each output channel is one input channel under a constant filter."""
    if not isinstance(node.op, ops.Conv2D):
        return False
    w = node.inputs[1]
    return w.data is not None and w.shape[3] == 1 and w.shape[0] == node.op.groups


def _zeros_like(b: Builder, bias: Value) -> Value:
    return b.constant(np.zeros(bias.type.static_shape, bias.dtype))


@rewrite(ops.Conv2D, ops.FullyConnected)
def add_computed_bias(b: Builder, node: Node) -> Value | None:
    x, w, bias = node.inputs
    if bias.data is not None or node.output.quant or not bias.type.is_static:
        return None
    return b.add(ops.Add(), b.add(node.op, x, w, _zeros_like(b, bias)), bias)


@rewrite(ops.FullyConnected)
def multiply_by_computed_weights(b: Builder, node: Node) -> Value | None:
    x, w, bias = node.inputs
    if w.data is not None or node.output.quant:
        return None
    return b.add(ops.Add(), compose.matmul(b, x, compose.transpose(b, w, (1, 0))), bias)


@rewrite(ops.Conv2D)
def repeat_channels(b: Builder, node: Node) -> Value | None:
    """A depth multiplier becomes a plain depthwise convolution of repeated channels."""
    (x, w, bias), op = node.inputs, node.op
    assert isinstance(op, ops.Conv2D)
    channels, *_, depth = w.type.static_shape
    if w.data is None or depth != 1 or op.groups in (1, channels):
        return None
    column = compose.unsqueeze(b, x, [4])
    repeated = b.add(ops.Broadcast((*x.shape, channels // op.groups)), column)
    x = compose.reshape_to(b, repeated, (*x.shape[:3], channels))
    return b.add(replace(op, groups=channels), x, w, bias)


@rewrite(ops.Conv2D)
def pad_first(b: Builder, node: Node) -> Value | None:
    """With its border in memory, a dense convolution needs no code for edges."""
    (x, w, bias), op = node.inputs, node.op
    assert isinstance(op, ops.Conv2D)
    if op.pads == NO_PADS or is_depthwise(node):
        return None
    padded = compose.pad(b, x, ((0, 0), *op.pads, (0, 0)))
    return b.add(replace(op, pads=NO_PADS), padded, w, bias)


def _by_phase(op: ops.ConvTranspose2D, w: Value) -> Array:
    """The filter as `[row phase, column phase, channel, row tap, column tap, depth]`."""
    assert w.data is not None
    channels, *window, depth = w.data.shape
    reach = [(taps - 1) * step + 1 for taps, step in zip(window, op.dilations, strict=True)]
    rows, columns = (ceil_div(n, stride) for n, stride in zip(reach, op.strides, strict=True))
    spread = np.zeros((channels, rows * op.strides[0], columns * op.strides[1], depth), w.dtype)
    if w.quant:
        spread[...] = w.quant.arrays(4)[1]
    spread[:, : reach[0] : op.dilations[0], : reach[1] : op.dilations[1]] = w.data
    phases = spread.reshape(channels, rows, op.strides[0], columns, op.strides[1], depth)
    return phases[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)


@rewrite(ops.ConvTranspose2D)
def convolve_by_phase(b: Builder, node: Node) -> Value:
    """Output pixels at one offset within the stride are an ordinary convolution of the input."""
    (x, w, bias), op, y = node.inputs, node.op, node.output
    assert isinstance(op, ops.ConvTranspose2D) and bias.data is not None
    phases = _by_phase(op, w)
    down, across, channels, *window, depth = phases.shape
    by_phase = np.arange(down * across * channels).reshape(down * across, op.groups, -1)
    order = by_phase.transpose(1, 0, 2).ravel()  # each group's channels must stay together
    quant = w.quant
    if quant and quant.axis is not None:
        scales, zeros = (np.take(part, order, mode="wrap") for part in quant.arrays(4))
        quant = Quantization.of(scales, zeros, axis=0)
    # Enough pixels for the result to start at or before the crop and to reach its end.
    pads, starts = [], []
    for axis, (stride, taps) in enumerate(zip(op.strides, window, strict=True)):
        crop = op.pads[axis][0]
        early = maximum(-(crop // stride), 0)
        blocks = ceil_div(crop + y.shape[1 + axis], stride)
        pads.append((taps - 1 + early, maximum(blocks - x.shape[1 + axis], 0)))
        starts.append(crop + early * stride)
    blocked = b.add(
        ops.Conv2D(pads=tuple(pads), groups=op.groups, quant=op.quant, dtype=op.dtype),
        x,
        b.constant(phases.reshape(-1, *window, depth)[order], quant=quant),
        b.constant(np.take(bias.data, order, mode="wrap")),
    )
    batch, height, width, _ = blocked.shape
    apart = (batch, height, width, op.groups, down, across, channels // op.groups)
    pixels = compose.transpose(b, compose.reshape_to(b, blocked, apart), (0, 1, 4, 2, 5, 3, 6))
    image = compose.reshape_to(b, pixels, (batch, height * down, width * across, channels))
    return compose.cut(b, image, {1 + a: (starts[a], y.shape[1 + a], 1) for a in (0, 1)})


RULES = (
    add_computed_bias,
    multiply_by_computed_weights,
    repeat_channels,
    convolve_by_phase,
)
