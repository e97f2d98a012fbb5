"""Which nodes a compiling backend accepts, and why it declines the rest."""

from dataclasses import dataclass
from typing import Any

from nnweave import ops
from nnweave.backend import ILayerSupport, Refusal
from nnweave.compiler.calls import MAX_LOOP_DEPTH
from nnweave.compiler.lowering.registration import Operators
from nnweave.compiler.rules.private_ops import VIEWS
from nnweave.composites import Attention, PackedFullyConnected, PackedGather
from nnweave.ir import Node, Value
from nnweave.ir.types import float16, float64


@dataclass(frozen=True)
class LayerSupport(ILayerSupport):
    """Accepts a node if its types suit the compiler and its operator's registration allows it."""

    operators: Operators[Any]
    converts_halves: bool = False
    """Whether the target can convert between float16 and float32."""

    def check(self, node: Node) -> Refusal | None:
        if self.converts_halves and _is_edge_of_halves(node):
            return None
        reason = self._objection(node, loops=0)
        return Refusal(reason) if reason else None

    def _objection(self, node: Node, loops: int) -> str | None:
        op = node.op
        weights = node.inputs[1:2] if isinstance(op, ops.Weighted) else ()
        takes_any = isinstance(op, ops.Dequantize | PackedFullyConnected | PackedGather)
        for value in (*node.inputs, *node.outputs):
            is_packed = value.data is not None and (value in weights or takes_any)
            is_cache = self.converts_halves and isinstance(op, Attention) and value.dtype == float16
            if not (is_packed or is_cache) and (reason := type_objection(value)):
                return reason
        if (registration := self.operators.find(op)) is None:
            return f"has no kernel for {op.kind}"
        loops += isinstance(op, ops.Scan | ops.While)
        if loops > MAX_LOOP_DEPTH:
            return f"compiles loops only {MAX_LOOP_DEPTH} deep"
        return registration.check(node) or self._body_objection(node, loops)

    def _body_objection(self, node: Node, loops: int) -> str | None:
        for inner in (inner for body in node.subgraphs for inner in body.nodes):
            reason = "a size depends on data" if inner.op.binds else self._objection(inner, loops)
            if reason:
                return f"in its body, {inner}: {reason}"
        return None


def _is_edge_of_halves(node: Node) -> bool:
    """A float16 model computes in float32, so this is all that it needs of float16."""
    others = [value for value in (*node.inputs, *node.outputs) if value.dtype != float16]
    if isinstance(node.op, ops.Cast) and len(others) == 1:
        # It goes through float32, which would round a float64 twice.
        return others[0].dtype != float64 and not type_objection(others[0])
    if isinstance(node.op, ops.ScatterElements | ops.ScatterND):
        return node.op.combine == "replace" and node.output.dtype == float16
    return isinstance(node.op, (*VIEWS, ops.Concat, ops.Pad, ops.Overwrite)) and not others


def type_objection(value: Value) -> str | None:
    if value.type.element.kind not in "biuf" or value.dtype == float16 or value.dtype.itemsize > 8:
        return f"does not compute in {value.type.element}"
    if value.quant and value.dtype.itemsize > 2:
        return f"takes quantized tensors of up to 16 bits, got {value.dtype}"
    if value.quant and value.quant.axis is not None:
        return "takes per-channel quantization only on constant weights"
    return None
