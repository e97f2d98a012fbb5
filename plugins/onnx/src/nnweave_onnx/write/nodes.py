"""Writes the nodes of a legalized graph, each in types that runtimes have kernels for.

An integer layer becomes its float operator between `DequantizeLinear` and `QuantizeLinear`.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nnweave import integer, ops
from nnweave.composites import DequantizeBlocks
from nnweave.errors import UnsupportedError
from nnweave.ir import (
    DType,
    Graph,
    Guard,
    Node,
    Operator,
    TensorType,
    float16,
    float32,
    int32,
    int64,
    uint8,
)
from nnweave_onnx.write import blocks, elementwise, layers, tensors
from nnweave_onnx.write.control import control_flow
from nnweave_onnx.write.graph import GraphWriter, Operand, demand
from nnweave_onnx.write.legalize import InOnnxLayout
from nnweave_onnx.write.values import Values, unsigned

RULES = blocks.RULES | elementwise.RULES | layers.RULES | tensors.RULES

_MOVING = ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.Gather | ops.GatherElements
_KEEPING_SCALE = _MOVING | ops.MaxPool2D | ops.Resize2D | ops.ReduceExtreme | ops.Clip | ops.Pad
_IN_ANY_TYPE = (
    _MOVING | ops.GatherND | ops.Broadcast | ops.Cast | ops.Reinterpret | ops.NonZero
    | ops.DimValues | ops.Iota | ops.ReadDims | ops.And | ops.Or | ops.Xor | ops.Not
    | DequantizeBlocks | blocks.BlockGather
)  # fmt: skip
_IN_BYTES = ops.MaxPool2D | ops.Clip | ops.Pad
_WIDER = {
    **{np.dtype(name): int32 for name in ("bool", "int8", "uint8", "int16", "uint16")},
    np.dtype("uint32"): int64,
    float16: float32,
}
"""The types that all other operators compute in, as runtimes have few narrow kernels."""


def write_graph(g: GraphWriter, graph: Graph, inputs: Sequence[str]) -> list[Operand]:
    """Returns its outputs. What cannot be written is added to the writer's `refusals`."""
    values = Values(g)
    for value, name in zip(graph.inputs, inputs, strict=True):
        values.define(value, Operand(name, value.type))
    for node in graph.nodes:
        g.owner, first = node.origin.name if node.origin else "", len(g.nodes)
        try:
            results = _write_node(g, values, node)
        except UnsupportedError as lack:
            g.refusals.append(f"{node}: {lack}")
            results = [Operand("refused", value.type) for value in node.outputs]
        for value, result in zip(node.outputs, results, strict=True):
            values.define(value, result)
            if value.name and any(result.name in new.output for new in g.nodes[first:]):
                g.renamed[result.name] = g.tensor_names.unique(value.name)
    return _guarded(g, graph.guards, list(map(values.stored, graph.outputs)))


def _guarded(g: GraphWriter, guards: Collection[Guard], outputs: list[Operand]) -> list[Operand]:
    """The same outputs, but a run fails on sizes for which the graph may be wrong.

    ONNX has no assertion. So each output gets an axis whose size is 1 only if all guards hold,
    and loses it again. That copies nothing, and no optimizer can drop it as unused.
    """
    g.owner, margins = "guards", []
    for guard in (guard for guard in guards if not guard.is_remote):
        margin = guard.left - guard.right
        with suppress(UnsupportedError):  # on a size whose nodes were pruned
            margins += [g.ints([1 + m]) for m in (margin, -margin)[: 1 + guard.exact]]
    if not margins:
        return outputs
    holds = g.add("Max", g.add("Min", g.ints([1]), *margins), g.ints([0]))
    shapes = [g.add("Concat", holds, g.add("Shape", y), axis=0) for y in outputs]
    g.owner = "this file is not for these sizes; convert the model again with --shape"
    return [
        Operand(g.add("Squeeze", g.add("Reshape", y, shape, allowzero=1), g.ints([0])), y.type)
        for y, shape in zip(outputs, shapes, strict=True)
    ]


