"""Turns a transposed convolution into ordinary ones.

The output pixels at one offset within the stride, a *phase*, are a convolution of the input.
"""

import itertools

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, Dim, Node, Quantization, Value, rewrite
from nnweave.ir.dims import ceil_div, maximum
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class _Run:
    """Neighbouring phases along one axis that use the same taps, and so share a convolution."""

    phases: range
    taps: range
    pads: tuple[Dim, Dim]
    size: Dim
    """Pixels in each phase."""


@rewrite(ops.ConvTranspose2D)
def convolve_by_phase(b: Builder, node: Node) -> Value:
    (x, w, _), op, y = node.inputs, node.op, node.output
    assert isinstance(op, ops.ConvTranspose2D) and w.data is not None
    filters = _by_phase(op, w.data, w.quant.arrays(4)[1] if w.quant else 0)
    # Zeros in place of missing taps would turn an infinity into NaN, but do integers no harm.
    is_used = _by_phase(op, np.ones((1, *w.data.shape[1:3], 1), bool), bool(x.quant))
    runs, starts = [], []
    for axis, stride in enumerate(op.strides):
        # Enough pixels for the result to start at or before the crop and to reach its end.
        crop, old = op.pads[axis][0], x.shape[1 + axis]
        early = maximum(-(crop // stride), 0)
        late = maximum(ceil_div(crop + y.shape[1 + axis], stride) - old, 0)
        used_on_axis = np.asarray(is_used.any((1 - axis, 2, 4 - axis, 5)))
        runs.append(_runs(used_on_axis, early, old, late))
        starts.append(crop + early * stride)
    bands = [[_convolve(b, node, filters, down, across) for across in runs[1]] for down in runs[0]]
    pixels = compose.concat(b, [compose.concat(b, band, 4) for band in bands], 2)
    batch, height, down, width, across, *_ = pixels.shape
    image = compose.reshape_to(b, pixels, (batch, height * down, width * across, y.shape[3]))
    return compose.cut(b, image, {1 + a: (starts[a], y.shape[1 + a], 1) for a in (0, 1)})


def _by_phase(op: ops.ConvTranspose2D, w: Array, missing: Array | int) -> Array:
    """The filter as `[row phase, column phase, channel, row tap, column tap, depth]`."""
    channels, *window, depth = w.shape
    reach = [(taps - 1) * step + 1 for taps, step in zip(window, op.dilations, strict=True)]
    rows, columns = (ceil_div(n, stride) for n, stride in zip(reach, op.strides, strict=True))
    shape = (channels, rows * op.strides[0], columns * op.strides[1], depth)
    spread = np.full(shape, missing, w.dtype)
    spread[:, : reach[0] : op.dilations[0], : reach[1] : op.dilations[1]] = w
    phases = spread.reshape(channels, rows, op.strides[0], columns, op.strides[1], depth)
    return phases[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)


def _runs(is_used: Array, early: Dim, old: Dim, late: Dim) -> list[_Run]:
    """`is_used` is `[phase, tap]`. The taps of a phase are evenly spaced."""
    runs, reach = [], is_used.shape[1]
    taps_of = [np.flatnonzero(row).tolist() for row in is_used]
    for used, group in itertools.groupby(range(len(is_used)), taps_of.__getitem__):
        phases, step = list(group), used[1] - used[0] if len(used) > 1 else 1
        taps = range(used[0], used[-1] + 1, step) if used else range(0)
        pads = (reach - 1 - taps.start + early, late)
        runs.append(_Run(range(phases[0], phases[-1] + 1), taps, pads, early + old + late))
    return runs


def _convolve(b: Builder, node: Node, filters: Array, down: _Run, across: _Run) -> Value:
    """As `[batch, row, row phase, column, column phase, group, channel]`."""
    (x, w, bias), op = node.inputs, node.op
    assert isinstance(op, ops.ConvTranspose2D) and bias.data is not None
    batch, channels = x.shape[0], (op.groups, len(bias.data) // op.groups)
    counts = len(down.phases), len(across.phases)
    if not (down.taps and across.taps):
        shape = (batch, down.size, counts[0], across.size, counts[1], *channels)
        return compose.expand(b, b.constant(bias.data.reshape(channels)), shape)

    rows, columns, row_taps, column_taps = (
        slice(part.start, part.stop, part.step)
        for part in (down.phases, across.phases, down.taps, across.taps)
    )
    filters = filters[rows, columns, :, row_taps, column_taps]
    filters = filters.reshape(-1, *filters.shape[3:])
    by_phase = np.arange(len(filters)).reshape(-1, *channels)
    order = by_phase.transpose(1, 0, 2).ravel()  # each group's channels must stay together
    quant = w.quant
    if quant and quant.axis is not None:
        scales, zeros = (np.take(part, order, mode="wrap") for part in quant.arrays(4))
        quant = Quantization.of(scales, zeros, axis=0)
    convolution = ops.Conv2D(
        pads=(down.pads, across.pads),
        dilations=(down.taps.step, across.taps.step),
        groups=op.groups,
        quant=op.quant,
        dtype=op.dtype,
    )
    biases = b.constant(np.take(bias.data, order, mode="wrap"))
    y = b.add(convolution, x, b.constant(filters[order], quant=quant), biases)
    y = compose.cut(b, y, {1: (0, down.size, 1), 2: (0, across.size, 1)})
    apart = (batch, down.size, across.size, op.groups, *counts, channels[1])
    return compose.transpose(b, compose.reshape_to(b, y, apart), (0, 1, 4, 2, 5, 3, 6))
