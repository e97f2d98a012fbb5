"""Lowers depthwise convolutions and pools to `Window`."""

import numpy as np

from nnweave import ops
from nnweave.compiler import Access, Encoding, View
from nnweave.compiler.kernels import Fold, FusedExpression
from nnweave.compiler.lowering import (
    Group,
    extreme_fold,
    greatest_sum,
    real_weights,
    sum_dtype,
    sum_fold,
)
from nnweave.compiler.rules import SumPool2D
from nnweave.ir import Dim, Value, ceil_div
from nnweave_cpu.kernels.tile import CHAINS
from nnweave_cpu.kernels.window import MAX_HELD_TAPS, Slide, Window
from nnweave_cpu.lowering.context import CpuContext

MAX_PIXELS = 12
DYNAMIC_PIXELS = 8
TEMPORARIES = 2
"""Registers that a tile needs beside its sums and weights."""


def lower_depthwise(c: CpuContext, group: Group) -> Window:
    x, w, bias = group.head.inputs
    assert bias.data is not None
    image = _image(c, x)
    channels, height, width, _ = w.type.static_shape
    by_channel = np.column_stack([bias.data, real_weights(w).reshape(channels, -1)])
    dtype = sum_dtype(greatest_sum(group.head)) if x.quant else x.dtype
    lanes = c.target.isa.lanes_of(dtype)
    padded = np.pad(by_channel.astype(dtype), ((0, -channels % lanes), (0, 0)))
    weights = c.constant(padded.reshape(-1, lanes, 1 + height * width).transpose(0, 2, 1))
    fold = Fold("sum", dtype, image.encoding.zero)
    epilogue = c.epilogue(group, Encoding(dtype))
    return _window(c, group, image, (height, width), fold, epilogue, weights.access)


def lower_pool(c: CpuContext, group: Group) -> Window:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.MaxPool2D | SumPool2D)
    image = _image(c, x)
    if isinstance(op, SumPool2D):
        fold, epilogue = sum_fold(c, group, image, op.window[0] * op.window[1])
    else:
        fold, epilogue = extreme_fold(c, group, image, "max")
    return _window(c, group, image, op.window, fold, epilogue)


def _image(c: CpuContext, x: Value) -> View:
    view = c.view_of(x)
    return view if view.has_dense_rows else c.dense_copy(x, view, view.encoding)


def _window(
    c: CpuContext,
    group: Group,
    image: View,
    window: tuple[int, ...],
    fold: Fold,
    epilogue: FusedExpression,
    weights: Access | None = None,
) -> Window:
    op, isa, space = group.head.op, c.target.isa, group.head.output.shape
    assert isinstance(op, ops.Windowed)
    down, across = (
        Slide(image.shape[1 + a], window[a], op.strides[a], op.dilations[a], op.pads[a][0])
        for a in (0, 1)
    )
    if across.taps <= MAX_HELD_TAPS:
        spare_registers = isa.registers - TEMPORARIES - (across.taps if weights else 0)
        pixels = _tile_width(space[2], most=min(max(spare_registers, 2), MAX_PIXELS))
    else:
        pixels = _tile_width(space[2], most=CHAINS)
    lanes = isa.lanes_of(fold.dtype)
    return Window(space, image.access, weights, fold, down, across, lanes, pixels, epilogue)


def _tile_width(width: Dim, most: int) -> int:
    """As wide as registers allow, but dividing a known width evenly."""
    if not isinstance(width, int):
        return min(most, DYNAMIC_PIXELS)
    width = max(width, 1)
    narrowest = most * 2 // 3
    exact = [pixels for pixels in range(narrowest, most + 1) if width % pixels == 0]
    return max(exact, default=ceil_div(width, ceil_div(width, most)))
