"""Chooses an order of axes for each region of operators that work in any order.

Importers put transpositions around channels-last operators. Between two of those lies such a
region, and computing it in the right order cancels the transpositions on all its edges.
"""

from collections import defaultdict
from collections.abc import Iterator

from nnweave import ops
from nnweave.ir import Builder, Graph, Node, Operator, Rule, Value, rewrite
from nnweave.passes.axes import Perm, inverse, kept_axes, moves_data, permuted
from nnweave.passes.matching import is_constant, unshaped
from nnweave.passes.transposes import in_layout, takes_any_layout

NEIGHBOUR_COST = 0.4
"""The cost of a transposition that only a `Reshape` separates from another. Others cost 1."""
MAX_ORDERS = 24
"""How many orders to try, each in a pass over the region. A rank of 4 has no more."""


def _transposed_next(node: Node) -> ops.Transpose | None:
    after = node.output.only_user if isinstance(node.op, ops.Reshape) else None
    return after.op if after and isinstance(after.op, ops.Transpose) else None


def _order_wanted(user: Node) -> Perm | None:
    """How the node transposes its input, even if it only adds unit axes for the next to do so."""
    if isinstance(user.op, ops.Transpose):
        return user.op.perm
    if not (after := _transposed_next(user)):
        return None
    shape = user.inputs[0].shape
    if (sources := kept_axes(shape, user.output.shape)) is None:
        return None
    moved = (sources[axis] for axis in after.perm if axis in sources)
    return tuple(axis if dim == 1 else next(moved) for axis, dim in enumerate(shape))


class _Region:
    """`edges` are the transpositions around it, and `orders` those that would cancel one."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = dict.fromkeys(nodes)
        self.rank = next(iter(self.nodes)).outputs[0].rank
        self.present = tuple(range(self.rank))
        read = dict.fromkeys(value for node in self.nodes for value in node.inputs)
        self.inputs = [v for v in read if v.producer not in self.nodes and not is_constant(v)]
        self.outputs = [v for node in self.nodes for v in node.outputs if self._escapes(v)]
        self.edges = dict.fromkeys(v.producer for v in self.inputs if self._incoming(v))
        self.orders = dict.fromkeys(inverse(p) for v in self.inputs if (p := self._incoming(v)))
        for user in (user for value in self.outputs for user in value.users):
            if perm := _order_wanted(user):
                self.edges[user] = None
                self.orders[perm] = None

    def best_order(self) -> Perm | None:
        """The order that leaves the fewest transpositions, if it beats the present one."""
        orders = [self.present, *self.orders][: 1 + MAX_ORDERS]
        best = min(orders, key=self._cost)
        return None if best == self.present else best

    def _escapes(self, value: Value) -> bool:
        return value.is_output or any(user not in self.nodes for user in value.users)

    def _incoming(self, value: Value) -> Perm | None:
        op = value.op
        return op.perm if isinstance(op, ops.Transpose) and value.rank == self.rank else None

    def _cost(self, order: Perm) -> float:
        """Of the transpositions that would be left around the region in this order."""
        entering = [self._input_cost(value, order) for value in self.inputs]
        leaving = [cost for value in self.outputs for cost in self._output_costs(value, order)]
        return sum(entering + leaving)

    def _input_cost(self, value: Value, order: Perm) -> float:
        if perm := self._incoming(value):
            is_needed = moves_data(value.operands[0].shape, permuted(perm, order))
            stays_anyway = self._escapes(value) and not moves_data(value.shape, order)
            return 1 if is_needed and not stays_anyway else 0
        exists = value.rank == self.rank and order in map(_order_wanted, value.users)
        if exists or not moves_data(value.shape, order):
            return 0
        return NEIGHBOUR_COST if isinstance(unshaped(value).op, ops.Transpose) else 1

    def _output_costs(self, value: Value, order: Perm) -> list[float]:
        """One for each order, other than this, in which it is read outside."""
        costs: dict[Perm, float] = {self.present: 1} if value.is_output else {}
        for user in value.users:
            if user not in self.nodes:
                perm = _order_wanted(user)
                cost = NEIGHBOUR_COST if not perm and _transposed_next(user) else 1
                wanted = perm or self.present
                costs[wanted] = max(cost, costs.get(wanted, 0))
        shape, back = permuted(value.shape, order), inverse(order)
        return [cost for perm, cost in costs.items() if moves_data(shape, permuted(back, perm))]


def _regions(graph: Graph) -> Iterator[_Region]:
    """Sets of nodes of one rank, joined by the tensors that they share."""
    touching: dict[Value, list[Node]] = defaultdict(list)
    free = [node for node in graph.nodes if takes_any_layout(node)]
    for node in free:
        for value in _shared_values(node):
            touching[value].append(node)
    seen: set[Node] = set()
    for first in free:
        if first in seen:
            continue
        found = [first]
        seen.add(first)
        for node in found:
            for value in _shared_values(node):
                fresh = [other for other in touching.pop(value, ()) if other not in seen]
                found += dict.fromkeys(fresh)
                seen.update(fresh)
        yield _Region(found)


def _shared_values(node: Node) -> list[Value]:
    """The tensors that tie the node's order of axes to that of their other users."""
    rank = node.outputs[0].rank
    values = (*node.inputs, *node.outputs)
    return [value for value in values if value.rank == rank and not is_constant(value)]


def layout_rule(root: Graph) -> Rule | None:
    """A rule that reorders, once, each region that gains by it; `None` if none does."""
    orders: dict[Node, Perm] = {}
    for graph in root.walk():
        taken: set[Node | None] = set()
        for region in _regions(graph):
            # Two regions must not both count on cancelling the transposition between them.
            if region.edges and taken.isdisjoint(region.edges) and (order := region.best_order()):
                taken.update(region.edges)
                orders.update(dict.fromkeys(region.nodes, order))

    @rewrite(Operator)
    def reorder(b: Builder, node: Node) -> list[Value] | None:
        return in_layout(b, node, orders.pop(node)) if node in orders else None

    return reorder if orders else None
