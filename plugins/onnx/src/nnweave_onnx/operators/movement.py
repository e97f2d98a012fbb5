"""Operators that rearrange elements."""

from nnweave import compose
from nnweave.ir import Value, ceil_div, maximum, product, require, require_equal
from nnweave_onnx.context import Converter, NodeContext, require_rank, require_rank_within


def flatten(c: NodeContext, x: Value) -> Value:
    axis = c.integer("axis", 1)
    require(abs(axis) <= x.rank, f"{x} cannot be flattened at axis {axis}")
    return c.reshape(x, product(x.shape[:axis]), product(x.shape[axis:]))


def reshape(c: NodeContext, x: Value, shape: Value) -> Value:
    return compose.reshape(c.b, x, c.b.dims(shape), zero_copies=not c.flag("allowzero"))


def unsqueeze(c: NodeContext, x: Value, axes: Value | None = None) -> Value:
    chosen = c.axes(axes)
    require(chosen is not None, "the axes are missing")
    return compose.unsqueeze(c.b, x, chosen or ())


def split(c: NodeContext, x: Value, sizes: Value | None = None) -> list[Value]:
    axis = c.axis(x, 0)
    count = len(c.node.output)
    require_equal(c.integer("num_outputs", count), count, "num_outputs")
    parts = c.integers("split", None) if sizes is None else c.b.dims(sizes)
    if not parts and c.opset >= 18:
        part = ceil_div(x.shape[axis], count)
        parts = (*[part] * (count - 1), x.shape[axis] - part * (count - 1))
    require(not parts or len(parts) == count, f"{count} outputs need as many sizes, not {parts}")
    return compose.split(c.b, x, axis, parts or count)


def slice_(
    c: NodeContext,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    strides = None if steps is None else c.known_integers(steps, "the steps")
    chosen = c.axes(axes)
    first = c.integers("starts") if starts is None else c.b.dims(starts)
    last = c.integers("ends") if ends is None else c.b.dims(ends)
    chosen = compose.axis_indices(chosen or range(len(first)), x.rank)
    strides = strides or (1,) * len(first)
    require(
        len(first) == len(last) == len(chosen) == len(strides) and all(strides),
        "each axis needs one start, one end and one step that is not zero",
    )
    ranges = {
        # Going backwards, ONNX moves a start that lies before the axis to its first element.
        axis: (start if step > 0 else maximum(start, -x.shape[axis]), end, step)
        for axis, start, end, step in zip(chosen, first, last, strides, strict=True)
    }
    return compose.strided_slice(c.b, x, ranges)


def pad(
    c: NodeContext,
    x: Value,
    pads: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    mode = c.keyword("mode", "constant", "reflect", "edge", "wrap")
    chosen = compose.axis_indices(c.axes(axes) or range(x.rank), x.rank)
    amounts = c.integers("pads") if pads is None else c.b.dims(pads)
    require_equal(len(amounts), 2 * len(chosen), "the number of pads")
    given = {axis: (amounts[i], amounts[len(chosen) + i]) for i, axis in enumerate(chosen)}
    pairs = tuple(given.get(axis, (0, 0)) for axis in range(x.rank))
    if mode != "constant" or fill is None or fill.type.size == 0:
        return compose.pad(c.b, x, pairs, mode, c.real("value", 0.0) or None)
    return compose.pad_with(c.b, x, pairs, fill)


def _blocks(c: NodeContext, x: Value) -> tuple[int, bool]:
    """The block's size, and whether each channel's cells lie together."""
    require_rank(x, 4, "the image")
    block = c.integer("blocksize")
    require(block > 0, f"blocksize must be positive, but is {block}")
    return block, c.keyword("mode", "DCR", "CRD") == "CRD"


def depth_to_space(c: NodeContext, x: Value) -> Value:
    block, channel_major = _blocks(c, x)
    moved = compose.depth_to_space(c.b, compose.channels_last(c.b, x), block, channel_major)
    return compose.channels_first(c.b, moved)


def space_to_depth(c: NodeContext, x: Value) -> Value:
    block, channel_major = _blocks(c, x)
    moved = compose.space_to_depth(c.b, compose.channels_last(c.b, x), block)
    if channel_major:
        cells = c.reshape(moved, *moved.shape[:3], block * block, x.shape[1])
        moved = c.reshape(c.transpose(cells, 0, 1, 2, 4, 3), *moved.shape)
    return compose.channels_first(c.b, moved)


def triangle(c: NodeContext, x: Value, k: Value | None = None) -> Value:
    require_rank_within(x, "the input", least=2)
    offsets = c.sub(c.positions(x.shape[-2:], 1), c.positions(x.shape[-2:], 0))
    diagonal = 0 if k is None else c.reshape(k)
    outside = c.less(offsets, diagonal) if c.flag("upper", True) else c.less(diagonal, offsets)
    return c.where(outside, 0, x)


OPERATORS: dict[str, Converter] = {
    "DepthToSpace": depth_to_space,
    "Expand": lambda c, x, shape: compose.expand(c.b, x, c.b.dims(shape)),
    "Flatten": flatten,
    "Identity": lambda c, x: c.inputs,  # with the file's type, which may be boxed
    "Pad": pad,
    "Reshape": reshape,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": lambda c, x, axes=None: compose.squeeze(c.b, x, c.axes(axes) or None),
    "Tile": lambda c, x, repeats: compose.tile(c.b, x, c.b.dims(repeats)),
    "Transpose": lambda c, x: c.transpose(x, *c.integers("perm", range(x.rank)[::-1])),
    "Trilu": triangle,
    "Unsqueeze": unsqueeze,
}
