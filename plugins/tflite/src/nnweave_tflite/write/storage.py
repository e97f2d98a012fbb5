"""Keeps float16 and 4-bit weights as narrow in the file as they are in the graph."""

import numpy as np

from nnweave import ops
from nnweave.composites import DequantizeBlocks, Widen
from nnweave.ir import (
    NARROW_TYPES,
    Builder,
    Graph,
    Node,
    TensorType,
    Value,
    apply_rules,
    float16,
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
    if any(isinstance(node.op, Widen | DequantizeBlocks) for node in graph.nodes):
        apply_rules(
            graph := graph.copy(), [_dequantize_halves, _multiply_by_blocks], never_evaluate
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
    if not isinstance(op := weights.op, DequantizeBlocks) or bias.data is None:
        return None
    codes, scales, zeros = weights.operands
    channels, depth = weights.type.static_shape
    is_symmetric = zeros.data is not None and not zeros.type.element.widen(zeros.data).any()
    is_whole = op.axis == 1 and not op.block % LEAST_BLOCK and not depth % op.block
    has_form = (codes.dtype, codes.shape) == (_INT4.dtype, (channels, depth // 2))
    has_scales = (scales.dtype, scales.shape) == (float16, op.blocks) and scales.data is not None
    if not (
        is_symmetric
        and is_whole
        and has_form
        and has_scales
        and np.min(np.asarray(scales.data)) > 0
    ):
        return None
    options = {"keep_num_dims": x.rank != 2, "asymmetric_quantize_inputs": True}
    return b.add(Native(BLOCK_PRODUCT, options, 13, (node.output.type,)), x, codes, bias, scales)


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
