"""Groups nodes into kernels: each element-wise node joins the kernel that computes its input."""

from collections.abc import Callable
from typing import NamedTuple

from nnweave import ops
from nnweave.compiler.rules.private_ops import VIEWS, FusedGather, SubtractZeroPoint
from nnweave.ir import Graph, Node, Value
from nnweave.lazy import dataclass

MAX_DECODING_NODES = 2
"""A `SubtractZeroPoint` and its scaling."""


class Fusion(NamedTuple):
    """How an operator's kernel fuses with its neighbours."""

    takes_epilogue: bool = False
    """Whether it can run the element-wise nodes that follow it, before it stores its result."""
    runs_early: Callable[[Node], bool] = lambda _: False
    """Whether to run a node as soon as its inputs exist, so that an epilogue finds it done."""


@dataclass(eq=False)
class Group:
    """One kernel's nodes. All but the first are element-wise, with outputs of the same shape."""

    nodes: list[Node]
    position: tuple[int, ...]
    """Groups run in this order: `(n,)` at the n-th node, and `(m, n)` straight after the m-th."""
    takes_epilogue: bool
    is_read: bool = False
    """Whether another group uses one of its results, so that it cannot move later."""

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def results(self) -> list[Value]:
        """The values that must reach memory."""
        inside = set(self.nodes)
        return [
            value
            for node in self.nodes
            for value in node.outputs
            if value.is_output or not inside.issuperset(value.users)
        ]


def fuse(graph: Graph, fusion_of: Callable[[Node], Fusion], most_nodes: int) -> list[Group]:
    """The groups in an order in which they can run. Views belong to none."""
    groups: list[Group] = []
    writers: dict[Value, Group] = {}
    for number, node in enumerate(graph.nodes):
        if isinstance(node.op, VIEWS):
            if writer := writers.get(node.inputs[0]):
                writers[node.output] = writer
                writer.is_read = True
            continue
        sources = list(dict.fromkeys(writers[value] for value in node.inputs if value in writers))
        joinable = [
            group
            for group in sources
            if len(group.nodes) < most_nodes and _can_join(node, group, writers)
        ]
        # Only the source that runs last finds all the node's inputs ready.
        latest = max(sources, key=lambda group: group.position, default=None)
        if latest and latest in joinable:
            target = latest
        else:
            fusion, early = fusion_of(node), (latest.position[0] if latest else -1, number)
            position = early if fusion.runs_early(node) else (number,)
            target = Group([], position, fusion.takes_epilogue)
            groups.append(target)
        for source in sources:
            if source is not target:
                moves_whole = source in joinable and _can_move(source, target, most_nodes)
                moved = source.nodes if moves_whole else _decoding(node, source)
                target.nodes += moved
                writers.update((member.output, target) for member in moved)
                source.nodes = [member for member in source.nodes if member not in moved]
                source.is_read = True
        target.nodes.append(node)
        writers.update((value, target) for value in node.outputs)
    return sorted((group for group in groups if group.nodes), key=lambda group: group.position)


def _decoding(node: Node, group: Group) -> list[Node]:
    """The nodes of `group` that only widen a quantized tensor for `node`.

    They are better done by the reader, so that memory holds the narrow form.
    """
    if not isinstance(node.op, ops.Elementwise) or isinstance(node.op, FusedGather):
        return []
    for value in node.inputs:
        chain: list[Node] = []
        while len(chain) < MAX_DECODING_NODES and value.only_user:
            producer = value.producer
            if producer is None or producer not in group.nodes[1:]:
                break
            chain.insert(0, producer)
            if isinstance(producer.op, SubtractZeroPoint) and value.shape == node.output.shape:
                return chain
            value, *others = producer.inputs
            if any(other.data is None for other in others):
                break
    return []


def _can_join(node: Node, group: Group, writers: dict[Value, Group]) -> bool:
    """Whether each of the node's results needs only the group's results at the same position."""
    if not (isinstance(node.op, ops.Elementwise) and group.takes_epilogue):
        return False
    if group.head.output.shape != node.output.shape and not _is_required_equal(node, group):
        return False
    from_memory = [value for value in node.inputs if isinstance(value.op, VIEWS)]
    if isinstance(node.op, FusedGather):
        from_memory.append(node.inputs[0])
    return all(writers.get(value) is not group for value in from_memory)


def _is_required_equal(node: Node, group: Group) -> bool:
    """Whether the shapes differ only in spelling, as where a resized image meets a skip connection.

    Only a static 1 is broadcast, and the node has required its other dimensions to be equal.
    """
    own, other = node.output.shape, group.head.output.shape
    if isinstance(node.op, FusedGather) or not isinstance(group.head.op, ops.Elementwise):
        return False
    return len(own) == len(other) and all(
        (a == 1) == (b == 1) for a, b in zip(own, other, strict=True)
    )


def _can_move(group: Group, target: Group, most_nodes: int) -> bool:
    """Whether all of `group` can wait and run as a part of `target`."""
    fits = len(group.nodes) + len(target.nodes) < most_nodes
    return fits and not group.is_read and isinstance(group.head.op, ops.Elementwise)
