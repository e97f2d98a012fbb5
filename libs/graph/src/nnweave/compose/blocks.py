"""Moves between blocks of pixels and the channels of channels-last images."""

from collections.abc import Sequence

from nnweave.compose.shapes import reshape_to, transpose
from nnweave.ir import Builder, Dim, Value, require
from nnweave.ops.checks import require_rank


def depth_to_space(b: Builder, x: Value, block: int, channel_major: bool = False) -> Value:
    """Channels are ordered (row, column, channel), or (channel, row, column) if `channel_major`."""
    batch, height, width, channels = _image_shape(x, block)
    depth = channels // (block * block)
    parts = (depth, block, block) if channel_major else (block, block, depth)
    x = reshape_to(b, x, (batch, height, width, *parts))
    x = transpose(b, x, (0, 1, 4, 2, 5, 3) if channel_major else (0, 1, 3, 2, 4, 5))
    return reshape_to(b, x, (batch, height * block, width * block, depth))


def space_to_depth(b: Builder, x: Value, block: int) -> Value:
    batch, height, width, channels = _image_shape(x, block)
    height, width = height // block, width // block
    x = reshape_to(b, x, (batch, height, block, width, block, channels))
    x = transpose(b, x, (0, 1, 3, 2, 4, 5))
    return reshape_to(b, x, (batch, height, width, block * block * channels))


def _image_shape(x: Value, block: int) -> Sequence[Dim]:
    require_rank(x.type, 4, "the image")
    require(block > 0, f"the block size must be positive, but is {block}")
    return x.shape
