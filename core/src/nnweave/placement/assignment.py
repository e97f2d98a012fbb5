"""Gives each node to the first backend that accepts it, and keeps the others' reasons."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from nnweave.backend import Refusal
from nnweave.config import RuntimeConfig
from nnweave.errors import UnsupportedError
from nnweave.hints import nearest
from nnweave.ir import Composite, Graph, Node, Origin
from nnweave.ops import ReadDims
from nnweave.placement.backends import ActiveBackend
from nnweave.probes import Probe

__all__ = ["selectors"]

_T = TypeVar("_T")

CORE_OPERATORS = (ReadDims, Probe)
"""The core's own bookkeeping, which no backend is asked about."""
MAX_INDEX_DIGITS = 9
"""A name may be all digits too, and too long for `int`."""


class Assignment:
    """The backend of each node of one graph."""

    def __init__(self, backends: Sequence[ActiveBackend], config: RuntimeConfig) -> None:
        self._backends, self._config = backends, config
        self.chosen: dict[Node, ActiveBackend] = {}
        self.declined: defaultdict[Node, dict[str, str]] = defaultdict(dict)

    def assign(self, nodes: Iterable[Node]) -> None:
        """Raises one error for all nodes that no backend takes."""
        homeless = []
        for node in nodes:
            if isinstance(node.op, CORE_OPERATORS):
                continue
            if backend := next(iter(self.candidates(node)), None):
                self.chosen[node] = backend
            else:
                homeless.append(node)
        if homeless:
            lines = dict.fromkeys(f"{node}: {self._reasons(node)}" for node in homeless)
            raise UnsupportedError("\n  ".join(["no backend runs these operators:", *lines]))

    def candidates(self, node: Node) -> Iterable[ActiveBackend]:
        """The backends that accept a node, best first. Each is asked only when it is needed."""
        wanted = self.override(node)
        for backend in sorted(self._backends, key=lambda backend: backend.id != wanted):
            if backend.id in self.declined[node]:
                continue
            if refusal := self._forbidden(backend, node, wanted) or backend.check(node):
                self.declined[node][backend.id] = refusal.reason
            else:
                yield backend

    def override(self, node: Node) -> str | None:
        return select(self._config.placement, node.origins, node.op.kind)

    def _forbidden(self, backend: ActiveBackend, node: Node, wanted: str | None) -> Refusal | None:
        config = self._config
        if backend.capabilities.reference:
            if node.subgraphs or isinstance(node.op, Composite):
                return None  # it computes nothing itself, so only its bodies are restricted
            if config.protected:
                return Refusal("has no protected memory")
        elif config.backends is not None and backend.id not in (*config.backends, wanted):
            return Refusal("is named only for other operators")
        if config.strict and not backend.named:
            return Refusal("is not named, and strict is set")
        return None

    def _reasons(self, node: Node) -> str:
        return "; ".join(f"{name} {reason}" for name, reason in self.declined[node].items())


def selectors(origin: Origin) -> list[str]:
    """What users may call an operator of the file, most specific first."""
    return [origin.address, origin.name, origin.kind]


def check_selectors(keys: Iterable[int | str], root: Graph) -> None:
    """Warn of near misses. They are no error, as one configuration may serve many models."""
    known = set()
    for node in root.all_nodes():
        known.add(node.op.kind)
        for origin in node.origins:
            known.update((origin.name, origin.kind))
    for key in keys:
        if isinstance(key, int) or key in known:
            continue
        if meant := nearest(key, known, cutoff=0.75):
            warnings.warn(f'no operator is called "{key}"; did you mean "{meant}"?', stacklevel=1)


def select(table: Mapping[int | str, _T], origins: Sequence[Origin], kind: str) -> _T | None:
    """The table's entry for a node: by index, else name, else type in the file, else in the IR."""
    if not table:
        return None
    keys = [key for level in zip(*map(selectors, origins), strict=True) for key in level]
    for key in (*keys, kind):
        if key in table:
            return table[key]
        if key.isdecimal() and len(key) <= MAX_INDEX_DIGITS and int(key) in table:
            return table[int(key)]
    return None
