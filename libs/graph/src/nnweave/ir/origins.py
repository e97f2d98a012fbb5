"""What nodes and values remember of the model file."""

from nnweave.lazy import dataclass


@dataclass(frozen=True)
class Origin:
    """An operator of the model file, which nodes remember through every rewrite."""

    index: int
    kind: str
    name: str = ""
    subgraph: int = 0

    @property
    def address(self) -> str:
        """Its index, as users write it: "7", or "2:7" in subgraph 2."""
        return f"{self.subgraph}:{self.index}" if self.subgraph else str(self.index)

    def __str__(self) -> str:
        name = f' "{self.name}"' if self.name else ""
        place = f"subgraph {self.subgraph}, " if self.subgraph else ""
        return f"{place}node {self.index} ({self.kind}{name})"


@dataclass(frozen=True)
class Label:
    """A tensor of the model file: its name, and the operator that writes it, if any.

    After rewriting, the value that bears it holds the same numbers, perhaps in another layout.
    """

    name: str
    origin: Origin | None = None
