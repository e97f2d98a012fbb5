"""What a converter may know of the graph or function that its node is in."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import field
from typing import Self

from nnweave.errors import ModelError
from nnweave.formats import Limits
from nnweave.ir import Array, Builder, Dim, Origin, Value
from nnweave.lazy import dataclass
from nnweave_onnx.decoding import Decoder
from nnweave_onnx.elements import Tensor
from nnweave_onnx.ordering import Step
from nnweave_onnx.schema import Proto


@dataclass(frozen=True)
class Scope(ABC):
    """The tensors that a graph's nodes can name."""

    b: Builder
    opsets: Mapping[str, int]
    decoder: Decoder
    limits: Limits
    names: ChainMap[str, Tensor | None] = field(default_factory=ChainMap)
    """`None` stands for an optional input that a function was not given."""
    declared: dict[str, Proto] = field(default_factory=dict)
    """The `ValueInfoProto`s of this graph."""
    arguments: Mapping[str, Proto] = field(default_factory=dict)
    """In a function, the attributes that it was called with."""
    number: int | None = 0
    """The subgraph's number. `None` in a function, whose nodes are credited to the calling one."""
    named_sizes: dict[str, Dim] = field(default_factory=dict)
    """The symbolic sizes that `onnx`'s shape inference has been shown, by their names there."""
    stored: dict[Value, Array] = field(default_factory=dict)
    """The narrow matrices of the file, by the values that they are widened to."""

    def find(self, name: str) -> Tensor | None:
        if name not in self.names:
            raise ModelError(f'"{name}" is read before anything writes it')
        return self.names[name]

    def define(self, name: str, tensor: Tensor) -> None:
        self.names[name] = tensor
        if self.number is not None:
            self.b.label(tensor.value, name)

    def crediting(self, index: int, node: Proto) -> AbstractContextManager[None]:
        """Attribute what is built, and any error, to this node."""
        if self.number is None:
            return nullcontext()
        return self.b.source(Origin(index, node.op_type, node.name, self.number))

    @abstractmethod
    def run_steps(self, steps: Sequence[Step], wanted: Set[str]) -> None:
        """Build these nodes. Afterwards only the `wanted` names are sure to be found."""

    @abstractmethod
    def nested(self, b: Builder, index: int, attribute: str) -> Self:
        """The scope of a subgraph of this graph's node `index`."""

    @abstractmethod
    def run_graph(self, graph: Proto, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Build the graph's nodes in this scope, and give its outputs."""
