"""Lowers depthwise convolutions and pools to `Window`."""

import numpy as np

from nnweave import ops
from nnweave.compiler import Access, Encoding, View
from nnweave.compiler.kernels import Fold, FusedExpression
from nnweave.compiler.lowering import (
    Group,
    greatest_sum,
    pool_fold,
    real_weights,
    sum_dtype,
)
from nnweave.compiler.rules import SumPool2D
from nnweave.ir import DType, Node, float32
from nnweave_opencl.kernels.window import Slide, Window
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.vectors import lanes_for


def weighted_sum_dtype(node: Node) -> DType:
    """A GPU multiplies floats faster than integers, so it takes them where they are exact."""
    is_exact = node.inputs[0].quant and sum_dtype(greatest_sum(node)) == float32
    return float32 if is_exact else node.output.dtype


def slides_of(op: ops.Windowed, image: View, window: tuple[int, ...]) -> tuple[Slide, Slide]:
    down, across = (
        Slide(size, taps, stride, dilation, pads[0], is_padded=pads != (0, 0))
        for size, taps, stride, dilation, pads in zip(
            image.shape[1:3], window, op.strides, op.dilations, op.pads, strict=True
        )
    )
    return down, across


def lower_depthwise(c: GpuContext, group: Group) -> Window:
    x, w, bias = group.head.inputs
    assert bias.data is not None
    image, dtype = c.view_of(x), weighted_sum_dtype(group.head)
    by_tap = np.vstack([bias.data, real_weights(w).reshape(len(bias.data), -1).T])
    weights = c.constant(by_tap.astype(dtype)).access
    fold, epilogue = Fold("sum", dtype, image.encoding.zero), c.epilogue(group, Encoding(dtype))
    return _window(c, group, w.type.static_shape[1:3], fold, epilogue, weights)


def lower_pool(c: GpuContext, group: Group) -> Window:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.MaxPool2D | SumPool2D)
    return _window(c, group, op.window, *pool_fold(c, group, c.view_of(x)))


def _window(
    c: GpuContext,
    group: Group,
    window: tuple[int, ...],
    fold: Fold,
    epilogue: FusedExpression,
    weights: Access | None = None,
) -> Window:
    op, space, image = (
        group.head.op_as(ops.Windowed),
        group.head.output.shape,
        c.view_of(group.head.inputs[0]),
    )
    lanes = lanes_for(space[3], epilogue, image.access) if image.strides[3] == 1 else 1
    return Window(space, image.access, weights, fold, slides_of(op, image, window), lanes, epilogue)