def _write_node(g: GraphWriter, values: Values, node: Node) -> list[Operand]:
    op = node.op.op if isinstance(node.op, InOnnxLayout) else node.op
    types = [value.type for value in node.outputs]
    if types and all(y.is_static and y.size == 0 for y in types):
        return [Operand("", y, np.empty(y.static_shape, y.dtype)) for y in types]
    if isinstance(op, ops.Dequantize):
        (x,), readers = node.inputs, [user.op for user in node.output.users]
        if all(isinstance(reader, InOnnxLayout) for reader in readers):
            return [values.float_weights(x)]
        return [values.real(x)]
    if isinstance(op, ops.Quantize):
        return [values.requantized(node.inputs[0], unsigned(types[0]))]
    if isinstance(op, ops.Clip) and (y := unsigned(types[0])).quant and y.dtype == uint8:
        # On the stored bytes, since ONNX Runtime does not fuse a QDQ group of Clip.
        return _apply(g, op, [y], [values.requantized(node.inputs[0], y)])
    demand(type(op) in RULES or node.subgraphs, f"there is no rule to write {op.kind}")
    if _is_in_reals(op, node):
        return [_in_reals(g, values, op, node)]
    operands = list(map(values.stored, node.inputs))
    if node.subgraphs:
        return list(map(Operand, control_flow(g, op, operands, write_graph), types))
    if isinstance(op, ops.FullyConnected) and layers.rounds_its_input(*operands[:2]):
        return [Operand(g.name(layers.dynamic_range(g, *operands)), types[0])]
    if isinstance(op, ops.Weighted) and not node.inputs[0].quant:
        operands[1] = values.float_weights(node.inputs[1])
    elif isinstance(op, ops.Linear) and node.inputs[0].quant:
        return _apply(g, op, types, operands)  # it gives raw integer sums
    takes_bytes = isinstance(op, _IN_BYTES) and types[0].dtype.name in ("int8", "uint8")
    fits = takes_bytes or isinstance(op, _IN_ANY_TYPE)
    return (_apply if fits else _in_wider_types)(g, op, types, operands)


def _apply(
    g: GraphWriter, op: Operator, types: Sequence[TensorType], operands: Sequence[Operand]
) -> list[Operand]:
    results = RULES[type(op)](g, op, types[0] if len(types) == 1 else types, *operands)
    pairs = zip(results if isinstance(results, list) else [results], types, strict=True)
    return [Operand(g.name(x), y) for x, y in pairs]


def _in_wider_types(
    g: GraphWriter, op: Operator, types: Sequence[TensorType], operands: Sequence[Operand]
) -> list[Operand]:
    def cast(x: Operand, dtype: DType) -> Operand:
        return (
            x if x.dtype == dtype else Operand(g.name(g.cast(x, dtype)), TensorType(dtype, x.shape))
        )

    conditions = int(isinstance(op, ops.Where))
    widened = (cast(x, _WIDER.get(x.dtype, x.dtype)) for x in operands[conditions:])
    if isinstance(op, ops.Clip) and types[0].dtype.kind != "f":
        op = ops.Clip(*integer.clip_bounds(op, types[0]))
    wide = [TensorType(_WIDER.get(y.dtype, y.dtype), y.shape) for y in types]
    results = _apply(
        g, op, types if isinstance(op, ops.Comparison) else wide, [*operands[:conditions], *widened]
    )
    if (
        isinstance(op, ops.ReduceExtreme)
        and (y := types[0]).dtype.kind != "f"
        and y.dtype in _WIDER
    ):
        # With no elements, it gives an end of the narrow type's range.
        ends = (0, 1) if y.dtype.kind == "b" else integer.clip_bounds(ops.Clip(), y)
        results = _apply(g, ops.Clip(*ends), wide, results)
    return [cast(x, y.dtype)._replace(type=y) for x, y in zip(results, types, strict=True)]


def _is_in_reals(op: Operator, node: Node) -> bool:
    """Whether the node is written between conversions, rather than on the stored integers."""
    if len(node.outputs) != 1 or not (quant := node.output.quant):
        return False
    if getattr(op, "quant", None):
        return not isinstance(op, ops.Reinterpret)
    return isinstance(op, _KEEPING_SCALE) and node.output.dtype.itemsize <= 2 and quant.axis is None


def _in_reals(g: GraphWriter, values: Values, op: Operator, node: Node) -> Operand:
    y = node.output.type
    if isinstance(op, ops.Weighted):
        x, w, bias = node.inputs
        operands = [values.activation(x), values.weights(w), values.bias(x, w, bias)]
    else:
        operands = list(map(values.activation, node.inputs))
    if isinstance(op, ops.Pad):
        op = replace(op, value=float(integer.dequantize(np.array(op.value), y)))
    if isinstance(op, ops.Resize2D):
        op = replace(op, fill=float(integer.dequantize(np.array(op.fill), y)))
    (real,) = _apply(g, op, [TensorType(float32, y.shape)], operands)
    return values.quantize(real, unsigned(y))
