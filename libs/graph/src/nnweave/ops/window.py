"""The geometry that convolutions and pools share. Images are `[batch, height, width, channels]`."""

from collections.abc import Iterable
from dataclasses import field
from typing import TypeAlias

from nnweave.errors import ModelError
from nnweave.ir.dims import MAX_EXTENT, Dim, ceil_div, maximum
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import TensorType
from nnweave.ops.checks import require_rank

Pair: TypeAlias = tuple[int, int]
Pads: TypeAlias = tuple[tuple[Dim, Dim], ...]
NO_PADS: Pads = ((0, 0), (0, 0))


def span(taps: Dim, dilation: int) -> Dim:
    """How many pixels a dilated window reaches over."""
    return (taps - 1) * dilation + 1


def require_extents(dims: Iterable[Dim], subject: str) -> None:
    """Huge numbers can cancel in the result's size, and still overflow in a kernel."""
    for dim in dims:
        if isinstance(dim, int) and abs(dim) > MAX_EXTENT:
            raise ModelError(f"{subject} may reach over {MAX_EXTENT:,} pixels, but not {dim:,}")


def same_pads(size: Dim, taps: Dim, stride: int, dilation: int = 1) -> tuple[Dim, Dim]:
    """The padding that gives `ceil(size / stride)` outputs, with the odd pixel at the end."""
    reach = span(taps, dilation)
    total = (ceil_div(size, stride) - 1) * stride + reach - size
    # Clamp only where it can matter, since a symbolic maximum spreads into every later size.
    if not (isinstance(reach, int) and reach >= stride):
        total = 0 if reach == 1 else maximum(total, 0)
    return total // 2, total - total // 2


@operator
class Windowed(Operator):
    """Slides a window over height and width. `pads` is `((top, bottom), (left, right))`."""

    strides: Pair = field(default=(1, 1), kw_only=True)
    dilations: Pair = field(default=(1, 1), kw_only=True)
    pads: Pads = field(default=NO_PADS, kw_only=True)

    def check_window(self, x: TensorType, window: tuple[Dim, ...]) -> None:
        require_rank(x, 4, "the image")
        require(len(self.pads) == len(window) == 2, "a window and its padding must have two axes")
        for subject, steps in (("strides", self.strides), ("dilations", self.dilations)):
            require(
                len(steps) == 2 and all(0 < step <= MAX_EXTENT for step in steps),
                f"the {subject} must be two positive numbers, but are {steps}",
            )
        for taps, dilation, pads in zip(window, self.dilations, self.pads, strict=True):
            require_at_least(taps, 1, "the window's size")
            require_extents((span(taps, dilation), *pads), "a window and its padding")

    def output_size(self, x: TensorType, window: tuple[Dim, ...]) -> tuple[Dim, ...]:
        """The height and width of the result."""
        self.check_window(x, window)
        sizes = []
        for axis, name in enumerate(("height", "width")):
            before, after = self.pads[axis]
            for pad in (before, after):
                require_at_least(pad, 0, "padding")
            padded = x.shape[1 + axis] + before + after
            reach = span(window[axis], self.dilations[axis])
            require_at_least(padded, reach, f"the padded {name} of {{}}", x.shape)
            sizes.append((padded - reach) // self.strides[axis] + 1)
        return tuple(sizes)
