"""Lowers Winograd's convolution, transforming and packing its filter."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from nnweave.compiler import Access, Encoding, Walk
from nnweave.compiler.lowering import Group, real_weights
from nnweave.ir import Array, float32, float64
from nnweave_cpu.kernels.rounded_winograd import RoundedWinograd
from nnweave_cpu.kernels.winograd import Winograd
from nnweave_cpu.kernels.winograd_check import DirectTile
from nnweave_cpu.lowering.arithmetic import choose_dot
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.linear import activations
from nnweave_cpu.lowering.packing import tiled
from nnweave_cpu.lowering.private_ops import WinogradConv
from nnweave_cpu.lowering.rounded_products import scaled_weights
from nnweave_cpu.lowering.rounding import crossed


def lower_winograd(c: CpuContext, group: Group) -> Winograd:
    node = group.head
    (x, w, bias), op = node.inputs, node.op
    assert isinstance(op, WinogradConv) and bias.data is not None
    dot, lanes = choose_dot(node, c.target.isa), c.target.isa.lanes
    image = activations(c, node, dot)
    if image.strides[3] != 1:
        image = c.dense_copy(x, image, image.encoding)

    down, across = op.blocking.down, op.blocking.across
    channels, _, _, depth = w.type.static_shape
    # An integer filter's transform holds halves, so it is doubled for each axis that has one.
    shift = (down.taps > 1) + (across.taps > 1) if x.quant else 0
    matrix = np.kron(across.for_filter, down.for_filter) * 2**shift
    taps = real_weights(w).transpose(0, 2, 1, 3).reshape(channels, -1, depth)
    by_point = (matrix.astype(float64 if x.quant else float32) @ taps).astype(
        dot.weight, copy=False
    )
    panel, epilogue = lanes * op.blocking.vectors, c.epilogue(group, Encoding(dot.accumulator))
    kind: Callable[..., Winograd] = Winograd
    if (scaled := op.blocking.scaled) and (rounded := scaled_weights(by_point, scaled)):
        dot, by_point = scaled, rounded.levels
        if dot.crosses:
            by_point, corrections = crossed(by_point, dot)

        def by_panel(array: Array) -> Access:
            return c.constant(tiled(array.reshape(1, *array.shape[:2], -1), panel, 1)).access

        kind = partial(
            RoundedWinograd,
            rounding=rounded.row_rounding(c, (Walk(depth, 1),)),
            column_scales=by_panel(rounded.scales),
            corrections=by_panel(corrections) if dot.crosses else None,
            filter=by_panel(taps.astype(float32, copy=False)) if dot.rounds else None,
        )
    packed = tiled(by_point[np.newaxis], panel, dot.group)
    return kind(
        space=node.output.shape,
        image=image.access,
        depth=depth,
        weights=c.constant(packed).access,
        bias=c.constant(np.pad(bias.data, (0, -channels % lanes))).access,
        dot=dot,
        shift=shift,
        lanes=lanes,
        blocking=op.blocking,
        epilogue=epilogue,
        direct=None if x.quant else _direct_tile(c, op, depth, has_taps=dot.rounds),
    )


def _direct_tile(c: CpuContext, op: WinogradConv, depth: int, has_taps: bool) -> DirectTile:
    down, across = op.blocking.down, op.blocking.across
    rows, columns = (
        transform.for_recovery[np.arange(taps) // stride]
        for transform, taps, stride in zip((down, across), op.window, op.strides, strict=True)
    )
    factors = np.kron(rows, columns).astype(float32)
    recovery = None if has_taps else c.constant(factors).access
    return DirectTile(down, across, op.window, op.strides, depth // math.prod(op.strides), recovery)
