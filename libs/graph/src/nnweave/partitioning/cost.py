"""Places nodes by their earliest finish time, from stored profiles."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from nnweave.ir import Bindings, Graph, Node, Value
from nnweave.partitioning.targets import Choices, Target
from nnweave.timings import Timings
from nnweave.work import Work, bytes_of

UNMEASURED_HANDOVER_NS = 5_000
UNMEASURED_COPY_NS_PER_BYTE = 0.25
"""Guesses for transfers without a profile: a job's dispatch, and a copy at 4 GB/s."""

_Choice = dict[Node, Target]
_Times = Mapping[Node, Mapping[Target, float]]


class CostScheduler:
    """List scheduling in order of rank. As that looks only one node ahead, its answer must also
    beat the simple ones: the order of preference, and each backend wherever it can."""

    def __init__(
        self, graph: Graph, assignment: Choices, timings: Timings, concurrent: bool
    ) -> None:
        self._graph = graph
        self._assignment = assignment
        self._timings = timings
        self._concurrent = concurrent
        self._times = {node: self._measured(node) for node in assignment.chosen}
        self._order = self._by_rank()

    def reassign(self) -> None:
        preferred = dict(self._assignment.chosen)
        backends = dict.fromkeys(backend for times in self._times.values() for backend in times)
        simple = [preferred | self._all_on(backend) for backend in backends]
        best = min([preferred, *simple, self._greedy()], key=self._total_time)
        for node, backend in best.items():
            if backend is not preferred[node]:
                reason = f"would finish later than {backend.id}, by the stored timings"
                self._assignment.move(node, backend, reason)

    def _measured(self, node: Node) -> Mapping[Target, float]:
        """The node's choices. It moves only from a measured backend to a measured backend."""
        work, preferred = Work.of(node), self._assignment.chosen[node]
        amount = work.amount(Bindings())
        times = {
            backend: time
            for backend in self._assignment.candidates(node)
            if (time := self._timings.estimate(backend.id, work.key, amount)) is not None
        }
        if preferred not in times or self._assignment.override(node):
            return {preferred: times.get(preferred, 0.0)}
        return times

    def _by_rank(self) -> Sequence[Node]:
        """Longest path to the end first, which is an order in which the nodes can run."""
        ranks: dict[Node, float] = {}
        for node in reversed(self._graph.nodes):
            times = list(self._times.get(node, {}).values()) or [0]
            later = (ranks[user] for value in node.outputs for user in value.users if user in ranks)
            ranks[node] = sum(times) / len(times) + max(later, default=0)
        return sorted(self._times, key=ranks.__getitem__, reverse=True)

    def _all_on(self, backend: Target) -> _Choice:
        return {node: backend for node, times in self._times.items() if backend in times}

    def _greedy(self) -> _Choice:
        """Each node goes where it finishes first."""
        timeline = _Timeline(self._times, self._timings, self._concurrent)
        for node in self._order:
            timeline.add(node, min(self._times[node], key=partial(timeline.finish_time, node)))
        return timeline.choice

    def _total_time(self, choice: _Choice) -> float:
        timeline = _Timeline(self._times, self._timings, self._concurrent)
        for node in self._order:
            timeline.add(node, choice[node])
        return timeline.time_to_host(self._graph.outputs)


class _Timeline:
    """A simulated run, to which nodes are added one by one. The backend `None` is the host."""

    def __init__(self, times: _Times, timings: Timings, concurrent: bool) -> None:
        self._times = times
        self._timings = timings
        self._concurrent = concurrent
        self.choice: _Choice = {}
        self._free_at: defaultdict[Target | None, float] = defaultdict(float)
        self._finished_at: dict[Node | None, float] = {}
        self._delivered: set[tuple[Value, Target | None]] = set()

    def finish_time(self, node: Node, backend: Target) -> float:
        made = (self._finished_at.get(value.producer, 0.0) for value in node.inputs)
        start = max([self._free_at[self._lane(backend)], *made])
        moving = sum(self._move(value, backend) for value in set(node.inputs))
        return start + moving + self._times[node][backend]

    def add(self, node: Node, backend: Target) -> None:
        finish = self.finish_time(node, backend)
        self._finished_at[node] = self._free_at[self._lane(backend)] = finish
        self._delivered.update((value, backend) for value in node.inputs)
        self.choice[node] = backend

    def time_to_host(self, outputs: Sequence[Value]) -> float:
        leaving = sum(self._move(value, None) for value in outputs)
        return max(self._finished_at.values(), default=0.0) + leaving

    def _lane(self, backend: Target) -> Target | None:
        """Unless jobs may overlap, all backends share one."""
        return backend if self._concurrent else None

    def _move(self, value: Value, target: Target | None) -> float:
        source = self.choice.get(value.producer) if value.producer else None
        if value.data is not None or source is target or (value, target) in self._delivered:
            return 0.0
        handover = UNMEASURED_HANDOVER_NS if source and target else 0
        return handover + self._copy(value, source) + self._copy(value, target)

    def _copy(self, value: Value, backend: Target | None) -> float:
        """The time between a backend's memory and the host's."""
        if backend is None or not backend.has_own_memory:
            return 0.0
        size = bytes_of(value.type, Bindings())
        measured = self._timings.estimate(backend.id, f"Copy/{value.dtype}", 2 * size)
        guess = UNMEASURED_HANDOVER_NS + UNMEASURED_COPY_NS_PER_BYTE * size
        if backend.device:
            guess = backend.device.transfer_ns(size)
        return guess if measured is None else measured
