"""Lowers attention, whose keys and values are read where they lie."""

from dataclasses import replace

from nnweave import ops
from nnweave.compiler.kernels import FusedExpression, Load
from nnweave.compiler.lowering import Group, needs_float32
from nnweave.compiler.rules import FusedAttention, fuse_products
from nnweave.ir import Builder, Node, Value, rewrite
from nnweave_opencl.kernels.attention import Attention
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.vectors import lanes_for

MAX_WIDTH = 512
"""Queries and results of this width fit in the least local memory that OpenCL promises."""
FEW_KEYS = 64


def attention_objection(node: Node) -> str | None:
    query, _, value, *_ = node.inputs
    if not all(
        isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= MAX_WIDTH for x in (query, value)
    ):
        return f"takes heads of a fixed width, up to {MAX_WIDTH}"
    if any(0 in x.shape for x in node.inputs):
        return "has no kernel for attention over nothing"
    return needs_float32(node)


@rewrite(ops.MatMul)
def fuse_narrow_products(b: Builder, node: Node) -> Value | None:
    fused = result = fuse_products.function(b, node)
    while isinstance(fused, Value) and isinstance(result, Value) and fused.producer:
        if isinstance(fused.op, FusedAttention):
            return None if attention_objection(fused.producer) else result
        (fused,) = fused.operands
    return None


def lower_attention(c: GpuContext, group: Group) -> Attention:
    op, (query, key, value, *others) = group.head.op, group.head.inputs
    assert isinstance(op, FusedAttention)
    *matrices, share, queries, width = query.shape
    keys, value_width = value.shape[-2:]
    assert isinstance(width, int) and isinstance(value_width, int)
    tensors = (c.view_of(x).broadcast((*query.shape[:-1], keys)).access for x in others)
    positions = next(tensors) if (op.before, op.after) != (None, None) else None
    sinks = next(tensors) if op.has_sinks else None
    steps = [replace(s, access=next(tensors)) if s.action == Load() else s for s in op.steps]
    lines = [c.view_of(x).broadcast((*matrices, *x.shape[-2:])).access for x in (key, value)]
    return Attention(
        *(op, tuple(matrices), share, queries, keys, width, value_width),
        query=c.view_of(query).access,
        key=lines[0],
        value=lines[1],
        result=c.destination(group.head.output).access,
        positions=positions,
        sinks=sinks,
        scores=FusedExpression(tuple(steps)),
        lanes=min(lanes_for(width, None, lines[0]), lanes_for(value_width, None, lines[1])),
        threads=min(c.target.threads, FEW_KEYS * (1 if c.estimate(keys) <= FEW_KEYS else 2)),
    )
