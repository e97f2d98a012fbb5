"""Finds the dynamic-range layers of ONNX files, which spell out how activations are rounded."""

import warnings

import numpy as np

from nnweave import ops
from nnweave.ir import (
    Builder,
    Evaluator,
    Graph,
    Node,
    Operator,
    Quantization,
    Value,
    apply_rules,
    rewrite,
)


def restore_dynamic_range(graph: Graph, evaluate: Evaluator) -> None:
    """In place, before the graph is simplified."""
    changed: list[Node] = []

    @rewrite(ops.Mul)
    def restore(b: Builder, node: Node) -> Value | None:
        layer = _as_dynamic_range(b, node)
        if layer and not _row_peaks(layer.operands[0]):
            changed.append(node)
        return layer

    apply_rules(graph, [restore, _without_row_peaks], evaluate)
    if changed:
        warnings.warn(
            f"the new file does not hold how {len(changed)} layer(s) round their input, with one "
            "scale for the whole tensor (DynamicQuantizeLinear). They keep their int8 weights and "
            "get a scale for each row, so the answers change; `nnweave compare` says by how much",
            stacklevel=1,
        )


def _row_peaks(x: Value) -> Value | None:
    """What our ONNX writer divides a layer's input by, and multiplies its result by."""
    if x.op != ops.Div():
        return None
    rows, peaks = x.operands
    is_own = _before(peaks, ops.Maximum, ops.ReduceMax, ops.Abs) is rows
    return peaks if is_own and peaks.shape == (*rows.shape[:-1], 1) else None


@rewrite(ops.Mul)
def _without_row_peaks(b: Builder, node: Node) -> Value | None:
    y, peaks = node.inputs
    if not isinstance(y.op, ops.FullyConnected):
        return None
    x, w, bias = y.operands
    if _row_peaks(x) is not peaks or bias.data is None or bias.data.any():
        return None
    return b.add(y.op, x.operands[0], w, bias)


def _as_dynamic_range(b: Builder, node: Node) -> Value | None:
    """For the nodes that `DynamicQuantizeLinear`, `MatMulInteger` and their scaling become."""
    floats, scales = node.inputs
    sums = _before(floats, ops.Cast, ops.Sub)
    steps = sums and _before(sums, ops.FullyConnected, ops.Reinterpret)
    ratio = steps and _before(steps, ops.Cast, ops.Clip, ops.Add, ops.Round)
    if not (sums and ratio and ratio.producer and ratio.op == ops.Div() and scales.op == ops.Mul()):
        return None
    origin, (x, step) = ratio.producer.origin, ratio.operands
    _, w, bias = sums.operands
    own = next((each.data for each in scales.operands if each is not step), None)
    if not (origin and "DynamicQuantize" in origin.kind and step in scales.operands):
        return None
    if own is None or w.data is None or not w.quant or own.ndim > 1 or not (own > 0).all():
        return None
    # The zero point that is taken out of the sums must be the one that was added.
    zero = _before(floats.operands[0].operands[1], ops.Mul, ops.Cast, ops.Cast)
    if not (zero and zero.producer and zero.producer.origin == origin):
        return None
    quant = Quantization.of(own * w.quant.scales, w.quant.zero_points, axis=0)
    weights, zeros = b.constant(w.data, quant=quant), np.zeros(bias.type.static_shape, x.dtype)
    return b.add(ops.FullyConnected(), x, weights, b.constant(zeros))


def _before(value: Value, *kinds: type[Operator]) -> Value | None:
    """Walks back through producers of these kinds, by their first operands."""
    for kind in kinds:
        if not isinstance(value.op, kind):
            return None
        value = value.operands[0]
    return value
