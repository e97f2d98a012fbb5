"""Adds to a graph what observers must see."""

from collections.abc import Sequence
from dataclasses import field
from itertools import islice
from typing import Any

import numpy as np

from nnweave.backend import IExecutable, IWorkload
from nnweave.execution.context import current_run
from nnweave.ir import (
    Bindings,
    Builder,
    Evaluator,
    Graph,
    Label,
    Operator,
    TensorType,
    Value,
    operator,
)
from nnweave.observer import IExecutionObserver


@operator
class Probe(Operator):
    """Shows an observer all inputs but the first, which it passes on so as not to be pruned."""

    folds = False
    pure = False
    observer: IExecutionObserver = field(repr=False)
    counts: tuple[tuple[Label, int], ...] = field(repr=False)

    def infer(self, passed: TensorType, *_: TensorType) -> TensorType:
        return passed


class ProbeWorkload(IWorkload, IExecutable):
    def __init__(self, op: Probe) -> None:
        self._op = op

    def bind(self, sizes: Bindings) -> IExecutable:
        return self

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        np.copyto(outputs[0], inputs[0])
        run = current_run.get()
        if run and self._op.observer in run.observers:
            arrays = iter(inputs[1:])
            seen = [(label, list(islice(arrays, count))) for label, count in self._op.counts]
            self._op.observer.probed(run.subgraph, seen)


def add_probes(root: Graph, observer: IExecutionObserver, evaluate: Evaluator) -> None:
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
