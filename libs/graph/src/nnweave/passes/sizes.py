"""Spares the arithmetic that computes sizes, where one rounding can change a tensor's shape."""

from collections.abc import Container
from functools import wraps

from nnweave import ops
from nnweave.ir import Builder, Graph, Node, Rule, Value
from nnweave.ir.dim_folding import MAX_ELEMENTS
from nnweave.ir.rewrite import Replacement


def size_arithmetic(root: Graph) -> set[Node]:
    """The nodes that compute real numbers in the small tensors from which sizes are read."""
    found = [node for node in root.all_nodes() if isinstance(node.op, ops.ReadDims)]
    seen = set(found)
    for node in found:
        for value in node.inputs:
            if value.producer and value.producer not in seen and _is_small(value):
                seen.add(value.producer)
                found.append(value.producer)
    return {node for node in found if any(v.quant or v.dtype.kind == "f" for v in node.outputs)}


def sparing(spared: Container[Node | Graph], rule: Rule) -> Rule:
    """The same rule, except that it skips these nodes and the nodes of these graphs."""

    @wraps(rule.function)
    def elsewhere(b: Builder, node: Node) -> Replacement:
        return None if node in spared or b.graph in spared else rule.function(b, node)

    return Rule(rule.kinds, elsewhere)


def _is_small(value: Value) -> bool:
    return isinstance(size := value.type.size, int) and size <= MAX_ELEMENTS
