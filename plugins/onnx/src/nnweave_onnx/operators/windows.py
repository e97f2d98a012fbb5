"""The geometry attributes that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import replace

from nnweave import compose
from nnweave.ir import Dim, Value, require, require_equal
from nnweave.ops import same_pads
from nnweave_onnx.context import NodeContext


def per_axis(
    c: NodeContext, name: str, count: int, default: int, least: int = 1
) -> tuple[int, ...]:
    values = c.integers(name, ()) or (default,) * count
    require(
        len(values) == count and min(values, default=least) >= least,
        f"{name} must be {count} numbers of at least {least}, but is {list(values)}",
    )
    return values


def auto_pad(c: NodeContext) -> str:
    mode: str = c.keyword("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")
    return mode or "NOTSET"


def declared_window(c: NodeContext, count: int) -> compose.Window:
    """The window as its attributes give it, before `auto_pad`."""
    pads = per_axis(c, "pads", 2 * count, default=0, least=0)
    pairs = tuple(zip(pads[:count], pads[count:], strict=True))
    strides = per_axis(c, "strides", count, default=1)
    dilations = per_axis(c, "dilations", count, default=1)
    return compose.Window(strides, dilations, pairs)


def read_window(c: NodeContext, image: Value, taps: Sequence[Dim]) -> compose.Window:
    """The window over a channels-last image."""
    require_equal(len(taps), image.rank - 2, f"for the image {image}, the window's rank")
    window = declared_window(c, len(taps))
    mode = auto_pad(c)
    if mode == "NOTSET":
        return window
    if mode == "VALID":
        return replace(window, pads=[(0, 0)] * len(taps))
    pads = list(map(same_pads, image.shape[1:-1], taps, window.strides, window.dilations))
    if mode == "SAME_LOWER":
        pads = [(after, before) for before, after in pads]
    return replace(window, pads=pads)
