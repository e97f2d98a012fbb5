"""Rewrites a graph into the operators and layouts that ONNX has."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnweave import compose, ops
from nnweave.composites import (
    DecodeBlocks,
    DequantizeBlocks,
    LogSoftmax,
    PackedFullyConnected,
    PackedGather,
)
from nnweave.ir import (
    Builder,
    Composite,
    Evaluator,
    Graph,
    Node,
    Operator,
    TensorType,
    Value,
    apply_rules,
    float32,
    maximum,
    operator,
    product,
    rewrite,
)
from nnweave.passes import simplify
from nnweave_onnx.write import blocks

_UNMIRRORED = {"symmetric": 0, "reflect": 1}
"""For each mode of padding, how many elements at each end are not repeated."""


@operator
class InOnnxLayout(Operator):
    """`op` on channels-first images, and on weights in the order of ONNX's operator."""

    folds = False
    op: Operator
    result: TensorType

    @property
    def symbols(self) -> frozenset[str]:
        return super().symbols | self.op.symbols

    def infer(self, *_: TensorType) -> TensorType:
        return self.result


@operator
class LayerNorm(Operator):
    """`Normalize`, times a gain, perhaps plus a bias."""

    folds = False
    epsilon: float

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return x


def legalized(graph: Graph, evaluate: Evaluator) -> Graph:
    """A copy. Simplifying cancels the transpositions between one image operator and the next."""
    graph = _deep_copy(graph)
    apply_rules(graph, (_decompose, _without_python, _channels_first), evaluate)
    simplify(graph, evaluate, keep_quantized_weights=True)
    apply_rules(graph, _RULES, evaluate)
    return graph


def _deep_copy(graph: Graph) -> Graph:
    graph = graph.copy()
    for node in graph.nodes:
        bodies = {key: x for key, x in node.op.attributes.items() if isinstance(x, Graph)}
        if bodies:
            node.op = replace(node.op, **{key: _deep_copy(x) for key, x in bodies.items()})
    return graph


@rewrite(Composite)
def _decompose(b: Builder, node: Node) -> Value | None:
    """All but those that ONNX has. Packed weights part from their readers, and stay packed."""
    match node.op, node.inputs:
        case LogSoftmax(), _:
            return None
        case PackedFullyConnected(weights, transposed), (x, bias, *stored):
            w = compose.transpose(b, b.add(weights, *stored), (1, 0) if transposed else (0, 1))
            return b.add(ops.FullyConnected(), x, w, bias)
        case PackedGather(weights), (indices, *stored):
            return b.add(ops.Gather(0), b.add(weights, *stored), indices)
        case DequantizeBlocks() | DecodeBlocks(), _ if blocks.fits(node):
            return None
        case Composite() as op, inputs:
            with b.guarding():
                return op.decompose(b, *inputs)
    return None


@rewrite(ops.Custom)
def _without_python(b: Builder, node: Node) -> Sequence[Value] | None:
    assert isinstance(node.op, ops.Custom)
    return node.op.decompose(b, node) if node.op.decompose and not node.symbols else None


@rewrite(ops.Windowed, ops.Resize2D)
def _channels_first(b: Builder, node: Node) -> Value:
    op, (x, *parameters), y = node.op, node.inputs, node.output.type
    if isinstance(op, ops.ConvTranspose2D):
        parameters = _spreading_filter(b, x, op.groups, *parameters)
    elif parameters:
        parameters[0] = compose.channels_first(b, parameters[0])
    planar = InOnnxLayout(op, y.with_shape(y.shape[axis] for axis in (0, 3, 1, 2)))
    return compose.channels_last(b, b.add(planar, compose.channels_first(b, x), *parameters))


