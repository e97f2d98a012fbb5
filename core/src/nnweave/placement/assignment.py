"""Gives each node to the first backend that accepts it, and keeps the others' reasons."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nnweave.backend import Refusal
from nnweave.config import RuntimeConfig
from nnweave.errors import UnsupportedError
from nnweave.ir import Composite, Node
from nnweave.ops import ReadDims
from nnweave.placement.backends import ActiveBackend
from nnweave.probes import Probe
from nnweave.selectors import select

CORE_OPERATORS = (ReadDims, Probe)
"""The core's own bookkeeping, which no backend is asked about."""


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
        for backend in sorted(self._backends, key=lambda b: (b.id != wanted, b.on_trial)):
            if backend.id in self.declined[node]:
                continue
            if refusal := self._forbidden(backend, node, wanted) or backend.check(node):
                self.declined[node][backend.id] = refusal.reason
            else:
                yield backend

    def move(self, node: Node, backend: ActiveBackend, reason: str) -> None:
        self.declined[node][self.chosen[node].id] = reason
        self.chosen[node] = backend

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
