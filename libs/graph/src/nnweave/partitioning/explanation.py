"""Where each operator of the file runs, and why not elsewhere."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from nnweave.ir import Graph, Node, Origin
from nnweave.lazy import dataclass
from nnweave.partitioning.targets import Choices

__all__ = ["OperatorPlacement"]

MAX_SHOWN_NAME = 48
FAULT = "failed to prepare its partition"


@dataclass(frozen=True)
class OperatorPlacement:
    """An operator of the file. Those that are added, as for `float_io`, have a negative index."""

    origin: Origin
    backends: tuple[str, ...]
    """Several if it became several nodes; none if constant folding or pruning removed it."""
    declined: Mapping[str, str]
    kinds: tuple[str, ...]
    """The operators of the IR that it is part of."""
    inputs: tuple[Origin, ...]
    """The operators whose results it reads."""


class PlacementRecord:
    """Gathers the placements of a graph and its bodies, without holding on to their nodes."""

    def __init__(self) -> None:
        # The dicts of `None` are ordered sets.
        self._inputs: dict[Origin, dict[Origin, None]] = {}
        self._backends: defaultdict[Origin, dict[str, None]] = defaultdict(dict)
        self._declined: defaultdict[Origin, dict[str, str]] = defaultdict(dict)
        self._kinds: defaultdict[Origin, dict[str, None]] = defaultdict(dict)
        self._unnamed = 0
        self.reasons: set[str] = set()

    @property
    def backends(self) -> set[str]:
        """Those that compute anything."""
        return set().union(*self._backends.values())

    @property
    def has_faults(self) -> bool:
        """Whether a backend raised, which it may not do another time."""
        return any(reason.startswith(FAULT) for reason in self.reasons)

    def add_file(self, root: Graph) -> None:
        """Note the operators and their edges, before any rewrite."""
        for node in root.all_nodes():
            if not node.origins:
                self._unnamed += 1
                node.origins = (Origin(-self._unnamed, node.op.kind),)
            needs = self._inputs.setdefault(node.origins[0], {})
            for value in node.inputs:
                if value.producer:
                    needs.update(dict.fromkeys(value.producer.origins))

    def add(self, assignment: Choices, fused: Iterable[Node]) -> None:
        """The bodies of `fused` nodes run where those do."""
        for node, backend in assignment.chosen.items():
            self._note(node, backend.id, assignment.declined[node])
        for node in fused:
            for body in node.subgraphs:
                for inner in body.all_nodes():
                    self._note(inner, assignment.chosen[node].id, {})

    def _note(self, node: Node, backend: str, declined: Mapping[str, str]) -> None:
        self.reasons.update(declined.values())
        for origin in node.origins or (Origin(-1 - self._unnamed, "added by a rewrite"),):
            self._backends[origin][backend] = None
            self._kinds[origin][node.op.kind] = None
            self._declined[origin].update(declined)

    def operators(self) -> list[OperatorPlacement]:
        added = {origin for origin in self._inputs if origin.index < 0}
        origins = (self._inputs.keys() - added) | self._backends.keys()
        return [
            OperatorPlacement(
                origin,
                tuple(self._backends.get(origin, ())),
                dict(self._declined.get(origin, {})),
                tuple(self._kinds.get(origin, ())),
                tuple(need for need in self._inputs.get(origin, ()) if need != origin),
            )
            for origin in sorted(origins, key=_file_order)
        ]


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `Session.explain` gives. It prints as a table."""

    model: str
    operators: Sequence[OperatorPlacement]
    notes: Sequence[str] = ()

    @property
    def counts(self) -> Counter[str]:
        """How many operators each backend has a share in."""
        return Counter(backend for operator in self.operators for backend in operator.backends)

    def as_dict(self) -> dict[str, Any]:
        operators = [asdict(operator) for operator in self.operators]
        return {"model": self.model, "operators": operators, "notes": list(self.notes)}

    def __repr__(self) -> str:
        rows = [("#", "operator", "name", "backend", "declined"), *map(_row, self.operators)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        shares = ", ".join(f"{count} on {name}" for name, count in self.counts.most_common())
        return "\n".join([f"{self.model}: {shares or 'nothing to run'}", *self.notes, *table])


def _file_order(origin: Origin) -> tuple[bool, int, int, str]:
    """Operators that were added come last."""
    return origin.index < 0, origin.subgraph, abs(origin.index), origin.name


def _row(operator: OperatorPlacement) -> tuple[str, str, str, str, str]:
    origin = operator.origin
    name = repr(origin.name)[1:-1]  # a file's text must not reach the terminal as control codes
    custom = [kind for kind in operator.kinds if kind.startswith("Custom:")]
    return (
        origin.address if origin.index >= 0 else "-",
        repr(origin.kind)[1:-1],
        name if len(name) <= MAX_SHOWN_NAME else "..." + name[3 - MAX_SHOWN_NAME :],
        (", ".join(operator.backends) or "(folded)") + (" (custom operator)" if custom else ""),
        "; ".join(f"{backend}: {reason}" for backend, reason in operator.declined.items()),
    )
