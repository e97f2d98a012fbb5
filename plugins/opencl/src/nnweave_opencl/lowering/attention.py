"""Lowers attention, whose keys and values are read where they lie."""

from nnweave import ops
from nnweave.compiler.lowering import (
    Group,
    attention_objection,
    attention_operands,
)
from nnweave.compiler.rules import FusedAttention, fuse_products
from nnweave.ir import Builder, Node, Value, rewrite
from nnweave_opencl.kernels.attention import Attention
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.vectors import lanes_for

MAX_WIDTH = 512
"""Queries and results of this width fit in the least local memory that OpenCL promises."""
FEW_KEYS = 64


def heads_objection(node: Node) -> str | None:
    query, _, value, *_ = node.inputs
    if not all(
        isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= MAX_WIDTH for x in (query, value)
    ):
        return f"takes heads of a fixed width, up to {MAX_WIDTH}"
    return attention_objection(node)


@rewrite(ops.MatMul)
def fuse_narrow_products(b: Builder, node: Node) -> Value | None:
    fused = result = fuse_products.function(b, node)
    while isinstance(fused, Value) and isinstance(result, Value) and fused.producer:
        if isinstance(fused.op, FusedAttention):
            return None if heads_objection(fused.producer) else result
        (fused,) = fused.operands
    return None


def lower_attention(c: GpuContext, group: Group) -> Attention:
    of = attention_operands(c, group, lambda x, shape: c.view_of(x).broadcast(shape))
    return Attention(
        **vars(of),
        op=group.head.op_as(FusedAttention),
        lanes=min(lanes_for(of.width, None, of.key), lanes_for(of.value_width, None, of.value)),
        threads=min(c.target.threads, FEW_KEYS * (1 if c.estimate(of.keys) <= FEW_KEYS else 2)),
    )
