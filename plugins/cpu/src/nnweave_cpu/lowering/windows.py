"""Lowers depthwise convolutions and pools to `Window`, or to `PlanePool` for planar images."""

from dataclasses import replace
from functools import partial

import numpy as np

from nnweave import ops
from nnweave.compiler import Access, Encoding, Local, View, permuted
from nnweave.compiler.kernels import Fold, FusedExpression
from nnweave.compiler.lowering import (
    Group,
    greatest_sum,
    pool_fold,
    real_weights,
    sum_dtype,
)
from nnweave.compiler.rules import SumPool2D
from nnweave.ir import Dim, Value, ceil_div, float32, maximum
from nnweave_cpu.kernels.planes import PlanePool
from nnweave_cpu.kernels.tile import CHAINS
from nnweave_cpu.kernels.window import MAX_HELD_TAPS, SLICE_VECTORS, Slide, Window
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.reductions import store_results_in_order

MAX_PIXELS = 12
DYNAMIC_PIXELS = 8
TEMPORARIES = 2
"""Registers that a tile needs beside its sums and weights."""
MIN_SLICED_CYCLES = 10_000
"""A signal is one row, so threads share its channels if it is this much work."""
MAX_PLANAR_TAPS = 16
MAX_PLANAR_STRIDE = 4
_PLANAR = (0, 3, 1, 2)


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


def lower_pool(c: CpuContext, group: Group) -> Window | PlanePool:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.MaxPool2D | SumPool2D)
    by_planes = _suits_planes(c, group)
    if by_planes:
        store_results_in_order(c, group, _PLANAR)
    image = c.view_of(x) if by_planes else _image(c, x)
    fold, epilogue = pool_fold(c, group, image)
    if not by_planes:
        return _window(c, group, image, op.window, fold, epilogue)
    down, across = _slides(op, image, op.window)
    space, lanes = permuted(group.head.output.shape, _PLANAR), c.target.isa.lanes
    reach = (space[3] + lanes) * across.stride + across.span(1)
    pitch = ceil_div(maximum(reach, across.pad + across.size + lanes), lanes) * lanes
    planes = image.transposed(_PLANAR).access
    epilogue = epilogue.rearranged(partial(permuted, order=_PLANAR))
    return PlanePool(
        space, planes, fold, down, across, op.pads[0] != (0, 0), pitch, lanes, epilogue
    )


def _suits_planes(c: CpuContext, group: Group) -> bool:
    """Whether the image's rows are dense, and neither it nor the result is in a pipeline's ring."""
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.MaxPool2D | SumPool2D)
    image, homes = c.view_of(x), map(c.buffers.homes.get, group.results)
    return (
        x.dtype == float32
        and image.strides[2] == 1
        and 0 not in x.shape
        and c.estimate(x.shape[2]) > c.target.isa.lanes // 2
        and max(*op.window, *op.dilations) <= MAX_PLANAR_TAPS
        and op.strides[1] <= MAX_PLANAR_STRIDE
        and not any(view and isinstance(view.address, Local) for view in (image, *homes))
    )


def _slides(op: ops.Windowed, image: View, window: tuple[int, ...]) -> list[Slide]:
    return [
        Slide(image.shape[1 + a], window[a], op.strides[a], op.dilations[a], op.pads[a][0])
        for a in (0, 1)
    ]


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
    op, isa, space = group.head.op_as(ops.Windowed), c.target.isa, group.head.output.shape
    down, across = _slides(op, image, window)
    if across.taps <= MAX_HELD_TAPS:
        spare_registers = isa.registers - TEMPORARIES - (across.taps if weights else 0)
        most = MAX_PIXELS + 2 * (across.taps > 5)  # a long filter reads fewer columns twice
        pixels = _tile_width(space[2], most=min(max(spare_registers, 2), most))
    else:
        pixels = _tile_width(space[2], most=CHAINS)
    lanes = isa.lanes_of(fold.dtype)
    kernel = Window(space, image.access, weights, fold, down, across, lanes, pixels, epilogue)
    if (
        space[1] == 1
        and isinstance(space[3], int)
        and c.estimate(kernel.cycles) > MIN_SLICED_CYCLES
    ):
        return replace(kernel, slices=ceil_div(space[3], SLICE_VECTORS * lanes))
    return kernel


def _tile_width(width: Dim, most: int) -> int:
    """As wide as registers allow, but dividing a known width evenly."""
    if not isinstance(width, int):
        return min(most, DYNAMIC_PIXELS)
    width = max(width, 1)
    narrowest = most * 2 // 3
    exact = [pixels for pixels in range(narrowest, most + 1) if width % pixels == 0]
    return max(exact, default=ceil_div(width, ceil_div(width, most)))
