"""Keeps float16 and 4-bit weights as narrow in the file as they are in the graph."""

import warnings

import numpy as np

from nnweave import ops
from nnweave.composites import DecodeBlocks, DequantizeBlocks, PackedWeights, Widen
from nnweave.ir import (
    NARROW_TYPES,
    Array,
    Builder,
    Graph,
    Node,
    TensorType,
    Value,
    apply_rules,
    float16,
    float32,
    int8,
    rewrite,
)
from nnweave_tflite.write.assembly import SubgraphWriter
from nnweave_tflite.write.lowering import Native, never_evaluate

BLOCK_PRODUCT = "FULLY_CONNECTED in blocks"
"""Takes the input, the codes, the bias and the scales, which the file holds within the codes."""
LEAST_BLOCK = 32
_INT4 = NARROW_TYPES["int4"]


def with_narrow_weights(graph: Graph) -> Graph:
    """Weights that LiteRT has no kernel for are left to become float32."""
    if not any(isinstance(node.op, PackedWeights) for node in graph.nodes):
        return graph
    apply_rules(graph := graph.copy(), [_dequantize_halves, _multiply_by_blocks], never_evaluate)
    if left := sum(isinstance(node.op, DequantizeBlocks | DecodeBlocks) for node in graph.nodes):
        warnings.warn(
            f"{left} block-quantized tensor(s) become float32: the format holds only a product's "
            f"symmetric 4-bit weights, with a positive float16 scale for each {LEAST_BLOCK} or "
            "more; `nnweave quantize --scheme int4` makes such",
            stacklevel=1,
        )
    return graph


@rewrite(Widen)
def _dequantize_halves(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    return (
        b.add(Native("DEQUANTIZE", {}, 3, (node.output.type,)), x) if x.dtype == float16 else None
    )


@rewrite(ops.FullyConnected)
def _multiply_by_blocks(b: Builder, node: Node) -> Value | None:
    x, weights, bias = node.inputs
    is_transposed = weights.op == ops.Transpose((1, 0))
    source = weights.operands[0] if is_transposed else weights
    if not isinstance(op := source.op, DequantizeBlocks) or bias.data is None:
        return None
    channels, depth = weights.type.static_shape
    if op.axis == is_transposed or op.block % LEAST_BLOCK or depth % op.block:
        return None

    def rows(part: Value, length: int) -> Array:
        assert part.data is not None
        data = part.type.element.widen(part.data).astype(float32)
        data = data.T if is_transposed else data
        return data[:channels, :length] if data.ndim else data.reshape(1, 1)

    blocks = depth // op.block
    codes, scales, zeros = map(rows, source.operands, (depth, blocks, blocks))
    steps = (codes.reshape(channels, blocks, -1) - zeros[..., None]).reshape(channels, depth)
    with np.errstate(over="ignore"):
        halves = np.ascontiguousarray(scales, float16)
    if not (np.isin(steps, range(-8, 8)).all() and (halves == scales).all() and scales.min() > 0):
        return None
    nibbles = steps.astype(int8).view(np.uint8) & 15
    pairs = np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(_INT4.dtype)
    options = {"keep_num_dims": x.rank != 2, "asymmetric_quantize_inputs": True}
    product = Native(BLOCK_PRODUCT, options, 13, (node.output.type,))
    return b.add(product, x, b.constant(pairs), bias, b.constant(halves))


def declare_blocks(out: SubgraphWriter, name: str, codes: Value, scales: Value, at: int) -> int:
    """The tensor of the codes, given that of their scales."""
    (channels, pairs), (_, blocks) = codes.type.static_shape, scales.type.static_shape
    details = {
        "kind": "BlockwiseQuantization",
        "scales": at,
        "zero_points": -1,
        "block_size": 2 * pairs // blocks,
    }
    type_ = TensorType(int8, (channels, 2 * pairs))
    return out.tensor(name, type_, codes.data, type="INT4", quantization={"details": details})
