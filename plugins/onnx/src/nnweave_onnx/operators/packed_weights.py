"""ONNX Runtime's weights of 2, 4 or 8 bits, quantized in blocks."""

import numpy as np

from nnweave import compose, ops
from nnweave.composites import DequantizeBlocks, Widen
from nnweave.ir import NARROW_TYPES, Array, ElementType, Quantization, Value, ceil_div, require
from nnweave_onnx.context import Converter, Declined, NodeContext
from nnweave_onnx.elements import Element
from nnweave_onnx.operators.matrices import matmul
from nnweave_onnx.operators.quantization import dequantize

_INT8_ACCURACY = 4
"""The `accuracy_level` at which the model allows its activations to be rounded to 8 bits."""

# The levels of bitsandbytes' two formats: a 4-bit float, and quantiles of the normal distribution.
_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_BNB4_LEVELS = np.array([[*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], _NF4], np.float32)


def _bits(c: NodeContext) -> int:
    bits = c.integer("bits", 4)
    if bits not in (2, 4, 8):
        raise Declined(f"weights must have 2, 4 or 8 bits, but have {bits}")
    return bits


def _layout(c: NodeContext, held_as: Element) -> tuple[int, int, int]:
    """The depth, the channels and the block's size. Counts the weights toward limits."""
    depth, channels, block = map(c.integer, ("K", "N", "block_size"))
    require(min(depth, channels, block) > 0, "K, N and block_size must be positive")
    c.decoder.reserve(c.node.input[1], held_as, (channels, depth))
    return depth, channels, block


def _constant(c: NodeContext, value: Value, subject: str) -> Array:
    if (data := c.stored(value)) is None:
        raise Declined(f"{subject} must be constant, but are {value}")
    return data


def _packed(octets: Array, bits: int) -> Array:
    """Bytes as the unsigned integers that fill them."""
    require(octets.dtype == np.uint8 and octets.ndim, "packed weights must be uint8")
    return octets if bits == 8 else octets.view(NARROW_TYPES[f"uint{bits}"].dtype)


def _widened(stored: Array) -> Array:
    return ElementType.of(stored.dtype).widen(stored)


def _shaped(c: NodeContext, value: Value, subject: str, *shapes: tuple[int, ...]) -> Array:
    """Spare or reordered elements would be read as other channels' or blocks'."""
    data = _constant(c, value, subject)
    allowed = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
    require(value.shape in shapes, f"{subject} must be {allowed}, but are {list(value.shape)}")
    return data


