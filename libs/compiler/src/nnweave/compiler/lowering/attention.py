"""What any backend's kernel for `FusedAttention` reads and writes."""

from collections.abc import Callable
from dataclasses import replace

from nnweave.compiler.kernels import AttentionOperands, FusedExpression, Load
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.lowering.operators import needs_float32
from nnweave.compiler.rules.attention import FusedAttention
from nnweave.compiler.views import View
from nnweave.ir import Node, Shape, Value


def attention_objection(node: Node) -> str | None:
    """A `check` for `Attention`."""
    if any(0 in x.shape for x in node.inputs):
        return "has no kernel for attention over nothing"
    return needs_float32(node)


def attention_operands(
    c: Context, group: Group, place: Callable[[Value, Shape], View]
) -> AttentionOperands:
    """`place` gives the view of the keys, or of the values, broadcast to a shape."""
    op, (query, key, value, *others) = group.head.op_as(FusedAttention), group.head.inputs
    *matrices, share, queries, width = query.shape
    keys, value_width = key.shape[-2], value.shape[-1]
    tensors = (c.view_of(x).broadcast((*query.shape[:-1], keys)).access for x in others)
    positions = next(tensors) if (op.before, op.after) != (None, None) else None
    sinks = next(tensors) if op.has_sinks else None
    steps = [replace(s, access=next(tensors)) if s.action == Load() else s for s in op.steps]
    return AttentionOperands(
        *(tuple(matrices), share, queries, keys, width, value_width),
        query=c.view_of(query).access,
        key=place(key, (*matrices, *key.shape[-2:])).access,
        value=place(value, (*matrices, *value.shape[-2:])).access,
        result=c.destination(group.head.output).access,
        positions=positions,
        sinks=sinks,
        scores=FusedExpression(tuple(steps)),
    )
