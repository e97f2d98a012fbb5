"""The operators that need no kernel of a backend's own, only its `expression_kernel`."""

from collections.abc import Mapping

from nnweave import ops
from nnweave.compiler.kernels import elementwise
from nnweave.compiler.kernels.kernel import Kernel
from nnweave.compiler.lowering.concatenation import lower_concatenation
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.control import lower_if, lower_scan
from nnweave.compiler.lowering.fusion import Fusion, Group
from nnweave.compiler.lowering.registration import Registration
from nnweave.compiler.rules import indexing, quantized
from nnweave.compiler.rules.private_ops import VIEWS, SizeTable
from nnweave.compiler.views import Encoding, View
from nnweave.ir import Node, Operator, Rule
from nnweave.ir.types import float32

SMALL_ELEMENTS = 4096
"""An element-wise result of up to this size is cheap to keep, so it may be computed early."""


def needs_float32(node: Node) -> str | None:
    """A `check` for operators that compute in float32, from floats or quantized numbers."""
    x = node.inputs[0]
    return None if x.quant or x.dtype == float32 else f"needs float32, got {x.dtype}"


def _resize_objection(node: Node) -> str | None:
    op = node.op_as(ops.Resize2D)
    if op.crop or op.antialias:
        return "has no kernel for resizing with a crop or with antialiasing"
    return None if op.mode == "nearest" else needs_float32(node)


def needs_steady_sizes(node: Node) -> str | None:
    """A `check` for `If` and `While`."""
    if node.op.binds or any(graph.guards for body in node.subgraphs for graph in body.walk()):
        return "compiles branches and loops only if their sizes do not depend on what runs"
    return None


def _elementwise_objection(node: Node) -> str | None:
    op, x = node.op, node.inputs[-1]
    if isinstance(op, ops.Quantize | ops.Dequantize) or (x.quant and isinstance(op, ops.Unary)):
        return None
    if x.quant and isinstance(op, ops.Atan2):
        return "approximates angles, so its integers could differ"
    dtype = float32 if x.quant else x.dtype
    return None if elementwise.supports(op, dtype) else f"has no kernel for {op.kind} in {dtype}"


def _is_small(node: Node) -> bool:
    size = node.output.type.size
    return isinstance(size, int) and size <= SMALL_ELEMENTS


def _lower_elementwise(c: Context, group: Group) -> Kernel:
    return c.expression_kernel(group.head.output.shape, c.expression(group))


def _lower_size_table(c: Context, group: Group) -> None:
    op, y = group.head.op_as(SizeTable), group.head.output
    c.views[y] = View.dense(c.assets.add_table(op.function), Encoding(y.dtype), y.shape)


def _elementwise(*rules: Rule) -> Registration[Context]:
    fusion = Fusion(takes_epilogue=True, runs_early=_is_small)
    return Registration(_lower_elementwise, fusion, rules, _elementwise_objection)


_EARLY = Fusion(runs_early=lambda _: True)

COMMON_OPERATORS: Mapping[type[Operator], Registration[Context]] = {
    **dict.fromkeys(VIEWS, Registration()),
    ops.Elementwise: _elementwise(),
    ops.Unary: _elementwise(quantized.look_up),
    ops.Binary: _elementwise(quantized.spell_binary),
    ops.Clip: _elementwise(quantized.narrow_store),
    ops.Quantize: _elementwise(quantized.spell_quantize),
    ops.Dequantize: _elementwise(quantized.spell_dequantize),
    ops.Concat: Registration(lower_concatenation, _EARLY),
    ops.Pad: Registration(lower_concatenation, _EARLY, [indexing.gather_mirrored]),
    ops.Overwrite: Registration(lower_concatenation, _EARLY),
    ops.Gather: Registration(rules=[indexing.gather_slices]),
    ops.GatherElements: Registration(rules=[indexing.gather_elements]),
    ops.GatherND: Registration(rules=[indexing.gather_by_coordinates]),
    ops.Resize2D: Registration(rules=[indexing.gather_taps], check=_resize_objection),
    ops.DimValues: Registration(rules=[indexing.tabulate_sizes]),
    ops.Iota: Registration(rules=[indexing.tabulate_sizes]),
    SizeTable: Registration(_lower_size_table, _EARLY),
    ops.Scan: Registration(lower_scan),
    ops.If: Registration(lower_if, check=needs_steady_sizes),
}
