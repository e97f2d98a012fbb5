"""Rebuilds a float graph with quantized tensors.

An integer node is put between `Dequantize` and `Quantize`, and the core's `simplify` then folds
the groups into integer operators, as it does for a file that came in that form.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nnweave import ImportedGraph, integer, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Builder, Node, Value, int8
from nnweave.ops import accumulator_dtype
from nnweave.passes import simplify
from nnweave_quantize.layers import is_real
from nnweave_quantize.plan import QuantizationPlan
from nnweave_quantize.schemes import Scheme, stored, stored_weights

MAX_BIAS_STEPS = {1: 2.0**29, 2: 2.0**44}
"""By bytes of an activation. They leave room for the products in TFLite's accumulators."""
MIN_RESCALE = 2.0**-28
"""Fixed-point kernels cannot scale an accumulator down by much more."""
LEAST_WEIGHT_SCALE = 1e-12


@dataclass
class _Rebuilder:
    """Copies one graph; subclasses override how an input, a node or an output is copied.

    `means` has the mean of each input channel of the layers whose biases are to be corrected.
    """

    b: Builder
    scheme: Scheme
    means: Mapping[str, Array]
    _copies: dict[Value, Value] = field(default_factory=dict, init=False)

    def rebuild(self, imported: ImportedGraph) -> ImportedGraph:
        old, new = imported.graph, self.b.graph
        new.states = list(old.states)
        new.guards = dict(old.guards)
        # The model's own inputs and outputs come first, and those of its states follow.
        input_count, output_count = len(imported.input_names), len(imported.output_names)
        for value in old.inputs[:input_count]:
            self._copies[value] = self.input(value)
        for state in old.inputs[input_count:]:
            self._copies[state] = self.b.input(state.type, state.name)
        for node in old.nodes:
            with self.b.source(*node.origins):
                self._copies.update(zip(node.outputs, self.node(node), strict=True))
        outputs, states = old.outputs[:output_count], old.outputs[output_count:]
        new.set_outputs([*map(self.output, outputs), *map(self.find, states)])
        new.prune()
        return replace(imported, graph=new)

    def find(self, value: Value) -> Value:
        if value not in self._copies:
            self._copies[value] = Value(value.type, value.data, labels=list(value.labels))
        return self._copies[value]

    def input(self, value: Value) -> Value:
        return self.b.input(value.type, value.name)

    def output(self, value: Value) -> Value:
        return self.find(value)

    def node(self, node: Node) -> list[Value]:
        results = self.b.add_all(node.op, *map(self.find, node.inputs))
        return list(map(_named_as, results, node.outputs))

    def weights_and_bias(self, node: Node, least_scales: Array) -> tuple[Value, Array]:
        """The bias makes up for the mean effect of rounding the weights."""
        x, w, bias = node.inputs
        assert w.data is not None and bias.data is not None
        weights = _named_as(stored_weights(w.data, self.scheme.weights, least_scales), w)
        mean = self.means.get(x.name)
        if mean is None or not np.isfinite(mean).all() or isinstance(node.op, ops.ConvTranspose2D):
            return weights, bias.data
        assert weights.data is not None
        groups = node.op.groups if isinstance(node.op, ops.Convolution) else 1
        errors = integer.dequantize(weights.data, weights.type) - w.data
        shifts = errors.reshape(groups, -1, errors.shape[-1]) @ mean.reshape(groups, -1, 1)
        return weights, bias.data - shifts.reshape(len(errors), -1).sum(axis=1)


def _named_as(new: Value, old: Value) -> Value:
    new.labels = list(old.labels)
    return new


