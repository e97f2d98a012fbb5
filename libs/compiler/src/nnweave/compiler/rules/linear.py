"""Brings every convolution and matrix product into one of the few forms that have kernels."""

from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.composites import PackedFullyConnected
from nnweave.ir import Builder, Node, Value, rewrite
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


@rewrite(PackedFullyConnected)
def add_packed_bias(b: Builder, node: Node) -> Value | None:
    """Leaves a bias of zeros, which the kernel can ignore."""
    x, bias, *stored = node.inputs
    if bias.data is not None and not np.count_nonzero(bias.data):
        return None
    y = b.add(node.op, x, _zeros_like(b, bias), *stored)
    return b.add(ops.Add(), y, bias)


@rewrite(ops.FullyConnected)
def multiply_by_computed_weights(b: Builder, node: Node) -> Value | None:
    x, w, bias = node.inputs
    if w.data is not None or node.output.quant:
        return None
    return b.add(ops.Add(), compose.matmul(b, x, compose.transpose(b, w, (1, 0))), bias)


@rewrite(ops.Conv2D)
def repeat_channels(b: Builder, node: Node) -> Value | None:
    """A depth multiplier becomes a plain depthwise convolution of repeated channels."""
    (x, w, bias), op = node.inputs, node.op_as(ops.Conv2D)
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
    (x, w, bias), op = node.inputs, node.op_as(ops.Conv2D)
    if op.pads == NO_PADS or is_depthwise(node):
        return None
    padded = compose.pad(b, x, ((0, 0), *op.pads, (0, 0)))
    return b.add(replace(op, pads=NO_PADS), padded, w, bias)
