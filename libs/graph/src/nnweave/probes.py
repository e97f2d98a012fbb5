"""Adds to a graph what observers must see."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any, Protocol

from nnweave.ir import (
    Array,
    Builder,
    Evaluator,
    Graph,
    Label,
    Operator,
    TensorType,
    Value,
    operator,
)


class Prober(Protocol):
    """The methods of `IExecutionObserver` that concern probes."""

    def probe(self, b: Builder, value: Value, label: Label) -> Sequence[Value]: ...

    def probed(self, run: Any, seen: Sequence[tuple[Label, Sequence[Array]]]) -> None: ...


@operator
class Probe(Operator):
    """Shows an observer all inputs but the first, which it passes on so as not to be pruned."""

    folds = False
    pure = False
    observer: Prober = field(repr=False)
    counts: tuple[tuple[Label, int], ...] = field(repr=False)

    def infer(self, passed: TensorType, *_: TensorType) -> TensorType:
        return passed


def add_probes(root: Graph, observer: Prober, evaluate: Evaluator) -> None:
    for graph in list(root.walk()):
        b = Builder(evaluate, graph)
        counts: list[tuple[Label, int]] = []
        watched: list[Value] = []
        for value in graph.values():
            for label in list(value.labels):
                if probes := observer.probe(b, value, label):
                    counts.append((label, len(probes)))
                    watched += probes
        if counts and graph.outputs:
            first, *others = graph.outputs
            graph.set_outputs([b.add(Probe(observer, tuple(counts)), first, *watched), *others])
