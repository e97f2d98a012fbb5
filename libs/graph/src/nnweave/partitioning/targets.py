"""What partitioning needs to know of a session's backends, and of the nodes that each has."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from nnweave.ir import Node


class Link(Protocol):
    """The way between the host and a device with a queue."""

    def transfer_ns(self, size: int) -> float: ...


class Target(Protocol):
    """A backend."""

    id: str

    @property
    def is_reference(self) -> bool: ...

    @property
    def has_own_memory(self) -> bool: ...

    @property
    def device(self) -> Link | None: ...


class Choices(Protocol):
    """The backend of each node of one graph."""

    @property
    def chosen(self) -> Mapping[Node, Target]: ...

    @property
    def declined(self) -> Mapping[Node, Mapping[str, str]]:
        """Each other backend's reason, by its id."""

    def candidates(self, node: Node) -> Iterable[Target]:
        """The backends that accept a node, best first."""

    def override(self, node: Node) -> str | None:
        """The backend that the user has named for a node."""

    def move(self, node: Node, backend: Any, reason: str) -> None:
        """Give a node to another of its candidates. The reason is that of its present backend."""
