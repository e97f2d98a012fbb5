"""Weights that are quantized in blocks, which keep their codes and scales."""

from dataclasses import replace

import numpy as np

from nnweave import ops
from nnweave.composites import DecodeBlocks, DequantizeBlocks
from nnweave.ir import (
    Array,
    Builder,
    Node,
    Operator,
    TensorType,
    Value,
    float16,
    float32,
    int8,
    operator,
    rewrite,
)
from nnweave_onnx.elements import integer_range, stored_as
from nnweave_onnx.write.graph import GraphWriter, Input, Operand, Rule

_GATHERED_BLOCKS = {16 << power for power in range(8)}
"""The sizes of block that `GatherBlockQuantized` takes."""


@operator
class BlockGather(Operator):
    """Rows of a table of codes, scales and zero points, which is never expanded as a whole."""

    folds = False
    block: int

    def infer(self, indices: TensorType, codes: TensorType, *_: TensorType) -> TensorType:
        return TensorType(float32, (*indices.shape, codes.shape[1]))


def fits(node: Node) -> bool:
    """Whether `DequantizeLinear` can hold the weights, whose zero points must be whole codes."""
    if any(x.data is None for x in node.inputs):
        return False
    if isinstance(node.op, DecodeBlocks):
        return node.op.format.offset is None
    codes, _, zeros = node.inputs
    dtype, numbers = codes.type.element.widened, _widened(zeros)
    with np.errstate(invalid="ignore"):
        return dtype.itemsize <= 2 and np.array_equal(numbers, numbers.astype(dtype))


def _widened(x: Value) -> Array:
    assert x.data is not None
    return x.type.element.widen(x.data)


@rewrite(DecodeBlocks)
def _as_codes_and_scales(b: Builder, node: Node) -> Value:
    assert isinstance(node.op, DecodeBlocks)
    form, shape = node.op.format, node.output.type.static_shape
    blocks = _widened(node.inputs[0]).reshape(-1, form.nbytes)
    scales = blocks[:, form.scale : form.scale + 2].copy().view(float16).astype(float32)
    if form.scale_factors:
        scales = scales * form.scale_factors.values(blocks.T).T
    codes = form.codes.values(blocks.T).T.reshape(shape)
    parts = codes, scales.reshape(*shape[:-1], shape[-1] // form.group), np.zeros((), int8)
    return b.add(DequantizeBlocks(shape, len(shape) - 1, form.group), *map(b.constant, parts))


@rewrite(DequantizeBlocks)
def _unpack(b: Builder, node: Node) -> Value | None:
    """An element to each item and a zero point to each block, so that all three transpose alike."""
    op = node.op
    assert isinstance(op, DequantizeBlocks)
    dtype = node.inputs[0].type.element.widened
    wanted = [TensorType(dtype, op.shape), *(TensorType(t, op.blocks) for t in (float32, dtype))]
    if [x.type for x in node.inputs] == wanted:
        return None

    def unpacked(x: Value, type_: TensorType) -> Value:
        data = _widened(x)[..., : type_.shape[-1]] if x.rank else _widened(x)
        return b.constant(np.broadcast_to(data, type_.static_shape), type_.dtype)

    return b.add(op, *map(unpacked, node.inputs, wanted))


@rewrite(ops.Transpose)
def _transpose_codes(b: Builder, node: Node) -> Value | None:
    (w,) = node.inputs
    if not (isinstance(w.op, DequantizeBlocks) and isinstance(node.op, ops.Transpose)):
        return None
    op = replace(w.op, shape=node.output.shape, axis=node.op.perm.index(w.op.axis))
    return b.add(op, *(b.add(node.op, x) for x in w.operands))


@rewrite(ops.Gather)
def _gather_codes(b: Builder, node: Node) -> Value | None:
    w, indices = node.inputs
    is_table = isinstance(w.op, DequantizeBlocks) and (w.rank, w.op.axis) == (2, 1)
    if not (is_table and isinstance(w.op, DequantizeBlocks) and node.op == ops.Gather(0)):
        return None
    return b.add(BlockGather(w.op.block), indices, *w.operands)


def _narrowest(codes: Operand, zeros: Operand) -> tuple[Array, Array] | None:
    """Both in 4 bits, if that holds them."""
    element = "uint4" if codes.dtype.kind == "u" else "int4"
    low, high = integer_range(element)
    first, second = arrays = np.asarray(codes.data), np.asarray(zeros.data)
    if all(low <= x.min(initial=0) and x.max(initial=0) <= high for x in arrays):
        return first.astype(stored_as(element)), second.astype(stored_as(element))
    return None


def dequantize_blocks(
    g: GraphWriter, op: DequantizeBlocks, y: TensorType, codes: Operand, scales: Operand, z: Operand
) -> str:
    stored, zeros = _narrowest(codes, z) or (codes, np.asarray(z.data))
    is_centred = zeros.dtype.name == "int4" and not zeros.any()
    parts: list[Input] = [stored, scales, *([] if is_centred else [g.own_constant(zeros)])]
    block = None if scales.type.size == 1 else op.block  # ONNX Runtime refuses a lone block
    return g.add("DequantizeLinear", *parts, axis=op.axis, block_size=block)


def gather_blocks(
    g: GraphWriter, op: BlockGather, y: TensorType, indices: Operand, *table: Operand
) -> str:
    """The standard `Gather` cannot read 4 bits, so those take ONNX Runtime's own operator."""
    codes, scales, zeros = table
    if op.block in _GATHERED_BLOCKS and (narrow := _narrowest(codes, zeros)):
        parts = narrow[0], indices, scales, narrow[1]
        return g.add("GatherBlockQuantized", *parts, domain="com.microsoft", block_size=op.block)
    rows = [g.add("Gather", x, indices) for x in table]
    if scales.shape[1] == 1:  # one row would then be a lone block
        steps, scale, zero = (g.cast(row, float32) for row in rows)
        return g.add("Mul", g.add("Sub", steps, zero), scale)
    return g.add("DequantizeLinear", *rows, axis=y.rank - 1, block_size=op.block)


REWRITES = (_as_codes_and_scales, _unpack, _transpose_codes, _gather_codes)
RULES: dict[type[Operator], Rule] = {
    DequantizeBlocks: dequantize_blocks,
    BlockGather: gather_blocks,
}
