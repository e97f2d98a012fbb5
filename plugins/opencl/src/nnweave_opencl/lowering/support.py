"""What a device's limits rule out, beyond what the operator table does."""

from nnweave.backend import ILayerSupport, Refusal
from nnweave.compiler.lowering import LayerSupport
from nnweave.ir import Node, bounds, float64
from nnweave_opencl.lowering.operators import operators_for
from nnweave_opencl.target import Target

MAX_ELEMENTS = 2**31 - 2**27
"""Kernels count in int32, and their last tile or run may reach past a tensor's end."""


class Support(ILayerSupport):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._table = LayerSupport(operators_for(target), converts_halves=True)

    def check(self, node: Node) -> Refusal | None:
        inside = (inner for body in node.subgraphs for inner in body.all_nodes())
        for each in (node, *inside):
            if reason := self._objection(each):
                return Refusal(reason)
        return self._table.check(node)

    def _objection(self, node: Node) -> str | None:
        for value in (*node.inputs, *node.outputs):
            if value.dtype == float64 and not self._target.has_float64:
                return "the device has no float64"
            if bounds(value.type.size)[0] > MAX_ELEMENTS:
                return f"takes tensors of up to {MAX_ELEMENTS:,} elements, got {value.type}"
        return None
