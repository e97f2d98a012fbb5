"""Rules for operators that cut, join and pad."""

from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Value, rewrite
from nnweave.ir.dims import bounds
from nnweave.passes.axes import kept_axes
from nnweave.passes.matching import MAX_RUN, unshaped

MAX_PARTS = 256
"""Each slice searches the parts, which must not take quadratic time."""


@rewrite(ops.Slice)
def merge_slices(b: Builder, node: Node) -> Value | None:
    op, (x,) = node.op_as(ops.Slice), node.inputs
    if op.sizes == x.shape and all(start == 0 for start in op.starts) and set(op.steps) <= {1}:
        return x
    if not isinstance(first := x.op, ops.Slice):
        return None
    spans = {
        axis: (first.starts[axis] + op.starts[axis] * step, op.sizes[axis], op.steps[axis] * step)
        for axis, step in enumerate(first.steps)
    }
    return compose.cut(b, x.operands[0], spans)


@rewrite(ops.Slice)
def slice_one_part(b: Builder, node: Node) -> Value | None:
    """A slice that lies within one input of a `Concat`, or of a few nested, reads that input."""
    op, (x,) = node.op_as(ops.Slice), node.inputs
    for _ in range(MAX_RUN + 1):
        if not (inner := _within_part(op, x)):
            return None if x is node.inputs[0] else b.add(op, x)
        op, x = inner
    return None  # if each slice went down a long chain, that would take quadratic time


def _within_part(op: ops.Slice, x: Value) -> tuple[ops.Slice, Value] | None:
    if not isinstance(x.op, ops.Concat) or op.steps[axis := x.op.axis] != 1:
        return None
    start = op.starts[axis]
    for part in x.operands[:MAX_PARTS]:
        room = part.shape[axis] - start - op.sizes[axis]
        if isinstance(start, int) and isinstance(room, int) and start >= 0 and room >= 0:
            return replace(op, starts=(*op.starts[:axis], start, *op.starts[axis + 1 :])), part
        start -= part.shape[axis]
    return None


@rewrite(ops.Concat)
def drop_empty_parts(b: Builder, node: Node) -> Value | None:
    axis = node.op_as(ops.Concat).axis
    parts = [part for part in node.inputs if part.shape[axis] != 0] or node.inputs[:1]
    return None if len(parts) == len(node.inputs) > 1 else compose.concat(b, parts, axis)


@rewrite(ops.Gather)
def gather_as_slice(b: Builder, node: Node) -> Value | None:
    op, (x, indices) = node.op_as(ops.Gather), node.inputs
    if indices.data is None or not indices.data.size or op.batch_axes:
        return None
    size = x.shape[op.axis]
    places = indices.data.ravel().astype(np.int64)
    start = int(places[0])
    step = int(places[1] - places[0]) if places.size > 1 else 1
    low, high = int(places.min()), int(places.max())
    least_size = bounds(size)[0]
    if not step or (np.diff(places) != step).any() or low < 0 <= high:
        return None
    if low < -least_size or high >= least_size:
        return None
    picked = compose.cut(b, x, {op.axis: (start + size if low < 0 else start, places.size, step)})
    return compose.reshape_to(b, picked, node.output.shape)


@rewrite(ops.Conv2D)
def fold_zero_pad(b: Builder, node: Node) -> Value | None:
    """The `Pad` may be behind a `Reshape` that adds unit axes, as for a 1-D convolution."""
    op, (x, *weights) = node.op_as(ops.Conv2D), node.inputs
    padded = unshaped(x)
    pad = padded.op
    zero = x.quant.zero_point if x.quant else 0
    if not isinstance(pad, ops.Pad) or (pad.mode, pad.value) != ("constant", zero):
        return None
    if (sources := kept_axes(padded.shape, x.shape)) is None:
        return None
    moved = [pad.pads[sources[axis]] if axis in sources else (0, 0) for axis in range(4)]
    spatial = moved[1:3]
    if sum(map(sum, spatial)) != sum(map(sum, pad.pads)):  # it pads other axes too
        return None
    shape = (dim - sum(pair) for dim, pair in zip(x.shape, moved, strict=True))
    pads = tuple(
        (before + own_before, after + own_after)
        for (before, after), (own_before, own_after) in zip(spatial, op.pads, strict=True)
    )
    return b.add(replace(op, pads=pads), compose.reshape_to(b, padded.operands[0], shape), *weights)


@rewrite(ops.Resize2D)
def drop_idle_resize(b: Builder, node: Node) -> Value | None:
    op, (x,) = node.op_as(ops.Resize2D), node.inputs
    shifts = op.coordinates in ("tf_half_pixel_for_nn", "tf_crop_and_resize")
    return x if x.type == node.output.type and not shifts and op.scales in (None, (1, 1)) else None


RULES = (
    merge_slices,
    slice_one_part,
    drop_empty_parts,
    gather_as_slice,
    fold_zero_pad,
    drop_idle_resize,
)