@dataclass
class WeightQuantizer(_Rebuilder):
    """Stores the weights of `layers` as integers, and leaves activations in float."""

    layers: Collection[Node]

    def node(self, node: Node) -> list[Value]:
        b = self.b
        if node not in self.layers:
            return super().node(node)
        if isinstance(node.op, ops.Gather):
            table, indices = node.inputs
            assert table.data is not None
            whole = stored_weights(table.data[None], int8, np.array([LEAST_WEIGHT_SCALE]))
            assert whole.data is not None
            rows = b.add(node.op, b.constant(whole.data[0], quant=whole.quant), self.find(indices))
            return [_named_as(b.add(ops.Dequantize(), rows), node.output)]
        x, w, _ = node.inputs
        weights, offsets = self.weights_and_bias(node, np.array([LEAST_WEIGHT_SCALE]))
        if self.scheme.dequantizes_weights:
            weights = b.add(ops.Dequantize(), weights)
        result = b.add(node.op, self.find(x), weights, b.constant(offsets, w.dtype))
        return [_named_as(result, node.output)]


@dataclass
class FullQuantizer(_Rebuilder):
    """Makes integer operators of the nodes that the plan names."""

    plan: QuantizationPlan
    integer_io: bool

    def rebuild(self, imported: ImportedGraph) -> ImportedGraph:
        rebuilt = super().rebuild(imported)
        simplify(rebuilt.graph, self.b.evaluate)
        return rebuilt

    def input(self, value: Value) -> Value:
        if not (self.integer_io and is_real(value)):
            return super().input(value)
        self._check_edge(value)
        quantize = self._quantizer(value)
        type_ = replace(value.type, dtype=quantize.dtype, quant=quantize.quant)
        return self.b.add(ops.Dequantize(), self.b.input(type_, value.name))

    def output(self, value: Value) -> Value:
        if not (self.integer_io and is_real(value)):
            return self.find(value)
        self._check_edge(value)
        return self._stored(value)

    def node(self, node: Node) -> list[Value]:
        b = self.b
        if node not in self.plan.integer:
            return super().node(node)
        if isinstance(node.op, ops.Weighted):
            result = self._weighted(node.op, node)
        else:
            operands = [self._rounded(v) if is_real(v) else self.find(v) for v in node.inputs]
            result = b.add(self._quantizer(node.output), b.add(node.op, *operands))
        if not self.plan.is_clamped_early(node.output):  # else it is no longer that tensor
            _named_as(result, node.output)
        return [b.add(ops.Dequantize(), result)]

    def _check_edge(self, value: Value) -> None:
        if objection := self.plan.objection(value):
            raise UnsupportedError(
                f"{value} cannot be an integer input or output, as it {objection}; "
                "leave the inputs and outputs in float"
            )

    def _quantizer(self, value: Value) -> ops.Quantize:
        return ops.Quantize(self.plan.dtype, self.plan.quantization(value))

    def _stored(self, value: Value) -> Value:
        quantize = self._quantizer(value)
        if value.data is not None:
            return stored(value.data, quantize.dtype, quantize.quant)
        return self.b.add(quantize, self.find(value))

    def _rounded(self, value: Value) -> Value:
        return self.b.add(ops.Dequantize(), self._stored(value))

    def _weighted(self, op: ops.Weighted, node: Node) -> Value:
        """Built outright, as folding would refuse a bias that float32 cannot hold to a step.

        A channel whose weights are next to nothing gets a scale at which its bias still fits.
        """
        x, bias = self._stored(node.inputs[0]), node.inputs[2].data
        assert x.quant and bias is not None
        quant = self.plan.quantization(node.output)
        fitting = np.abs(bias, dtype=float) / MAX_BIAS_STEPS[x.dtype.itemsize]
        least_scales = np.maximum(fitting, MIN_RESCALE * quant.scale) / x.quant.scale
        weights, offsets = self.weights_and_bias(node, least_scales)
        step = x.quant.scale * np.array(integer.quantization(weights.type).scales)
        steps = self.b.constant(np.rint(offsets / step), accumulator_dtype(x.type))
        return self.b.add(replace(op, quant=quant), x, weights, steps)
