"""What convolutions, products and sums need to know of their numbers, on any target."""

import math
from collections.abc import Iterable

import numpy as np

from nnweave import ops
from nnweave.integer import magnitude
from nnweave.ir import Array, Dim, DType, Node, Value, float32, int16, int32, int64

EXACT_IN_FLOAT32 = 2**24
MAX_SPREAD = 32
"""How many times larger zeros may make a filter."""


def sum_dtype(bound: Dim) -> DType:
    """The fastest type that adds whole numbers exactly while their magnitudes total `bound`."""
    if not isinstance(bound, int) or bound >= 2**31:
        return int64
    return float32 if bound <= EXACT_IN_FLOAT32 else int32


def real_weights(w: Value, channels: int | None = None) -> Array:
    """Constant weights less their zero points, for all output channels or the first few."""
    assert w.data is not None
    if not w.quant or not any(w.quant.zero_points):
        return w.data[:channels]
    wide = int16 if w.dtype.itemsize == 1 else int32
    zeros = w.quant.arrays(w.rank)[1].astype(wide)
    return np.asarray(w.data[:channels].astype(wide) - zeros[:channels])


def greatest_sum(node: Node) -> int:
    """A bound on every partial sum of an integer operator with constant weights and bias."""
    x, w, bias = node.inputs
    assert bias.data is not None
    sizes = np.abs(real_weights(w).reshape(len(bias.data), -1), dtype=int32).sum(1, int64)
    return int((np.abs(bias.data.astype(float)) + sizes * magnitude(x.type)).max())


def exact_dtype(values: Array, choices: Iterable[DType]) -> DType:
    """The first of the choices that holds all the values exactly, or else their own type."""
    with np.errstate(all="ignore"):
        for dtype in choices:
            # Most weights fail on their first few, which saves a pass over all.
            if all((part.astype(dtype) == part).all() for part in (values.flat[:64], values)):
                return dtype
    return values.dtype


def weights_objection(node: Node) -> str | None:
    """A `check` for operators with weights and a bias, which the rules here can bring into form."""
    _, w, bias = node.inputs
    if not w.type.is_static and not isinstance(node.op, ops.FullyConnected):
        return "needs a filter of fixed size"
    if not bias.type.is_static or 0 in w.shape:
        return "needs a fixed, nonzero number of channels"
    if w.data is None and w.quant:
        return "needs quantized weights to be constant"
    if isinstance(node.op, ops.ConvTranspose2D) and (w.data is None or bias.data is None):
        return "needs the filter and bias of a transposed convolution to be constant"
    if isinstance(node.op, ops.ConvTranspose2D) and _spread(node.op, w) > MAX_SPREAD:
        return "would fill a transposed convolution's filter with too many zeros"
    return None


def _spread(op: ops.ConvTranspose2D, w: Value) -> float:
    """How many times larger the filter is once its dilation and strides are spelled out."""
    axes = zip(w.type.static_shape[1:3], op.dilations, op.strides, strict=True)
    return math.prod(((taps - 1) * step + stride) / taps for taps, step, stride in axes)
