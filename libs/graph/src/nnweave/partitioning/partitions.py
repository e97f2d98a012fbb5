"""Orders a graph's nodes into stages, and groups them into acyclic partitions."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from nnweave.errors import Error
from nnweave.ir import Graph, Node, Value
from nnweave.ir.dims import symbols_of
from nnweave.partitioning.targets import Target

MAX_SPLIT_UNITS = 20_000
"""Splitting for concurrency takes memory as the square of a stage's size: 100 MB here."""


@dataclass(eq=False)
class Unit:
    """One node that its backend has yet to prepare, or prepared nodes with their workload."""

    nodes: Sequence[Node]
    backend: Any
    """A `Target`; `None` for the core's own nodes."""
    workload: Any = None
    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    constants: Mapping[Value, Value] = field(default_factory=dict)
    """For each constant among the inputs, the copy that the backend has seen."""
    is_fused: bool = False

    @property
    def binds(self) -> bool:
        return bool(self.nodes[0].op.binds)


class Dependencies:
    """Which nodes must run before each: those that make its inputs or bind its symbols."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        binders = {name: node for node in graph.nodes for name in symbols_of(node.op.binds)}
        self.symbols = {node: node.symbols for node in graph.nodes} if binders else {}
        self._needs = {
            node: {value.producer for value in node.inputs if value.producer}
            | {binders[name] for name in self.symbols.get(node, ()) if name in binders}
            for node in graph.nodes
        }

    def between(self, units: Iterable[Unit]) -> dict[Unit, set[Unit]]:
        """The units among these that each needs."""
        home = {node: unit for unit in units for node in unit.nodes}
        needs: dict[Unit, set[Unit]] = {unit: set() for unit in home.values()}
        for node, unit in home.items():
            needs[unit].update(home[need] for need in self._needs[node] if need in home)
            needs[unit].discard(unit)
        return needs


def order_stages(
    units: Sequence[Unit], dependencies: Dependencies, backends: Sequence[Target]
) -> list[list[Unit]]:
    """Sort the units topologically, into large partitions and few stages.

    The order stays with one backend while it has a ready unit. Units that bind symbols run only
    when no other is ready, and end a stage. The last stage has no such unit and may be empty.
    """
    needs = dependencies.between(units)
    users: defaultdict[Unit, list[Unit]] = defaultdict(list)
    for unit, needed in needs.items():
        for need in needed:
            users[need].append(unit)
    waiting = {unit: len(needed) for unit, needed in needs.items()}
    # Fallbacks go first, which leaves the preferred backend the largest partitions.
    ready: dict[Target | None, list[tuple[int, Unit]]] = {
        backend: [] for backend in (*reversed(backends), None)
    }
    binders: list[tuple[int, Unit]] = []

    def offer(unit: Unit) -> None:
        queue = binders if unit.binds else ready[unit.backend]
        heapq.heappush(queue, (dependencies.position[unit.nodes[0]], unit))

    def take(unit: Unit) -> None:
        stages[-1].append(unit)
        for user in users[unit]:
            waiting[user] -= 1
            if not waiting[user]:
                offer(user)

    stages: list[list[Unit]] = [[]]
    for unit in units:
        if not waiting[unit]:
            offer(unit)
    while binders or any(ready.values()):
        if queue := next(filter(None, ready.values()), None):
            while queue:
                take(heapq.heappop(queue)[1])
        else:
            ending = sorted(binders)
            binders.clear()  # those that become ready now belong to the next stage
            for _, unit in ending:
                take(unit)
            stages.append([])
    if stuck := [unit for unit in units if waiting[unit]]:
        fused = max(stuck, key=lambda unit: len(unit.nodes))
        name = fused.backend.id if fused.backend else ""
        raise Error(f'the backend "{name}" fused nodes that a path leaves and comes back to')
    return stages


def large_partitions(units: Sequence[Unit]) -> list[list[Unit]]:
    """Each run of consecutive units on one backend."""
    return [list(run) for _, run in groupby(units, key=lambda unit: unit.backend)]


def concurrent_partitions(units: Sequence[Unit], dependencies: Dependencies) -> list[list[Unit]]:
    """Partitions that hold up no other backend.

    The units of each wait for the same units of other backends, and are awaited by the same.
    """
    if len({unit.backend for unit in units}) < 2 or len(units) > MAX_SPLIT_UNITS:
        return large_partitions(units)
    needs = dependencies.between(units)
    # Sets of units are integers with a bit for each.
    bit = {unit: 1 << position for position, unit in enumerate(units)}
    own: defaultdict[Target | None, int] = defaultdict(int)
    before, after = dict.fromkeys(units, 0), dict.fromkeys(units, 0)
    for unit in units:
        own[unit.backend] |= bit[unit]
        for need in needs[unit]:
            before[unit] |= before[need] | bit[need]
    for unit in reversed(units):
        for need in needs[unit]:
            after[need] |= after[unit] | bit[unit]
    partitions: defaultdict[object, list[Unit]] = defaultdict(list)
    for unit in units:
        foreign = ~own[unit.backend]
        partitions[unit.backend, before[unit] & foreign, after[unit] & foreign].append(unit)
    return list(partitions.values())
