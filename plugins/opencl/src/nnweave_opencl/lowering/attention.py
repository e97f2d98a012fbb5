"""Lowers `Attention`, whose keys and values are read where they lie."""

from nnweave import composites
from nnweave.compiler import Encoding
from nnweave.compiler.lowering import Group
from nnweave.ir import Node, float32
from nnweave_opencl.kernels.attention import Attention
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.vectors import lanes_for

MAX_WIDTH = 512
"""Queries and results of this width fit in the least local memory that OpenCL promises."""
FEW_KEYS = 64


def attention_objection(node: Node) -> str | None:
    query, _, value, *_ = node.inputs
    if query.dtype != float32:
        return f"needs float32, got {query.dtype}"
    if not all(isinstance(x.shape[3], int) and 0 < x.shape[3] <= MAX_WIDTH for x in (query, value)):
        return f"takes heads of a fixed width, up to {MAX_WIDTH}"
    return None


def lower_attention(c: GpuContext, group: Group) -> Attention:
    node, op = group.head, group.head.op
    assert isinstance(op, composites.Attention)
    views = [c.view_of(value) for value in node.inputs]
    tensors = tuple(view.broadcast(view.shape).access for view in views)
    (batches, heads, queries, width), (_, groups, keys, value_width) = (
        views[0].shape,
        views[2].shape,
    )
    assert isinstance(width, int) and isinstance(value_width, int)
    is_dense = tensors[1].strides[3] == tensors[2].strides[3] == 1
    lanes = min(lanes_for(width, None, tensors[1]), lanes_for(value_width, None, tensors[2]))
    return Attention(
        op,
        batches,
        groups,
        heads // groups,
        queries,
        keys,
        width,
        value_width,
        tensors,
        lanes=lanes if is_dense else 1,
        threads=min(c.target.threads, FEW_KEYS * (1 if c.estimate(keys) <= FEW_KEYS else 2)),
        epilogue=c.epilogue(group, Encoding(float32)),
    )
