"""Rebuilds a float graph with quantized tensors.

An integer node is put between `Dequantize` and `Quantize`, and the core's `simplify` then folds
the groups into integer operators, as it does for a file that came in that form.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnweave import ImportedGraph, integer, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import DType, Node, Value, int8, int16, uint8
from nnweave.ops import accumulator_dtype
from nnweave.passes import simplify
from nnweave_quantize.layers import is_real
from nnweave_quantize.plan import QuantizationPlan
from nnweave_quantize.rebuilding import Rebuilder, named_as
from nnweave_quantize.schemes import Precision, stored
from nnweave_quantize.storage import Storage

MAX_BIAS_STEPS = {1: 2.0**29, 2: 2.0**44}
"""By bytes of an activation. They leave room for the products in TFLite's accumulators."""
MIN_RESCALE = 2.0**-28
"""Fixed-point kernels cannot scale an accumulator down by much more."""


@dataclass
class WeightQuantizer(Rebuilder):
    """Stores the weights of `layers` in their precisions, and leaves activations in float."""

    storage: Storage
    layers: Mapping[Node, Precision]

    def node(self, node: Node) -> list[Value]:
        if node not in self.layers:
            return super().node(node)
        operands = list(map(self.find, node.inputs))
        return [
            named_as(self.storage.layer(self.b, node, self.layers[node], operands), node.output)
        ]


@dataclass
class FullQuantizer(WeightQuantizer):
    """Also makes integer operators of the nodes that the plan names."""

    plan: QuantizationPlan
    integer_edges: Collection[Value]

    def rebuild(self, imported: ImportedGraph) -> ImportedGraph:
        rebuilt = super().rebuild(imported)
        simplify(rebuilt.graph, self.b.evaluate, keep_quantized_weights=True)
        return rebuilt

    def input(self, value: Value) -> Value:
        if not (value in self.integer_edges and is_real(value)):
            return super().input(value)
        quantize = self._edge_quantizer(value)
        type_ = replace(value.type, dtype=quantize.dtype, quant=quantize.quant)
        return self.b.add(ops.Dequantize(), self.b.input(type_, value.name))

    def output(self, value: Value) -> Value:
        if not (value in self.integer_edges and is_real(value)):
            return self.find(value)
        return self._stored(value, self._edge_quantizer(value).dtype)

    def node(self, node: Node) -> list[Value]:
        b = self.b
        if (dtype := self.plan.integer.get(node)) is None:
            return super().node(node)
        if isinstance(node.op, ops.Weighted):
            result = self._weighted(node.op, node, dtype)
        else:
            operands = [
                b.add(ops.Dequantize(), self._stored(v, dtype)) if is_real(v) else self.find(v)
                for v in node.inputs
            ]
            result = b.add(self._quantizer(node.output, dtype), b.add(node.op, *operands))
        if not self.plan.is_clamped_early(node.output):  # else it is no longer that tensor
            named_as(result, node.output)
        return [b.add(ops.Dequantize(), result)]

    def _edge_quantizer(self, value: Value) -> ops.Quantize:
        plan = self.plan
        dtype = int16 if plan.objection(value, plan.dtype) and not plan.has_float else plan.dtype
        if objection := plan.objection(value, dtype):
            raise UnsupportedError(
                f"{value} cannot be an integer input or output, as it {objection}; "
                "leave the inputs and outputs in float"
            )
        return self._quantizer(value, dtype)

    def _quantizer(self, value: Value, dtype: DType) -> ops.Quantize:
        return ops.Quantize(dtype, self.plan.quantization(value, dtype))

    def _stored(self, value: Value, dtype: DType) -> Value:
        quantize = self._quantizer(value, dtype)
        if value.data is not None:
            return stored(value.data, dtype, quantize.quant)
        return self.b.add(quantize, self.find(value))

    def _weighted(self, op: ops.Weighted, node: Node, dtype: DType) -> Value:
        """Built outright, as folding would refuse a bias that float32 cannot hold to a step.

        A channel whose weights are next to nothing gets a scale at which its bias still fits.
        """
        x, bias = self._stored(node.inputs[0], dtype), node.inputs[2].data
        assert x.quant and bias is not None
        quant = self.plan.quantization(node.output, dtype)
        fitting = np.abs(bias, dtype=float) / MAX_BIAS_STEPS[dtype.itemsize]
        least_scales = np.maximum(fitting, MIN_RESCALE * quant.scale) / x.quant.scale
        rounded = self.storage.rounder.by_channel(
            node, uint8 if dtype == uint8 else int8, least_scales
        )
        step = x.quant.scale * np.array(integer.quantization(rounded.weights.type).scales)
        steps = self.b.constant(np.rint((bias + rounded.offsets) / step), accumulator_dtype(x.type))
        return self.b.add(replace(op, quant=quant), x, rounded.constant(), steps)
