"""What the cpu backend compiles, and why it declines the rest."""

import math
from dataclasses import dataclass

from nnweave import ops
from nnweave.backend import ILayerSupport, Refusal
from nnweave.compiler import MAX_LOOP_DEPTH
from nnweave.compiler.kernels import elementwise
from nnweave.ir import Bindings, Node, Value
from nnweave.ir.dims import symbols_of
from nnweave.ir.types import float16, float32, float64
from nnweave_cpu.lowering.estimates import TYPICAL_EXTENT
from nnweave_cpu.lowering.fusion import VIEWS
from nnweave_cpu.lowering.linear_rules import is_depthwise

MAX_SPREAD = 32
"""How many times larger zeros may make a filter or an image."""
SMALL_BORDER = 1 << 24

_MOVES = (
    *VIEWS,
    ops.Concat,
    ops.Pad,
    ops.Gather,
    ops.GatherElements,
    ops.GatherND,
    ops.ScatterElements,
    ops.ScatterND,
)
_ALWAYS = (
    *_MOVES,
    ops.ReduceSum,
    ops.ReduceMean,
    ops.ReduceProd,
    ops.ReduceMax,
    ops.ReduceMin,
    ops.MaxPool2D,
    ops.AveragePool2D,
    ops.DimValues,
    ops.Iota,
    ops.ArgMax,
    ops.ArgMin,
    ops.TopK,
    ops.CumSum,
    ops.MatMul,
    ops.NonZero,
    ops.NonMaxSuppression,
)


@dataclass(frozen=True)
class LayerSupport(ILayerSupport):
    converts_halves: bool = False

    def check(self, node: Node) -> Refusal | None:
        if self.converts_halves and _is_edge_of_halves(node):
            return None
        reason = _objection(node, depth=0)
        return Refusal(reason) if reason else None


def _is_edge_of_halves(node: Node) -> bool:
    """A float16 model computes in float32, so this is all that it needs of float16."""
    others = [value for value in (*node.inputs, *node.outputs) if value.dtype != float16]
    if isinstance(node.op, ops.Cast) and len(others) == 1:
        # It goes through float32, which would round a float64 twice.
        return others[0].dtype != float64 and not type_objection(others[0])
    return isinstance(node.op, VIEWS) and not others


def _objection(node: Node, depth: int) -> str | None:
    op = node.op
    weights = node.inputs[1:2] if isinstance(op, ops.Weighted) else ()
    for value in (*node.inputs, *node.outputs):
        folded = value.data is not None and (value in weights or isinstance(op, ops.Dequantize))
        if not folded and (reason := type_objection(value)):
            return reason
    if isinstance(op, _ALWAYS):
        return None
    match op:
        case ops.Scan():
            if depth == MAX_LOOP_DEPTH:
                return f"compiles loops only {MAX_LOOP_DEPTH} deep"
            return _body_objection(node, depth + 1)
        case ops.If():
            if op.free or any(graph.guards for body in node.subgraphs for graph in body.walk()):
                return "compiles branches only if their sizes do not depend on which one runs"
            return _body_objection(node, depth)
        case ops.Elementwise():
            return _elementwise_objection(node)
        case ops.Conv2D() | ops.ConvTranspose2D() | ops.FullyConnected():
            return _weights_objection(node)
        case ops.Softmax() | ops.Normalize():
            x = node.inputs[0]
            return None if x.quant or x.dtype == float32 else f"needs float32, got {x.dtype}"
        case ops.Resize2D():
            if op.crop or op.antialias:
                return "has no kernel for resizing with a crop or with antialiasing"
            x = node.inputs[0]
            fits = op.mode == "nearest" or x.quant or x.dtype == float32
            return None if fits else f"needs float32, got {x.dtype}"
    return f"has no kernel for {op.kind}"


def _body_objection(node: Node, depth: int) -> str | None:
    for body in node.subgraphs:
        for inner in body.nodes:
            if reason := "a size depends on data" if inner.op.binds else _objection(inner, depth):
                return f"in its body, {inner}: {reason}"
    return None


def type_objection(value: Value) -> str | None:
    if value.dtype.kind not in "biuf" or value.dtype == float16 or value.dtype.itemsize > 8:
        return f"does not compute in {value.dtype}"
    if value.quant and value.dtype.itemsize > 2:
        return f"takes quantized tensors of up to 16 bits, got {value.dtype}"
    if value.quant and value.quant.axis is not None:
        return "takes a scale for each channel only on constant weights"
    return None


def _elementwise_objection(node: Node) -> str | None:
    op, x = node.op, node.inputs[-1]
    if isinstance(op, ops.Quantize | ops.Dequantize) or (x.quant and isinstance(op, ops.Unary)):
        return None
    dtype = float32 if x.quant else x.dtype
    return None if elementwise.supports(op, dtype) else f"has no kernel for {op.kind} in {dtype}"


def _weights_objection(node: Node) -> str | None:
    _, w, bias = node.inputs
    if not w.type.is_static and not isinstance(node.op, ops.FullyConnected):
        return "needs a filter of fixed size"
    if not bias.type.is_static or 0 in w.shape:
        return "needs a fixed, nonzero number of channels"
    if w.data is None and w.quant:
        return "needs quantized weights to be constant"
    if isinstance(node.op, ops.ConvTranspose2D) and (w.data is None or bias.data is None):
        return "needs the filter and bias of a transposed convolution to be constant"
    if isinstance(node.op, ops.ConvTranspose2D) and _spread(node.op, w) > MAX_SPREAD:
        return "would fill a transposed convolution's filter with too many zeros"
    if isinstance(node.op, ops.Conv2D) and not is_depthwise(node) and _has_vast_border(node):
        return "would write out a padding that dwarfs the image and the result"
    return None


def _has_vast_border(node: Node) -> bool:
    assert isinstance(node.op, ops.Conv2D)
    x, y, ((top, bottom), (left, right)) = node.inputs[0], node.output, node.op.pads
    batch, height, width, depth = x.shape
    padded = batch * (top + height + bottom) * (left + width + right) * depth
    useful = x.type.size + y.type.size
    typical = Bindings(dict.fromkeys(symbols_of((padded, useful)), TYPICAL_EXTENT))
    return typical(padded) > max(MAX_SPREAD * typical(useful), SMALL_BORDER)


def _spread(op: ops.ConvTranspose2D, w: Value) -> float:
    """How many times larger the filter is once its dilation and strides are spelled out."""
    axes = zip(w.type.static_shape[1:3], op.dilations, op.strides, strict=True)
    return math.prod(((taps - 1) * step + stride) / taps for taps, step, stride in axes)