def matmul_nbits(
    c: NodeContext,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    bits = _bits(c)
    depth, channels, block = _layout(c, "uint8" if groups is None else "float32")
    if c.integer("weight_prepacked", 0):
        raise Declined("weights prepacked for a GPU are not supported")
    count = ceil_div(depth, block)

    def rows(value: Value, subject: str, length: int) -> Array:
        data = _shaped(c, value, subject, (channels, length), (channels * length,))
        return data.reshape(channels, -1)

    require(block * bits % 8 == 0, f"blocks of {block} elements of {bits} bits are no whole bytes")
    octets = _shaped(c, packed, "the weights", (channels, count, block * bits // 8))
    codes, scale = _packed(octets, bits).reshape(channels, -1), rows(scales, "the scales", count)
    zero = np.array(2 ** (bits - 1), np.uint8)
    if zeros is not None and zeros.dtype == np.uint8:
        zero = _packed(rows(zeros, "the zero points", -(-count * bits // 8)), bits)
    elif zeros is not None:
        zero = rows(zeros, "the zero points", count)
    if groups is not None:  # any element may lie in any block, so each becomes a block of its own
        blocks = _shaped(c, groups, "g_idx", (depth,), (count * block,))[:depth]
        is_valid = blocks.dtype.kind == "i" and blocks.min() >= 0 and blocks.max() < count
        require(is_valid, f"g_idx must be integers from 0 to {count - 1}")
        scale, zero = (_widened(x).take(blocks, 1) if x.ndim else x for x in (scale, zero))
        block = 1
    may_round = c.integer("accuracy_level", 0) == _INT8_ACCURACY
    is_plain_int8 = may_round and count == 1 and bits == 8
    weights = _per_channel(c, codes, scale, zero, depth) if is_plain_int8 else None
    op = DequantizeBlocks((channels, depth), 1, block, int8_activations=may_round)
    weights = weights or c.b.add(op, *map(c.b.constant, (codes, scale, zero)))
    return compose.fully_connected(c.b, x, weights, bias)


def _per_channel(
    c: NodeContext, codes: Array, scale: Array, zero: Array, depth: int
) -> Value | None:
    """Weights of one block for each channel as quantized int8, if that holds them."""
    scale, zero = (np.atleast_2d(_widened(x))[:, :1].astype(np.float32) for x in (scale, zero))
    # Symmetric quantizers give negative scales.
    signed = (_widened(codes)[:, :depth] - zero) * np.sign(scale)
    if not (scale.all() and np.array_equal(signed, narrow := signed.astype(np.int8))):
        return None
    return c.b.constant(narrow, quant=Quantization.of(abs(scale[:, 0]), axis=0))


def matmul_bnb4(c: NodeContext, x: Value, packed: Value, peaks: Value) -> Value:
    """The blocks run on through the flattened `[N, K]`, and each byte's upper half comes first."""
    c.ignore("training_mode")
    depth, channels, block = _layout(c, "float32")
    kind = c.integer("quant_type")
    require(kind in (0, 1), f"quant_type must be 0 or 1, but is {kind}")
    size = channels * depth
    codes = _widened(_packed(_constant(c, packed, "the weights").reshape(-1, 1), 4))[:, ::-1]
    peak = _widened(_constant(c, peaks, "absmax")).ravel()
    for subject, found, least in ("weights", codes, size), ("absmax", peak, ceil_div(size, block)):
        require(found.size >= least, f"{subject} must have {least} elements, not {found.size}")
    levels = _BNB4_LEVELS[kind, codes.ravel()[:size]]
    scales = peak[np.arange(size) // block]
    w = c.b.constant((levels * scales).reshape(channels, depth))
    return matmul(c, x, c.transpose(w, 1, 0) if c.flag("transB", True) else w)


def gather_block_quantized(
    c: NodeContext, table: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    axis = c.axis(table, 0, "gather_axis")
    blocked = c.axis(table, 1, "quantize_axis")
    bits = _bits(c)
    block = c.integer("block_size", 128)
    if axis == blocked:
        raise Declined("the gathered axis must not be the quantized one")

    def unpacked(x: Value, subject: str) -> Value:
        stored = c.b.constant(_packed(_constant(c, x, subject), bits))
        return stored if bits == 8 else c.b.add(Widen(), stored)

    is_octets = c.element(0) == "uint8"
    middle = 2 ** (bits - 1) * is_octets
    codes, scale = (c.stored(x) if (axis, x.rank) == (0, 2) else None for x in (table, scales))
    zero = c.stored(zeros) if zeros else np.array(middle, np.uint8)
    if codes is not None and scale is not None and zero is not None:
        if is_octets:
            codes, zero = _packed(codes, bits), _packed(zero, bits) if zeros else zero
        shape = (len(codes), codes.shape[1] * ElementType.of(codes.dtype).per_item)
        c.decoder.reserve(c.node.input[0], "uint8", shape)
        rows = c.b.add(DequantizeBlocks(shape, 1, block), *map(c.b.constant, (codes, scale, zero)))
        return c.apply(ops.Gather(0), rows, indices)
    if is_octets:
        table = unpacked(table, "the weights")
        if zeros is None:
            zeros = compose.full(c.b, scales.shape, middle, np.uint8)
        else:
            zeros = unpacked(zeros, "the zeros")

    def pick(x: Value) -> Value:
        return c.apply(ops.Gather(axis), x, indices)

    if blocked > axis:
        blocked += indices.rank - 1
    return dequantize(c, pick(table), pick(scales), zeros and pick(zeros), blocked, block)


OPERATORS: dict[str, Converter] = {
    "com.microsoft.GatherBlockQuantized": gather_block_quantized,
    "com.microsoft.MatMulBnb4": matmul_bnb4,
    "com.microsoft.MatMulNBits": matmul_nbits,
}
