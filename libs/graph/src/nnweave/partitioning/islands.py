"""Takes from a device the partitions whose transfers would cost more than they save."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, cast

from nnweave.ir import Bindings, Graph, Node, Value, symbols_of
from nnweave.partitioning.targets import Choices, Target
from nnweave.work import Work, bytes_of

HOST_NS_PER_AMOUNT = 0.02
"""For a flop or a byte on a compiling backend: about two cores' worth."""
REFERENCE_NS_PER_AMOUNT, REFERENCE_NS_PER_NODE = 0.2, 10_000
TYPICAL_SIZE = 32
"""Stands for each dynamic dimension."""


def drop_islands(graph: Graph, partitions: Iterable[Sequence[Node]], assignment: Choices) -> None:
    """Each device keeps its largest partition, since the user or its priority has asked for it."""
    end = -len(graph.states) or None  # states stay where they are used
    on_host = {*graph.inputs[:end], *graph.outputs[:end]}
    islands: defaultdict[Target, list[Sequence[Node]]] = defaultdict(list)
    for nodes in partitions:
        if (backend := assignment.chosen.get(nodes[0])) and backend.device:
            islands[backend].append(nodes)
    for backend, found in islands.items():
        others = sorted(found, key=lambda nodes: sum(map(_amount, nodes)))[:-1]
        # Moving one island can leave its neighbour with more to transfer.
        while moved := [
            nodes for nodes in others if _move_if_faster(nodes, backend, assignment, on_host)
        ]:
            others = [nodes for nodes in others if nodes not in moved]


def _move_if_faster(
    nodes: Sequence[Node], backend: Target, assignment: Choices, on_host: Set[Value]
) -> bool:
    """The device is taken to compute in no time, so an island that pays at all is kept."""
    moves = {}
    for node in nodes:
        other = next((b for b in assignment.candidates(node) if b is not backend), None)
        if other is None or other.device or assignment.override(node):
            return False
        moves[node] = other
    values = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    before, after = (
        sum(
            _transfer_ns(value, backend, chosen, value in on_host)
            for value in values
            if value.data is None
        )
        for chosen in (assignment.chosen, ChainMap(moves, cast("Any", assignment.chosen)))
    )
    if sum(_host_ns(node, other) for node, other in moves.items()) >= before - after:
        return False
    for node, other in moves.items():
        assignment.move(node, other, "would spend more on transfers than it saves")
    return True


def _transfer_ns(
    value: Value, backend: Target, chosen: Mapping[Node, Target], is_callers: bool
) -> float:
    """A tensor crosses once if its producer and its readers are not all on one side."""
    sides = {chosen.get(node) is backend for node in (value.producer, *value.users) if node}
    if is_callers:
        sides.add(False)
    assert backend.device
    size = bytes_of(value.type, _typical(symbols_of(value.shape)))
    return backend.device.transfer_ns(size) if len(sides) > 1 else 0


def _host_ns(node: Node, backend: Target) -> float:
    if backend.is_reference:
        return REFERENCE_NS_PER_NODE + REFERENCE_NS_PER_AMOUNT * _amount(node)
    return HOST_NS_PER_AMOUNT * _amount(node)


def _amount(node: Node) -> int:
    return Work.of(node).amount(_typical(node.symbols))


def _typical(symbols: Iterable[str]) -> Bindings:
    return Bindings(dict.fromkeys(symbols, TYPICAL_SIZE))
