"""Operators that move blocks of pixels to and from the channels or the batch."""

from nnweave import compose
from nnweave.ir import Value, product, require
from nnweave_tflite.read.call import OperatorCall, Reader


def _block_shape(call: OperatorCall, x: Value, blocks: Value) -> tuple[int, ...]:
    sizes = call.ints(blocks, "the block's shape")
    require(0 < len(sizes) < x.rank and min(sizes) > 0, f"blocks of {sizes} do not fit {x}")
    return sizes


def space_to_batch(call: OperatorCall, x: Value, blocks: Value, pads: Value) -> Value:
    """Pad the axes that follow the batch, then make each place in a block a batch of its own."""
    b = call.b
    block = _block_shape(call, x, blocks)
    count = len(block)
    rest = x.shape[1 + len(block) :]
    x = compose.pad(b, x, [(0, 0), *call.pairs(pads, count, "the padding"), *[(0, 0)] * len(rest)])
    sizes = [dim // step for dim, step in zip(x.shape[1:], block, strict=False)]
    pairs = (dim for pair in zip(sizes, block, strict=True) for dim in pair)
    split = compose.reshape_to(b, x, (x.shape[0], *pairs, product(rest)))
    last = 2 * count + 1
    moved = compose.transpose(b, split, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return compose.reshape_to(b, moved, (x.shape[0] * product(block), *sizes, *rest))


def batch_to_space(call: OperatorCall, x: Value, blocks: Value, crops: Value) -> Value:
    """The inverse of `space_to_batch`."""
    b = call.b
    block = _block_shape(call, x, blocks)
    count = len(block)
    batch = x.shape[0] // product(block)
    sizes = x.shape[1 : 1 + count]
    rest = x.shape[1 + count :]
    split = compose.reshape_to(b, x, (*block, batch, *sizes, product(rest)))
    pairs = (axis for place in range(count) for axis in (count + 1 + place, place))
    moved = compose.transpose(b, split, (count, *pairs, 2 * count + 1))
    grown = (size * step for size, step in zip(sizes, block, strict=True))
    joined = compose.reshape_to(b, moved, (batch, *grown, *rest))
    removed = [(-before, -after) for before, after in call.pairs(crops, count, "the crops")]
    return compose.pad(b, joined, [(0, 0), *removed, *[(0, 0)] * len(rest)])


READERS: dict[str, Reader] = {
    "BATCH_TO_SPACE_ND": batch_to_space,
    "DEPTH_TO_SPACE": lambda call, x: compose.depth_to_space(call.b, x, call["block_size"]),
    "SPACE_TO_BATCH_ND": space_to_batch,
    "SPACE_TO_DEPTH": lambda call, x: compose.space_to_depth(call.b, x, call["block_size"]),
}
