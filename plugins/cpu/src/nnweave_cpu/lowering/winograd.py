"""Lowers Winograd's convolution, transforming and packing its filter."""

import numpy as np

from nnweave.ir.types import float32, float64
from nnweave_cpu.kernels.winograd import Winograd
from nnweave_cpu.lowering.arithmetic import choose_dot, real_weights
from nnweave_cpu.lowering.context import Context
from nnweave_cpu.lowering.fusion import Group
from nnweave_cpu.lowering.linear import activations
from nnweave_cpu.lowering.packing import tiled
from nnweave_cpu.lowering.private_ops import WinogradConv
from nnweave_cpu.views import Encoding


def lower_winograd(c: Context, group: Group) -> Winograd:
    node, dot = group.head, choose_dot(group.head, c.target.isa)
    (x, w, bias), op, lanes = node.inputs, node.op, c.target.isa.lanes
    assert isinstance(op, WinogradConv) and bias.data is not None
    image = activations(c, node, dot)
    if image.strides[3] != 1:
        image = c.dense_copy(x, image, image.encoding)
    blocking, (channels, _, _, depth) = op.blocking, w.type.static_shape
    # The integer transforms hold halves, one for each axis.
    shift = sum(t.size == 4 for t in (blocking.down, blocking.across)) if x.quant else 0
    matrix = np.kron(blocking.across.for_filter, blocking.down.for_filter) * 2**shift
    taps = real_weights(w).transpose(0, 2, 1, 3).reshape(channels, -1, depth)
    spread = matrix.astype(float64 if x.quant else float32) @ taps
    packed = tiled(spread.astype(dot.weight, copy=False)[None], lanes * blocking.vectors, dot.group)
    return Winograd(
        node.output.shape,
        image.access,
        depth,
        c.constant(packed).access,
        c.constant(np.pad(bias.data, (0, -channels % lanes))).access,
        dot,
        shift,
        lanes,
        blocking,
        c.epilogue(group, Encoding(dot.accumulator)),
    )
