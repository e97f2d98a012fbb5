"""Records the least and greatest element of each float tensor of a model's file."""

import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from nnweave.concurrency import fork_safe_lock
from nnweave.ir import Array, Builder, Graph, Label, Value, float32
from nnweave.observer import IExecutionObserver, SubgraphRun
from nnweave_builtin.observers.minmax_file import RECORD, MinMaxFile, MinMaxRun
from nnweave_builtin.observers.minmax_probes import extremes

_CONTROL_FLOW = ("IF", "WHILE", "If", "Loop")
"""As in onert, their results are recorded only in the subgraphs that compute them."""


class Site(NamedTuple):
    """Where a tensor's record goes: under the operator that writes it, or an input's position."""

    subgraph: int
    is_input: bool
    number: int
    name: str


def recorded_tensors(graph: Graph) -> Iterator[tuple[Site, Value]]:
    """The float tensors of the file that depend on the inputs, in a graph as it was imported."""
    varying = dict.fromkeys(graph.inputs)
    for node in graph.nodes:
        if not node.op.pure or any(value in varying for value in node.inputs):
            varying.update(dict.fromkeys(node.outputs))
    positions = {value: position for position, value in enumerate(graph.inputs)}
    for value in varying:
        if value.dtype.kind != "f" or 0 in value.shape:
            continue
        for label in value.labels:
            if origin := label.origin:
                if origin.kind not in _CONTROL_FLOW:
                    is_input = origin.kind == "INPUT"
                    yield Site(origin.subgraph, is_input, origin.index, label.name), value
            elif value in positions:
                yield Site(0, True, positions[value], label.name), value


class _Table:
    """The sites of one graph, in the order of its probe's rows, and their ranges so far."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.low, self.high = (np.full(len(sites), end, float32) for end in (np.inf, -np.inf))
        blank = np.array([(0, site.subgraph, site.number, 0, 0) for site in sites], RECORD)
        self._blank = blank.view(f"V{RECORD.itemsize}")
        # A subgraph that was inlined still gets a run of its own, in the order that they end.
        ending = list(dict.fromkeys(site.subgraph for site in reversed(sites)))[::-1]
        subgraphs, is_input = blank["subgraph"], np.array([site.is_input for site in sites])
        self._blocks = [
            ((subgraphs == number) & ~is_input, (subgraphs == number) & is_input)
            for number in sorted(ending, key=lambda number: number == 0)
        ]

    def runs(self, low: Array, high: Array, kept: Array) -> list[MinMaxRun]:
        rows = self._blank.copy()  # NumPy copies and picks from plain arrays far faster
        records = rows.view(RECORD)
        records["min"], records["max"] = low, high
        return [MinMaxRun(*(rows[part & kept].view(RECORD) for part in b)) for b in self._blocks]


def start_anew(file: MinMaxFile) -> None:
    if earlier := file.set_aside():
        warnings.warn(f"{file.path.name} starts anew; its runs are kept in {earlier}", stacklevel=1)


class MinMaxRecorder(IExecutionObserver):
    """Appends each subgraph execution to the minmax.bin at `path`, if any, as soon as it ends.

    The format cannot tell which weights its runs are of, so a file that holds some is first moved
    to another name, with a warning. With `append` it is added to, as by several processes at once.

    NaN is skipped and infinities are kept. A tensor with no finite value gets no record; it is
    named in a warning and in `not_finite`. An operator has a record for each float output.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, append: bool = False) -> None:
        self._file = None if path is None else MinMaxFile(path)
        if self._file:
            if not append:
                start_anew(self._file)
            self._file.append(())  # so that a foreign file is refused before any run
        self.runs = 0
        """Executions of the model, not counting its subgraphs'."""
        self.not_finite: set[str] = set()
        self._lock = fork_safe_lock()
        self._probed: weakref.WeakSet[Builder] = weakref.WeakSet()
        self._numbers: dict[tuple[Site, ...], int] = {}
        self._tables: list[_Table] = []

    def ranges(self) -> dict[str, tuple[float, float]]:
        """Each tensor's least and greatest element over all runs, by its name in the file."""
        ranges: dict[str, tuple[float, float]] = {}
        with self._lock:
            for table in self._tables:
                for site, low, high in zip(table.sites, table.low, table.high, strict=True):
                    if low <= high:
                        least, most = ranges.get(site.name, (low, high))
                        ranges[site.name] = float(min(least, low)), float(max(most, high))
        return ranges

    def probe(self, b: Builder, value: Value, label: Label) -> Sequence[Value]:
        """The first call for a graph answers for all of it: a table's number, and its rows."""
        if b in self._probed:
            return ()
        self._probed.add(b)
        if not (tensors := list(recorded_tensors(b.graph))):
            return ()
        sites, values = zip(*tensors, strict=True)
        with self._lock:
            number = self._numbers.setdefault(sites, len(self._tables))
            if number == len(self._tables):
                self._tables.append(_Table(sites))
        return b.constant(number), extremes(b, values)

    def probed(self, run: SubgraphRun, seen: Sequence[tuple[Label, Sequence[Array]]]) -> None:
        ((_, (number, bounds)),) = seen
        table = self._tables[int(number)]
        low, high = bounds[::2], bounds[1::2]
        kept = (low <= high) & (low < np.inf) & (high > -np.inf)
        if not kept.all():
            self._report(run, [site.name for site in compress(table.sites, ~kept)])
        with self._lock:
            np.minimum(table.low, low, out=table.low, where=kept)
            np.maximum(table.high, high, out=table.high, where=kept)
            self.runs += run.parent is None
        if self._file:
            self._file.append(table.runs(low, high, kept))

    def _report(self, run: SubgraphRun, names: Sequence[str]) -> None:
        if new := [name for name in names if name not in self.not_finite]:
            self.not_finite.update(new)
            listed = ", ".join(f'"{name}"' for name in new)
            warnings.warn(f"{run.model}: no finite value to record in {listed}", stacklevel=1)
