"""Builds the layers whose activations are float, on weights that are stored in fewer bits."""

from dataclasses import dataclass, field

import numpy as np

from nnweave import ops
from nnweave.composites import DequantizeBlocks, Widen
from nnweave.ir import (
    NARROW_TYPES,
    Array,
    Builder,
    Node,
    Quantization,
    Value,
    float16,
    float32,
    int8,
)
from nnweave_quantize.layers import has_large_weights
from nnweave_quantize.rebuilding import named_as
from nnweave_quantize.rounding import BLOCK, Rounder
from nnweave_quantize.schemes import Precision, stored, weight_quantization

MIN_ROW = 32
"""A table's rows each have a scale of their own if they are so long that it adds little."""


def can_store(node: Node, precision: Precision) -> bool:
    if not has_large_weights(node):
        return precision == "float"
    weights = _weights(node).data
    assert weights is not None
    if precision == "int4":
        return isinstance(node.op, ops.FullyConnected) and weights.shape[1] % BLOCK == 0
    if precision == "float16":
        return bool(np.abs(weights).max() <= np.finfo(float16).max)
    return precision != "dynamic" or isinstance(node.op, ops.FullyConnected | ops.Conv2D)


def _weights(node: Node) -> Value:
    return node.inputs[0 if isinstance(node.op, ops.Gather) else 1]


@dataclass
class Storage:
    rounder: Rounder
    _tables: dict[tuple[Value, bool], tuple[Array, Quantization]] = field(default_factory=dict)

    def layer(self, b: Builder, node: Node, precision: Precision, operands: list[Value]) -> Value:
        """`operands` stand for the node's own."""
        if precision == "float16":
            original = _weights(node)
            halves = named_as(b.constant(np.asarray(original.data), float16), original)
            operands[node.inputs.index(original)] = b.add(Widen(), halves)
            return b.add(node.op, *operands)
        if isinstance(node.op, ops.Gather):
            return self._look_up(b, node, node.op, operands[1])
        x, smoothing = operands[0], None
        if precision == "dynamic" and (smoothing := self.rounder.smoothing(node)):
            centred = b.add(ops.Sub(), x, b.constant(smoothing.mean))
            x = b.add(ops.Mul(), centred, b.constant(smoothing.factors))
        if precision == "int4":
            rounded = self.rounder.by_block(node)
            weights = _from_blocks(b, rounded.weights, b.constant(np.asarray(rounded.block_scales)))
        else:
            rounded = self.rounder.by_channel(node, smoothing=smoothing)
            weights = rounded.constant()
            weights = weights if precision == "dynamic" else b.add(ops.Dequantize(), weights)
        bias = b.constant(node.inputs[2].data + rounded.offsets, float32)
        return b.add(node.op, x, weights, bias)

    def _look_up(self, b: Builder, node: Node, op: ops.Gather, indices: Value) -> Value:
        table = node.inputs[0]
        assert table.data is not None
        by_row = op.axis == 0 and table.data[0].size >= MIN_ROW
        if (table, by_row) not in self._tables:
            rows = table.data.reshape(len(table.data) if by_row else 1, -1)
            quant = weight_quantization(rows, int8, None)
            codes = stored(rows, int8, quant).data
            assert codes is not None
            self._tables[table, by_row] = codes.reshape(table.data.shape), quant
        codes, quant = self._tables[table, by_row]
        if quant.axis is None:
            return b.add(ops.Dequantize(), b.add(op, b.constant(codes, quant=quant), indices))
        steps = b.add(
            ops.Dequantize(), b.add(op, b.constant(codes, quant=Quantization.of(1)), indices)
        )
        return b.add(ops.Mul(), steps, b.add(op, b.constant(quant.arrays(table.rank)[0]), indices))


def _from_blocks(b: Builder, codes: Value, scales: Value) -> Value:
    assert codes.data is not None
    nibbles = codes.data.view(np.uint8) & 15
    pairs = np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4)
    op = DequantizeBlocks(codes.shape, 1, BLOCK, int8_activations=True)
    packed = b.constant(pairs.view(NARROW_TYPES["int4"].dtype))
    return b.add(op, packed, scales, b.constant(0, int8))
