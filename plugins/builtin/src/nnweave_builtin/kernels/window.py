"""Walks a window's taps over an image without writing out its padding."""

from collections.abc import Iterator

from nnweave import ops
from nnweave.ir import ceil_div, static
from nnweave.ops import span


def positions(op: ops.Windowed, axis: int, pixels: int, taps: int) -> int:
    """How many places the window takes along height (0) or width (1)."""
    room = pixels + sum(op.pads[axis]) - span(taps, op.dilations[axis])
    return static([room])[0] // op.strides[axis] + 1


def overlaps(
    op: ops.Windowed, axis: int, pixels: int, taps: int, places: int
) -> Iterator[tuple[int, slice, slice]]:
    """Each tap, the places of the window at which it meets the image, and the pixels it meets."""
    stride, dilation = op.strides[axis], op.dilations[axis]
    before, _ = static(op.pads[axis])
    if not (pixels and places):
        return
    tap = max(0, ceil_div(before - (places - 1) * stride, dilation))
    while tap < taps and (offset := tap * dilation - before) < pixels:
        first = max(0, ceil_div(-offset, stride))
        last = min(places - 1, (pixels - 1 - offset) // stride)
        if first <= last:
            met = slice(first * stride + offset, last * stride + offset + 1, stride)
            yield tap, slice(first, last + 1), met
        # Under a stride longer than the image, most taps meet nothing.
        tap = max(tap + 1, ceil_div(before - last * stride, dilation))
