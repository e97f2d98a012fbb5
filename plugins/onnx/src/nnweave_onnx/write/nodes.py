"""Writes the nodes of a legalized graph, each in types that runtimes have kernels for.

An integer layer becomes its float operator between `DequantizeLinear` and `QuantizeLinear`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from nnweave import integer, ops
from nnweave.composites import DequantizeBlocks
from nnweave.errors import UnsupportedError
from nnweave.ir import (
    Array,
    DType,
    Graph,
    Node,
    Operator,
    Quantization,
    TensorType,
    Value,
    bool_,
    float16,
    float32,
    int8,
    int32,
    int64,
    uint8,
)
from nnweave_onnx.elements import stored_as
from nnweave_onnx.schema import Proto
from nnweave_onnx.write import blocks, elementwise, layers, tensors
from nnweave_onnx.write.graph import GraphWriter, Input, Operand, demand, value_info
from nnweave_onnx.write.legalize import InOnnxLayout

RULES = blocks.RULES | elementwise.RULES | layers.RULES | tensors.RULES

MIN_NARROWED = 256
"""A float32 constant of this many elements is stored in 16 bits if they hold it exactly."""
_MOVING = ops.Reshape | ops.Transpose | ops.Slice | ops.Concat | ops.Gather | ops.GatherElements
_IN_ANY_TYPE = (
    _MOVING | ops.GatherND | ops.Broadcast | ops.Cast | ops.Reinterpret | ops.NonZero
    | ops.DimValues | ops.Iota | ops.ReadDims | ops.And | ops.Or | ops.Xor | ops.Not
    | DequantizeBlocks | blocks.BlockGather
)  # fmt: skip
_WIDER = {
    **{np.dtype(name): int32 for name in ("bool", "int8", "uint8", "int16", "uint16")},
    np.dtype("uint32"): int64,
    float16: float32,
}
"""Few kernels compute in the narrow types."""
_SELECTING = _MOVING | ops.MaxPool2D | ops.Resize2D | ops.ReduceExtreme
"""They keep their input's quantization, and runtimes drop the pair of conversions around them."""


