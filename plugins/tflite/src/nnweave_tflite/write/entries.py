"""Relates each graph to be written to the subgraph that it came from, to keep its signatures."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from nnweave import ImportedGraph
from nnweave.formats import DEFAULT_SIGNATURE, TensorSpec
from nnweave.ir import Value
from nnweave.lazy import dataclass
from nnweave_tflite.format.flat import Record
from nnweave_tflite.read.model import FlatModel

Side: TypeAlias = Literal["inputs", "outputs"]
SIDES: tuple[Side, Side] = "inputs", "outputs"


class Edge(NamedTuple):
    """An input or output to be written, with its position and spec in the model, if it had any."""

    name: str
    value: Value
    position: int | None
    spec: TensorSpec | None


@dataclass(frozen=True)
class Entry:
    """A graph that users of the file can run, as against the body of a branch or a loop."""

    imported: ImportedGraph

    @property
    def origin(self) -> FlatModel | None:
        model = self.imported.model
        return model if isinstance(model, FlatModel) else None

    def edges(self, side: Side) -> list[Edge]:
        imported = self.imported
        names = imported.input_names if side == "inputs" else imported.output_names
        specs = getattr(imported.model, side, ())
        before = {spec.name: (position, spec) for position, spec in enumerate(specs)}
        pairs = zip(names, getattr(imported.graph, side), strict=False)
        return [Edge(name, value, *before.get(name, (None, None))) for name, value in pairs]

    def names_in_file(self, side: Side) -> list[str]:
        """Those of the model's tensors, even if it was opened under a signature's."""
        tensors = getattr(self.origin.file.subgraph(self.origin.index), side) if self.origin else ()
        return [
            tensors[edge.position].name if tensors and edge.position is not None else edge.name
            for edge in self.edges(side)
        ]

    def signatures(self, subgraph: Record) -> Iterator[Record]:
        """For the subgraph that it has become. A model that had none gets the default one."""
        if not (self.origin and self.origin.signatures):
            yield self._signature(subgraph, None)
            return
        for old in self.origin.file.model["signature_defs"]:
            if old["subgraph_index"] == self.origin.index:
                yield self._signature(subgraph, old)

    def _signature(self, subgraph: Record, old: Record | None) -> Record:
        signature: Record = {side: self._tensor_maps(subgraph, side, old) for side in SIDES}
        return signature | {"signature_key": old["signature_key"] if old else DEFAULT_SIGNATURE}

    def _tensor_maps(self, subgraph: Record, side: Side, old: Record | None) -> list[Record]:
        """The old signature's names for the tensors that are left, and new tensors' own."""
        kept: dict[int, int] = {}
        added = []
        for edge, index in zip(self.edges(side), subgraph[side], strict=True):
            if old and self.origin and edge.position is not None:
                before = self.origin.file.model["subgraphs"][self.origin.index][side]
                kept.setdefault(before[edge.position], index)
            else:
                added.append({"name": edge.name, "tensor_index": index})
        maps = old[side] if old else ()
        if old and (lost := [each["name"] for each in maps if each["tensor_index"] not in kept]):
            warn_left_out(f"the {side} {lost} of the signature {old['signature_key']!r}")
        return [
            each | {"tensor_index": kept[each["tensor_index"]]}
            for each in maps
            if each["tensor_index"] in kept
        ] + added


def entries_of(graphs: Sequence[ImportedGraph]) -> list[Entry]:
    """In their file's order, as runtimes that know no signatures run the first."""
    entries = sorted(map(Entry, graphs), key=lambda e: e.origin.index if e.origin else 0)
    if origin := entries[0].origin:
        written = {entry.origin.index for entry in entries if entry.origin}
        signatures = origin.file.model["signature_defs"]
        if lost := [s["signature_key"] for s in signatures if s["subgraph_index"] not in written]:
            warn_left_out(f"the signature(s) {', '.join(map(repr, lost))}")
    return entries


def warn_left_out(what: str) -> None:
    warnings.warn(f"the new file leaves out {what}", stacklevel=1)