def _spreading_filter(b: Builder, x: Value, groups: int, w: Value, bias: Value) -> list[Value]:
    """As `[input channels, output channels / groups, height, width]`, and its bias."""
    outputs, height, width, depth = w.shape
    if groups == 1:
        return [compose.transpose(b, w, (3, 0, 1, 2)), bias]
    if w.quant and w.quant.axis is not None and (outputs, depth) != (groups, 1):
        # No one axis will have its scales.
        if x.quant:
            steps = b.constant(np.multiply(w.quant.scales, x.quant.scale), float32)
            bias = b.add(ops.Mul(), compose.cast(b, bias, float32), steps)
        w = b.add(ops.Dequantize(), w)
    w = compose.reshape_to(b, w, (groups, outputs // groups, height, width, depth))
    w = compose.transpose(b, w, (0, 4, 1, 2, 3))
    return [compose.reshape_to(b, w, (groups * depth, outputs // groups, height, width)), bias]


@rewrite(ops.FullyConnected)
def _matrix_product(b: Builder, node: Node) -> Value | None:
    """An integer layer is left for `Gemm`, the one product that fuses with its bias."""
    (x, w, bias), y = node.inputs, node.output
    if not y.quant:
        return b.add(InOnnxLayout(node.op, y.type), x, compose.transpose(b, w, (1, 0)), bias)
    if x.rank == 2:
        return None
    rows = compose.reshape_to(b, x, (product(x.shape[:-1]), x.shape[-1]))
    return compose.reshape_to(b, b.add(node.op, rows, w, bias), y.shape)


@rewrite(ops.Transpose)
def _transpose_stored(b: Builder, node: Node) -> Value | None:
    """Runtimes fuse a layer with its weights only if nothing lies between the two."""
    (w,) = node.inputs
    if isinstance(w.op, ops.Dequantize) and w.operands[0].data is not None:
        return b.add(w.op, b.add(node.op, *w.operands))
    return None


@rewrite(ops.Normalize)
def _layer_norm(b: Builder, node: Node) -> Value | None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Normalize)
    if op.centre:
        return b.add(LayerNorm(op.epsilon), x, compose.full(b, x.shape[-1:], 1, x.dtype))
    mean_square = b.add(ops.ReduceMean((x.rank - 1,)), compose.apply(b, ops.Pow(), x, 2))
    spread = b.add(ops.Sqrt(), compose.apply(b, ops.Add(), mean_square, op.epsilon))
    return b.add(ops.Div(), x, spread)


@rewrite(ops.Mul, ops.Add)
def _into_layer_norm(b: Builder, node: Node) -> Value | None:
    for norm, other in (node.inputs, node.inputs[::-1]):
        if not (isinstance(norm.op, LayerNorm) and norm.only_user and len(norm.operands) == 2):
            continue
        x, gain = norm.operands
        is_by_channel = other.shape[-1:] == (other.type.size,) == gain.shape
        if other.data is not None and is_by_channel and other.rank <= x.rank:
            other = compose.reshape_to(b, other, gain.shape)
            if isinstance(node.op, ops.Add):
                return b.add(norm.op, x, gain, other)
            return b.add(norm.op, x, b.add(node.op, gain, other))
    return None


@rewrite(ops.Pad)
def _mirror_by_gathering(b: Builder, node: Node) -> Value | None:
    """ONNX has no symmetric padding, and runtimes reflect or wrap only once."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Pad)
    is_short = all(
        maximum(pad + 1, dim) == dim or pad == 0
        for pads, dim in zip(op.pads, x.shape, strict=True)
        for pad in pads
    )
    if op.mode in ("constant", "edge") or (op.mode != "symmetric" and is_short):
        return None
    for axis, (old, new) in enumerate(zip(x.shape, node.output.shape, strict=True)):
        if old != new:
            ends = _UNMIRRORED.get(op.mode)
            period = old if ends is None else maximum(2 * (old - ends), 1)
            index = b.add(ops.Sub(), b.add(ops.Iota(new)), b.from_dims(op.pads[axis][0]))
            index = b.add(ops.FloorMod(), index, b.from_dims(period))
            if ends is not None:
                back = b.add(ops.Sub(), b.from_dims(period - 1 + ends), index)
                index = b.add(ops.Minimum(), index, back)
            x = b.add(ops.Gather(axis), x, index)
    return x


@rewrite(ops.Gather)
def _batched_gather(b: Builder, node: Node) -> Value | None:
    op, (x, indices) = node.op, node.inputs
    assert isinstance(op, ops.Gather)
    if not (batch := op.batch_axes):
        return None
    x, count = compose.move_axis(b, x, op.axis, batch), indices.rank
    y = b.add(ops.GatherND(batch), x, compose.unsqueeze(b, indices, [-1]))
    end = count + op.axis - batch
    order = np.r_[:batch, count:end, batch:count, end : y.rank]
    return compose.transpose(b, y, order)


_RULES = (
    *(_decompose, _channels_first, _matrix_product, _transpose_stored),
    *(_layer_norm, _into_layer_norm, _mirror_by_gathering, _batched_gather),
    *blocks.REWRITES,
)
