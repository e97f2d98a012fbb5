"""Pools over windows and over whole images."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Value, minimum, product, require
from nnweave.ops import span
from nnweave_onnx.context import Converter, Declined, NodeContext, Results, require_rank_within
from nnweave_onnx.operators.reductions import Axes, Reducer, average, greatest, lp_norm, norm
from nnweave_onnx.operators.windows import auto_pad, declared_window, per_axis, read_window

MAX_INDEXED_TAPS = 1024


def _geometry(c: NodeContext, image: Value) -> tuple[Sequence[int], compose.Window, compose.Window]:
    """The taps, the window with the padding that its last position needs, and the one declared."""
    require_rank_within(image, "the image", least=3)
    require(c.integers("kernel_shape"), "kernel_shape must not be empty")
    taps = per_axis(c, "kernel_shape", image.rank - 2, default=1)
    window = read_window(c, image, taps)
    rounds_up = c.flag("ceil_mode") and not auto_pad(c).startswith("SAME")
    pads = []
    for axis, (before, after) in enumerate(window.pads):
        reach, stride = span(taps[axis], window.dilations[axis]), window.strides[axis]
        overhang = reach - (before + image.shape[1 + axis] + after)
        if rounds_up:  # a stride's worth of padding more, but no window may start in the padding
            after = minimum(after + stride - 1, reach - 1)
        elif isinstance(overhang, int) and 0 < overhang < stride:
            # ONNX's shape inference rounds toward zero, which leaves one window. A dynamic
            # dimension this small fails the pool's guard, and comes back here as a number.
            after += overhang
        pads.append((before, after))
    return taps, replace(window, pads=pads), window


def in_channels_first(
    pool: Callable[[NodeContext, Value], Value],
) -> Callable[[NodeContext, Value], Value]:
    """Let a pool over channels-last images take and give the file's layout."""
    return lambda c, x: compose.channels_first(c.b, pool(c, compose.channels_last(c.b, x)))


def average_pool(c: NodeContext, image: Value) -> Value:
    taps, window, declared = _geometry(c, image)
    counted = declared.pads if c.flag("count_include_pad") else None
    return compose.average_pool(c.b, image, taps, window, counted)


def lp_pool(c: NodeContext, image: Value) -> Value:
    taps, window, _ = _geometry(c, image)

    def add_up(powers: Value) -> Value:
        return c.mul(compose.average_pool(c.b, powers, taps, window, window.pads), math.prod(taps))

    return lp_norm(c, image, c.integer("p", 2), add_up)


def over_image(reducer: Reducer) -> Callable[[NodeContext, Value], Value]:
    """A pool whose one window is the whole of a channels-last image."""

    def pool(c: NodeContext, image: Value) -> Value:
        require_rank_within(image, "the image", least=2)
        return reducer(c, image, tuple(range(1, image.rank - 1)))

    return pool


def _p_norm(c: NodeContext, x: Value, axes: Axes) -> Value:
    return norm(c, x, axes, c.integer("p", 2))


def max_pool(c: NodeContext, x: Value) -> Results:
    image = compose.channels_last(c.b, x)
    column_major = c.flag("storage_order")
    taps, window, _ = _geometry(c, image)
    y = compose.channels_first(c.b, compose.max_pool(c.b, image, taps, window))
    return (y, _places_of(c, y, x, taps, window, column_major)) if c.wants(1) else y


def _places_of(
    c: NodeContext,
    y: Value,
    x: Value,
    taps: Sequence[int],
    window: compose.Window,
    column_major: bool,
) -> Value:
    """Where in the flattened `x` each window first holds its maximum `y`."""
    if math.prod(taps) > MAX_INDEXED_TAPS:
        raise Declined(f"indices are compiled for windows of up to {MAX_INDEXED_TAPS} taps")
    spatial = range(2, x.rank)
    order = [0, 1, *(reversed(spatial) if column_major else spatial)]
    places = c.reshape(c.positions((x.type.size,), 0), *(x.shape[axis] for axis in order))
    pads = [(0, 0), (0, 0), *window.pads]
    places = compose.pad(c.b, c.transpose(places, *order), pads, value=-1)
    padded = compose.pad(c.b, x, pads)
    found = c.b.constant(-1, np.int64)
    for tap in itertools.product(*(range(count)[::-1] for count in taps)):
        spans = {
            axis: (index * dilation, y.shape[axis], stride)
            for axis, index, dilation, stride in zip(
                spatial, tap, window.dilations, window.strides, strict=True
            )
        }
        seen = compose.cut(c.b, padded, spans)
        place = compose.cut(c.b, places, spans)
        wins = c.apply(ops.Or(), c.apply(ops.Equal(), seen, y), c.apply(ops.NotEqual(), seen, seen))
        found = c.where(c.apply(ops.And(), wins, c.less(-1, place)), place, found)
    return found


def max_unpool(c: NodeContext, x: Value, places: Value, output_shape: Value | None = None) -> Value:
    require_rank_within(x, "the image", least=3)
    taps = per_axis(c, "kernel_shape", x.rank - 2, default=1)
    window = declared_window(c, x.rank - 2)
    sizes = zip(x.shape[2:], taps, window.strides, window.pads, strict=True)
    natural = (*x.shape[:2], *((n - 1) * stride + k - sum(pads) for n, k, stride, pads in sizes))
    shape = natural if output_shape is None else c.b.dims(output_shape)
    zeros = compose.full(c.b, [product(shape)], 0, x.dtype)
    flat = (c.reshape(value, value.type.size) for value in (places, x))
    return c.reshape(c.b.add(ops.ScatterElements(0), zeros, *flat), *shape)


OPERATORS: dict[str, Converter] = {
    "AveragePool": in_channels_first(average_pool),
    "GlobalAveragePool": in_channels_first(over_image(average)),
    "GlobalLpPool": in_channels_first(over_image(_p_norm)),
    "GlobalMaxPool": in_channels_first(over_image(greatest)),
    "LpPool": in_channels_first(lp_pool),
    "MaxPool": max_pool,
    "MaxUnpool": max_unpool,
}
