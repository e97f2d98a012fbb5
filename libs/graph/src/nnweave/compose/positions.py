"""Operators that work out each element from its position."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from nnweave import integer, ops
from nnweave.compose.arithmetic import apply, full
from nnweave.compose.shapes import axis_index, expand, reshape_to
from nnweave.compose.slicing import pad
from nnweave.ir import Builder, Dim, Shape, Value, require
from nnweave.ir.types import bool_, int64


def along(b: Builder, x: Value, axis: int, rank: int) -> Value:
    """A vector or scalar, shaped to broadcast along one axis of a tensor of `rank`."""
    require(x.rank <= 1, f"{x} must be a vector")
    return reshape_to(b, x, (x.type.size, *[1] * (rank - 1 - axis)))


def indices_along(b: Builder, shape: Shape, axis: int, dtype: DTypeLike = int64) -> Value:
    """Each element's index along `axis`, shaped to broadcast over `shape`."""
    ramp = b.add(ops.Iota(shape[axis], np.dtype(dtype)))
    return along(b, ramp, axis % len(shape), len(shape))


def reverse_sequence(
    b: Builder, x: Value, lengths: Value, time_axis: int, batch_axis: int
) -> Value:
    """Reverse the first `lengths[i]` steps of each sequence `i`, and keep the rest."""
    time, batch = axis_index(time_axis, x.rank), axis_index(batch_axis, x.rank)
    require(time != batch, f"axis {time} cannot be both the sequence's and the batch's")
    require(lengths.dtype.kind == "i", f"the lengths must be integers, but are {lengths}")
    steps = indices_along(b, x.shape, time, lengths.dtype)
    ends = along(b, lengths, batch, x.rank)
    mirrored = b.add(ops.Sub(), apply(b, ops.Sub(), ends, 1), steps)
    sources = b.add(ops.Where(), b.add(ops.Less(), steps, ends), mirrored, steps)
    return b.add(ops.GatherElements(time), x, expand(b, sources, x.shape))


def pad_with(b: Builder, x: Value, pads: Sequence[tuple[Dim, Dim]], fill: Value) -> Value:
    """Pad with a tensor of one element, which need not be constant."""
    require(
        fill.type.size == 1 and fill.dtype == x.dtype,
        f"{x} cannot be padded with {fill}",
    )
    if isinstance(fill.op, ops.Dequantize) and (stored := fill.operands[0]).data is not None:
        fill = b.constant(integer.dequantize(stored.data, stored.type))  # as in QDQ models
    if fill.data is not None:
        return pad(b, x, pads, value=fill.data.item())
    padded = pad(b, x, pads)
    plane = [1 if pair == (0, 0) else dim for dim, pair in zip(x.shape, pads, strict=True)]
    inside = pad(b, full(b, plane, True, bool_), pads)
    return b.add(ops.Where(), inside, padded, reshape_to(b, fill, ()))
