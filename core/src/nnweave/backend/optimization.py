"""A backend's answer when it is offered a partition of the graph."""

from collections.abc import Sequence
from typing import NamedTuple

from nnweave.backend.workload import IWorkload
from nnweave.ir import Node


class Substitution(NamedTuple):
    """One workload in place of some nodes. Its inputs and outputs are `part.extract(nodes)`'s.

    No path may leave the nodes and come back. `None` stands for the whole partition as it was
    offered, with its inputs and outputs; only then may the backend have rewritten it.
    """

    workload: IWorkload
    nodes: Sequence[Node] | None = None


class Failure(NamedTuple):
    """Nodes that the backend gives back after all; `None` stands for the whole partition."""

    reason: str
    nodes: Sequence[Node] | None = None


class OptimizationViews(NamedTuple):
    """Holds each node of the partition exactly once. Only the failed ones are placed again."""

    substitutions: Sequence[Substitution] = ()
    failed: Sequence[Failure] = ()
    untouched: Sequence[Node] = ()

    @staticmethod
    def whole(workload: IWorkload) -> "OptimizationViews":
        return OptimizationViews(substitutions=[Substitution(workload)])

    @staticmethod
    def refused(reason: str) -> "OptimizationViews":
        return OptimizationViews(failed=[Failure(reason)])