class NodeWriter:
    """Writes one graph. `refusals` collects what cannot be written, also in subgraphs."""

    def __init__(self, g: GraphWriter, refusals: list[str]) -> None:
        self.g, self.refusals = g, refusals
        self._tensors: dict[Value, Operand] = {}
        self._converted: dict[tuple[Value, DType], Operand] = {}

    def write(self, graph: Graph, inputs: Sequence[str]) -> None:
        for value, name in zip(graph.inputs, inputs, strict=True):
            self._define(value, Operand(name, value.type))
        for node in graph.nodes:
            self.g.owner = node.origin.name if node.origin else ""
            first = len(self.g.nodes)
            try:
                results = self._node(node)
            except UnsupportedError as lack:
                self.refusals.append(f"{node}: {lack}")
                results = [Operand("refused", value.type) for value in node.outputs]
            for value, result in zip(node.outputs, results, strict=True):
                self._define(value, result)
                if value.name and any(result.name in new.output for new in self.g.nodes[first:]):
                    self.g.renamed[result.name] = self.g.tensor_names.unique(value.name)

    def stored(self, value: Value) -> Operand:
        """The tensor in its own element type."""
        x = self._find(value)
        return x if x.dtype == value.dtype else self._requantized(value, value.type)

    def _define(self, value: Value, x: Operand) -> None:
        self._tensors[value] = x
        if x.name:
            self.g.note_sizes(x.name, x.type)

    def _find(self, value: Value) -> Operand:
        if value not in self._tensors:
            assert value.data is not None
            self._tensors[value] = Operand(self._narrowed(value.data), value.type, value.data)
        return self._tensors[value]

    def _narrowed(self, data: Array) -> str:
        """Runtimes widen such a constant as they load. Others get their name when first used."""
        if data.dtype == float32 and data.size >= MIN_NARROWED and data.ndim > 1:
            for dtype in (float16, stored_as("bfloat16")):
                with np.errstate(over="ignore"):
                    if all((part.astype(dtype) == part).all() for part in (data.flat[:64], data)):
                        return self.g.name(self.g.cast(data.astype(dtype), float32))
        return ""

    def _node(self, node: Node) -> list[Operand]:
        op = node.op.op if isinstance(node.op, InOnnxLayout) else node.op
        types = [value.type for value in node.outputs]
        if types and all(y.is_static and y.size == 0 for y in types):
            return [Operand("", y, np.empty(y.static_shape, y.dtype)) for y in types]
        if isinstance(op, ops.Dequantize):
            return [self._real(node.inputs[0])]
        if isinstance(op, ops.Quantize):
            return [self._quantize(self._real(node.inputs[0]), _unsigned(types[0]))]
        if node.subgraphs:
            return list(map(Operand, self._control(op, list(map(self.stored, node.inputs))), types))
        demand(type(op) in RULES, f"ONNX has nothing like {op.kind}")
        if _is_in_reals(op, node):
            return [self._in_reals(op, node)]
        operands = list(map(self.stored, node.inputs))
        if isinstance(op, ops.Linear) and operands[0].type.quant:
            return self._apply(op, types, operands)
        if isinstance(op, ops.Weighted):
            operands[1] = self._real(node.inputs[1])
        is_bytes_in_pool = isinstance(op, ops.MaxPool2D | ops.Clip | ops.Pad) and types[
            0
        ].dtype in (int8, uint8)
        if isinstance(op, _IN_ANY_TYPE) or is_bytes_in_pool:
            return self._apply(op, types, operands)
        return self._in_wider_types(op, types, operands)

    def _apply(
        self, op: Operator, types: Sequence[TensorType], operands: Sequence[Operand]
    ) -> list[Operand]:
        results = RULES[type(op)](self.g, op, types[0] if len(types) == 1 else types, *operands)
        tensors = results if isinstance(results, list) else [results]
        return [Operand(self.g.name(x), y) for x, y in zip(tensors, types, strict=True)]

    def _in_wider_types(
        self, op: Operator, types: Sequence[TensorType], operands: Sequence[Operand]
    ) -> list[Operand]:
        def widened(x: Operand) -> Operand:
            return self._cast(x, _WIDER.get(x.dtype, x.dtype))

        kept = 1 if isinstance(op, ops.Where) else 0
        operands = [*operands[:kept], *map(widened, operands[kept:])]
        if isinstance(op, ops.Clip) and types[0].dtype.kind != "f":
            op = ops.Clip(*integer.clip_bounds(op, types[0]))
        wide = [
            y
            if isinstance(op, ops.Comparison)
            else TensorType(_WIDER.get(y.dtype, y.dtype), y.shape)
            for y in types
        ]
        results = zip(self._apply(op, wide, operands), types, strict=True)
        return [self._cast(x, y.dtype)._replace(type=y) for x, y in results]

    def _cast(self, x: Operand, dtype: DType) -> Operand:
        if x.dtype == dtype:
            return x
        return Operand(self.g.name(self.g.cast(x, dtype)), TensorType(dtype, x.shape))

    def _in_reals(self, op: Operator, node: Node) -> Operand:
        y = node.output.type
        if isinstance(op, ops.Weighted):
            x, w, bias = node.inputs
            operands = [self._activation(x), self._real(w), self._bias(x, w, bias)]
        else:
            operands = list(map(self._activation, node.inputs))
        if isinstance(op, ops.Resize2D):
            op = replace(op, fill=float(integer.dequantize(np.array(op.fill), y)))
        (real,) = self._apply(op, [TensorType(float32, y.shape)], operands)
        return self._quantize(real, _unsigned(y))

    def _bias(self, x: Value, w: Value, bias: Value) -> Operand:
        steps, real = self.stored(bias), TensorType(float32, bias.shape)
        if not (x.quant and w.quant):
            return steps
        scales = np.float32(x.quant.scale) * np.array(w.quant.scales, float32)
        if bias.dtype == int64:
            return Operand(self.g.add("Mul", self.g.cast(steps, float32), scales), real)
        if scales.size == 1:
            return Operand(self.g.add("DequantizeLinear", steps, scales.reshape(())), real)
        return Operand(self.g.add("DequantizeLinear", steps, scales, axis=0), real)

    def _real(self, value: Value) -> Operand:
        """The tensor in float32, if it is quantized."""
        x = self._find(value)
        if not value.quant:
            return x
        if (value, float32) not in self._converted:
            self._converted[value, float32] = self._dequantize(x)
        return self._converted[value, float32]

    def _activation(self, value: Value) -> Operand:
        """As `_real`, but from uint8, as the operands and result of a layer must be alike."""
        x, unsigned = self._find(value), _unsigned(value.type)
        if x.type == unsigned:
            return self._real(value)
        if x.data is not None:
            return self._dequantize(Operand("", unsigned, x.data.view(uint8) ^ 128))
        return self._dequantize(self._requantized(value, unsigned))

    def _requantized(self, value: Value, y: TensorType) -> Operand:
        if (value, y.dtype) not in self._converted:
            self._converted[value, y.dtype] = self._quantize(self._real(value), y)
        return self._converted[value, y.dtype]

    def _dequantize(self, x: Operand) -> Operand:
        real = TensorType(float32, x.shape)
        if x.dtype.itemsize > 2:
            scales, zeros = integer.quantization(x.type).arrays(real.rank)
            centred = self.g.add("Sub", self.g.cast(x, int64), zeros.astype(int64))
            return Operand(self.g.add("Mul", self.g.cast(centred, float32), scales), real)
        return Operand(self._linear("DequantizeLinear", x, x.type), real)

    def _quantize(self, x: Operand, y: TensorType) -> Operand:
        demand(y.dtype.itemsize <= 2, f"ONNX cannot quantize to {y.dtype}")
        return Operand(self._linear("QuantizeLinear", x, y), y)

    def _linear(self, kind: str, x: Input, stored: TensorType) -> str:
        quant = integer.quantization(stored)
        shape = () if quant.axis is None else -1
        scales, zeros = np.array(quant.scales, float32), np.array(quant.zero_points, stored.dtype)
        return self.g.add(kind, x, scales.reshape(shape), zeros.reshape(shape), axis=quant.axis)

    def _control(self, op: Operator, operands: list[Operand]) -> list[str]:
        g = self.g
        if isinstance(op, ops.If):
            condition, *outer = operands
            then, otherwise = (self._body(body, 0, outer) for body in (op.then, op.otherwise))
            count = len(op.results)
            return g.add_all("If", [condition], count, then_branch=then, else_branch=otherwise)
        if isinstance(op, ops.While):
            count = len(op.results) - op.stacked
            condition, *carried = operands[: 1 + count]
            counters = [TensorType(int64, ()), TensorType(bool_, ())]
            body = self._body(op.body, count, operands[1 + count :], counters, gives_flag=True)
            flag = g.add("Reshape", condition, g.ints(()))
            return g.add_all("Loop", ["", flag, *carried], len(op.results), body=body)
        assert isinstance(op, ops.Scan)
        count, results = op.carried + op.scanned, len(op.body.outputs)
        if not op.scanned:
            counters = [TensorType(int64, ())]
            body = self._body(op.body, count, operands[count:], counters, at=count)
            operands = [
                *operands[:count],
                Operand(
                    g.name(tensors.iota(g, ops.Iota(op.steps), TensorType(int64, (op.steps,)))),
                    counters[0],
                ),
            ]
        else:
            body, operands = self._body(op.body, count, operands[count:]), operands[:count]
        scanned, rows = len(operands) - op.carried, results - op.carried
        return g.add_all(
            "Scan",
            operands,
            results,
            body=body,
            num_scan_inputs=scanned,
            scan_input_directions=[1] * scanned if op.reverse else None,
            scan_output_directions=[1] * rows if op.reverse and rows else None,
        )

    def _body(
        self,
        graph: Graph,
        count: int,
        outer: Sequence[Operand],
        counters: Sequence[TensorType] = (),
        at: int = 0,
        gives_flag: bool = False,
    ) -> Proto:
        """It takes its first `count` inputs with the `counters` put `at`, and sees the `outer`."""
        g = GraphWriter(self.g)
        types = [value.type for value in graph.inputs[:count]]
        own = [(g.tensor_names.unique("input"), type_) for type_ in types]
        taken = [*own[:at], *((g.tensor_names.unique("counter"), t) for t in counters), *own[at:]]
        writer = NodeWriter(g, self.refusals)
        writer.write(graph, [*(name for name, _ in own), *map(g.name, outer)])
        results = list(map(writer.stored, graph.outputs))
        if gives_flag:
            results[0] = Operand(g.add("Reshape", results[0], g.ints(())), TensorType(bool_, ()))
        # Each output must be a tensor of its own, which the body computes.
        given = [(g.add("Identity", x), x.type) for x in results]
        inputs, outputs = ([value_info(*x, sized=False) for x in side] for side in (taken, given))
        return helper.make_graph(g.nodes, graph.name or "body", inputs, outputs)


def _is_in_reals(op: Operator, node: Node) -> bool:
    """Whether the node is written between conversions, rather than on the stored integers."""
    if len(node.outputs) != 1 or not (quant := node.output.quant):
        return False
    if getattr(op, "quant", None) and not isinstance(op, ops.Reinterpret):
        return True
    is_narrow = node.output.dtype.itemsize <= 2
    return isinstance(op, _SELECTING | ops.Clip) and is_narrow and quant.axis is None


def _unsigned(y: TensorType) -> TensorType:
    """The same real numbers in uint8, the only activations that ONNX Runtime fuses on x86."""
    if y.dtype != int8 or not y.quant or y.quant.axis is not None:
        return y
    return TensorType(uint8, y.shape, Quantization.of(y.quant.scale, y.quant.zero_point + 128))
