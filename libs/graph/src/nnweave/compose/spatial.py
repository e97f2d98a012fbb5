"""Convolutions and pools over any number of axes, written with the two-dimensional operators.

Images are `[batch, *sizes, channels]` and filters `[output channels, *taps, channels / groups]`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nnweave import ops
from nnweave.compose.arithmetic import bias_or_zeros
from nnweave.compose.shapes import move_axis, reshape_to, squeeze, unsqueeze
from nnweave.compose.slicing import concat, cut, pad_axis
from nnweave.ir import Builder, Dim, Quantization, Value, require
from nnweave.ir.dims import product
from nnweave.lazy import dataclass
from nnweave.ops.window import span


@dataclass(frozen=True)
class Window:
    """How a window moves, with one entry for each spatial axis."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Dim, Dim]]

    def __getitem__(self, axes: slice) -> Window:
        return Window(self.strides[axes], self.dilations[axes], self.pads[axes])


def _check(x: Value, window: Window, taps: Sequence[Dim]) -> None:
    counts = {len(taps), len(window.strides), len(window.dilations), len(window.pads)}
    require(
        x.rank > 2 and counts == {x.rank - 2},
        f"the window {list(taps)}, its strides, dilations and pads must each have one entry for "
        f"each spatial axis of {x}",
    )
    steps = (*window.strides, *window.dilations)
    require(min(steps) > 0, f"strides and dilations must be positive, but one is {min(steps)}")


def _pair(entries: Sequence[Any], height: Any) -> Any:
    """The entries for height and width. A signal has only a width, and gets `height` before it."""
    return (height, *entries)[-2:]


def _geometry(window: Window) -> dict[str, Any]:
    return {
        "strides": _pair(list(map(int, window.strides)), 1),
        "dilations": _pair(list(map(int, window.dilations)), 1),
        "pads": _pair(list(map(tuple, window.pads)), (0, 0)),
    }


def _planar(b: Builder, op: ops.Windowed, x: Value, *others: Value) -> Value:
    if x.rank == 4:
        return b.add(op, x, *others)
    operands = (unsqueeze(b, value, [1]) if value.rank == 3 else value for value in (x, *others))
    return squeeze(b, b.add(op, *operands), [1])


def _by_plane(b: Builder, x: Value, function: Callable[[Value], Value]) -> Value:
    """Apply a function with the first spatial axis merged into the batch."""
    y = function(reshape_to(b, x, (x.shape[0] * x.shape[1], *x.shape[2:])))
    return reshape_to(b, y, (*x.shape[:2], *y.shape[1:]))


def _convolve(
    kind: type[ops.Convolution],
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None,
    window: Window,
    groups: int = 1,
    **attributes: Any,
) -> Value:
    _check(x, window, w.shape[1:-1])
    if x.rank <= 4:
        op = kind(groups=groups, **_geometry(window), **attributes)
        return _planar(b, op, x, w, bias_or_zeros(b, x, w, bias))
    # What each tap along the first axis reads becomes more channels of its group.
    require(groups > 0, f"the number of groups must be positive, but is {groups}")
    taps = w.type.static_shape[1]
    require(taps > 0, f"the filter {w} must have a tap on each axis")
    b.expect(taps)
    planes = (_planes_read if kind is ops.Conv2D else _planes_spread)(b, x, taps, window)
    grouped = [reshape_to(b, p, (*p.shape[:-1], groups, p.shape[-1] // groups)) for p in planes]
    x = reshape_to(b, concat(b, grouped, -1), (*planes[0].shape[:-1], taps * x.shape[-1]))
    w = reshape_to(b, move_axis(b, w, 1, -2), (w.shape[0], *w.shape[2:-1], taps * w.shape[-1]))
    return _by_plane(
        b, x, lambda x: _convolve(kind, b, x, w, bias, window[1:], groups, **attributes)
    )


conv = partial(_convolve, ops.Conv2D)
conv_transpose = partial(_convolve, ops.ConvTranspose2D)


def _planes_read(b: Builder, x: Value, taps: int, window: Window) -> list[Value]:
    stride, dilation = window.strides[0], window.dilations[0]
    x = pad_axis(b, x, 1, *window.pads[0])
    count = (x.shape[1] - span(taps, dilation)) // stride + 1
    return [cut(b, x, {1: (tap * dilation, count, stride)}) for tap in range(taps)]


def _planes_spread(b: Builder, x: Value, taps: int, window: Window) -> list[Value]:
    """A transposed convolution reads its input with zeros between the planes, taps reversed."""
    stride, (before, after) = window.strides[0], window.pads[0]
    spaced = pad_axis(b, unsqueeze(b, x, [2]), 2, 0, stride - 1)
    x = reshape_to(b, spaced, (x.shape[0], x.shape[1] * stride, *x.shape[2:]))
    reach = span(taps, window.dilations[0])
    pads = [(reach - 1 - before, reach - stride - after)]
    return _planes_read(b, x, taps, Window([1], window.dilations, pads))[::-1]


def max_pool(b: Builder, x: Value, taps: Sequence[int], window: Window) -> Value:
    _check(x, window, taps)
    return _pool(b, x, lambda axes: ops.MaxPool2D(_pair(taps[axes], 1), **_geometry(window[axes])))


def average_pool(
    b: Builder,
    x: Value,
    taps: Sequence[int],
    window: Window,
    counted_pads: Sequence[tuple[Dim, Dim]] | None = None,
    quant: Quantization | None = None,
) -> Value:
    _check(x, window, taps)
    if quant and x.rank > 4:
        real = average_pool(b, b.add(ops.Dequantize(), x), taps, window, counted_pads)
        return b.add(ops.Quantize(x.dtype, quant), real)
    counted = list(map(tuple, counted_pads or [(0, 0)] * len(taps)))

    def over(axes: slice) -> ops.Windowed:
        pads = _pair(counted[axes], (0, 0))
        return ops.AveragePool2D(_pair(taps[axes], 1), pads, quant, **_geometry(window[axes]))

    return _pool(b, x, over)


def _pool(b: Builder, x: Value, over: Callable[[slice], ops.Windowed], first: int = 0) -> Value:
    """Pools are separable: do the later axes, then the first."""
    if x.rank <= 4:
        return _planar(b, over(slice(first, None)), x)
    x = _by_plane(b, x, lambda x: _pool(b, x, over, first + 1))
    signal = reshape_to(b, x, (*x.shape[:2], product(x.shape[2:])))
    y = _planar(b, over(slice(first, first + 1)), signal)
    return reshape_to(b, y, (*y.shape[:2], *x.shape[2:]))
