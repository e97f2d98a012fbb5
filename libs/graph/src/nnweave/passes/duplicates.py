"""Computes each result once."""

from collections.abc import Hashable

from nnweave.ir import Graph, Node, Value

MAX_COMPARED_BYTES = 4096
"""Larger constants count as equal only if they are the same array."""


def _identity(value: Value) -> Hashable:
    if (data := value.data) is None:
        return value
    is_small = data.nbytes <= MAX_COMPARED_BYTES and data.dtype.kind != "O"
    return value.type, data.tobytes() if is_small else id(data)


def merge_duplicates(root: Graph) -> None:
    for graph in root.walk():
        first: dict[Hashable, Node] = {}
        for node in graph.nodes:
            if node.op.pure and not node.op.binds:
                twin = first.setdefault((node.op, *map(_identity, node.inputs)), node)
                if twin is not node:
                    for old, new in zip(node.outputs, twin.outputs, strict=True):
                        graph.replace_uses(old, new)
        graph.prune()
