"""Offers each backend its partitions, checks the answers, and reassigns the nodes it gives back."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from nnweave.backend import OptimizationViews
from nnweave.config import RuntimeConfig
from nnweave.errors import Error
from nnweave.execution.jobs import ProbeWorkload, ReadDimsWorkload
from nnweave.ir import Graph, NeedsSpecialization, Node, Value
from nnweave.partitioning.explanation import FAULT
from nnweave.partitioning.partitions import (
    Dependencies,
    Unit,
    concurrent_partitions,
    large_partitions,
    order_stages,
)
from nnweave.placement.assignment import Assignment
from nnweave.placement.backends import ActiveBackend
from nnweave.probes import Probe


class Placer:
    """Turns one graph into stages of units that have their workloads."""

    def __init__(
        self, graph: Graph, backends: Sequence[ActiveBackend], config: RuntimeConfig
    ) -> None:
        self.graph = graph
        self._backends = backends
        self._strict = config.strict
        self.assignment = Assignment(backends, config)
        self.dependencies = Dependencies(graph)
        self.guards = dict(graph.guards)
        self.assignment.assign(graph.nodes)

    def partitions(self) -> Iterator[list[Node]]:
        """As they would be offered, if any node is on a device. This prepares nothing."""
        if self._uses_device():
            units = [self._pending(node) for node in self.graph.nodes]
            for stage in order_stages(units, self.dependencies, self._backends):
                for partition in self._partitions(stage, concurrent=False):
                    yield [unit.nodes[0] for unit in partition]

    def place(self, concurrent: bool) -> list[list[Unit]]:
        units = [self._pending(node) for node in self.graph.nodes]
        # The preferred backend goes first, so rejected nodes join the next one's partitions.
        while backend := self._next_backend(units):
            stages = order_stages(units, self.dependencies, self._backends)
            units = [unit for unit in units if unit.workload or unit.backend is not backend]
            # Even under the linear executor, the host works beside a device's queue.
            overlaps = concurrent or (self._uses_device() and not backend.device)
            for stage in stages:
                for partition in self._partitions(stage, overlaps):
                    if partition[0].backend is backend:
                        units += self._prepare_pending(backend, partition)
        for node, backend in self.assignment.chosen.items():
            self.guards.update(
                dict.fromkeys(backend.size_guards(node), next(iter(node.origins), None))
            )
        return order_stages(units, self.dependencies, self._backends)

    def _uses_device(self) -> bool:
        return any(backend.device for backend in set(self.assignment.chosen.values()))

    def _partitions(self, stage: Sequence[Unit], concurrent: bool) -> list[list[Unit]]:
        """Each unit that binds symbols is a partition by itself."""
        computing = [unit for unit in stage if not unit.binds]
        binders = [[unit] for unit in stage if unit.binds]
        if concurrent:
            return concurrent_partitions(computing, self.dependencies) + binders
        return large_partitions(computing) + binders

    def _pending(self, node: Node) -> Unit:
        if backend := self.assignment.chosen.get(node):
            return Unit([node], backend)
        workload = ProbeWorkload(node.op) if isinstance(node.op, Probe) else ReadDimsWorkload()
        return Unit([node], None, workload, node.inputs, node.outputs)

    def _next_backend(self, units: Sequence[Unit]) -> ActiveBackend | None:
        waiting = {unit.backend for unit in units if not unit.workload}
        return next((backend for backend in self._backends if backend in waiting), None)

    def _prepare_pending(self, backend: ActiveBackend, partition: Sequence[Unit]) -> list[Unit]:
        """A prepared unit splits the partition, since a path may lead through it."""
        runs: list[list[Node]] = [[]]
        for unit in partition:
            if unit.workload:
                runs.append([])
            else:
                runs[-1] += unit.nodes
        return [unit for nodes in runs if nodes for unit in self._prepare(backend, nodes)]

    def _prepare(self, backend: ActiveBackend, nodes: Sequence[Node]) -> list[Unit]:
        partition, inputs, outputs = (self.graph.extract if backend.device else self._extract)(
            nodes
        )
        originals = dict(zip(partition.nodes, nodes, strict=True))
        if nodes[0].op.binds:
            views = OptimizationViews(untouched=partition.nodes)
        else:
            views = self._optimize(backend, partition)
        _validate(views, originals, backend.id)
        if views.substitutions:
            self.guards.update(partition.guards)

        position = {node: number for number, node in enumerate(nodes)}

        def resolve(copies: Sequence[Node] | None) -> Sequence[Node]:
            if copies is None:
                return nodes
            return sorted(map(originals.__getitem__, copies), key=position.__getitem__)

        units = [self._untouched(backend, originals[copy], copy) for copy in views.untouched]
        for substitution in views.substitutions:
            fused = resolve(substitution.nodes)
            edges = (inputs, outputs) if fused is nodes else self.graph.extract(fused)[1:]
            units.append(Unit(fused, backend, substitution.workload, *edges, is_fused=True))
            self._hoist_guards(fused)
        for failure in views.failed:
            failed = resolve(failure.nodes)
            for node in failed:
                self.assignment.declined[node][backend.id] = failure.reason
            self.assignment.assign(failed)
            units += map(self._pending, failed)
        return units

    def _optimize(self, backend: ActiveBackend, partition: Graph) -> OptimizationViews:
        """A fault in a backend's compiler costs speed, not the answer, unless `strict` is set."""
        try:
            return backend.backend.optimize_subgraph(partition, backend.context)
        except (Error, NeedsSpecialization, MemoryError):
            raise
        except Exception as error:
            reason = f"{FAULT}: {type(error).__name__}: {error}"
            if self._strict:
                raise Error(f'the backend "{backend.id}" {reason}') from error
            warnings.warn(
                f'the backend "{backend.id}" {reason}; the partition goes to the next backend '
                "(load with strict=True for the traceback)",
                RuntimeWarning,
                stacklevel=1,
            )
            return OptimizationViews.refused(reason)

    def _extract(self, nodes: Sequence[Node]) -> tuple[Graph, list[Value], list[Value]]:
        """A partition that is the whole graph keeps the graph's inputs and outputs, in order.

        That allows a direct call. On a device it would only upload the inputs that nothing reads.
        """
        graph = self.graph
        partition, inputs, outputs = graph.extract(nodes)
        computed = [value for value in graph.outputs if value.data is None]
        if len(nodes) < len(graph.nodes) or Counter(outputs) != Counter(computed):
            return partition, inputs, outputs
        copies = dict(
            zip((*inputs, *outputs), (*partition.inputs, *partition.outputs), strict=True)
        )
        partition.inputs = [copies.get(value) or Value(value.type) for value in graph.inputs]
        partition.set_outputs(copies[value] for value in computed)
        return partition, graph.inputs, computed

    def _untouched(self, backend: ActiveBackend, node: Node, copy: Node) -> Unit:
        if backend.workload_factory is None:
            raise Error(f'the backend "{backend.id}" left {node} untouched, but has no workloads')
        pairs = zip(node.inputs, copy.inputs, strict=True)
        constants = {value: seen for value, seen in pairs if value.data is not None}
        for value, seen in constants.items():
            assert value.data is not None
            value.data = seen.data = backend.context.weights.share(value.data)
        with backend.blamed(f"to prepare {node}"):
            workload = backend.workload_factory.create_workload(copy)
        return Unit([node], backend, workload, node.inputs, node.outputs, constants)

    def _hoist_guards(self, nodes: Sequence[Node]) -> None:
        """Move the guards of fused bodies to this graph, since no other program checks them."""
        for node in nodes:
            for body in node.subgraphs:
                for graph in body.walk():
                    self.guards.update(graph.guards)


def _validate(views: OptimizationViews, partition: Mapping[Node, Node], backend: str) -> None:
    groups = [*(s.nodes for s in views.substitutions), *(f.nodes for f in views.failed)]
    counts = Counter(views.untouched)
    for group in groups:
        counts.update(partition.keys() if group is None else group)
    for node in (*partition, *counts):
        if counts[node] != 1 or node not in partition:
            found = f"has it {counts[node]} times" if node in partition else "it was not offered"
            raise Error(
                f'the backend "{backend}" must answer for each offered node once, '
                f"but for {node} {found}"
            )
    if any(group is not None and not group for group in groups):
        raise Error(f'the backend "{backend}" answered with a group of no nodes')
