"""What a loader makes of a file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from nnweave.ir import Array, Builder, DType, Quantization, Value
from nnweave.lazy import dataclass

ANY_RANK = ("...",)
"""The shape of an input whose rank the file leaves open."""
DEFAULT_SIGNATURE = "serving_default"
FIRST_GRAPH = ""
"""As a signature, it names a file's first graph even if the default signature is another."""


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as users see it. A string in `shape` names a dynamic dimension."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    quantization: Quantization | None = None
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and standard deviation for pixels of 0 to 255, where the file gives them."""
    labels: tuple[str, ...] | None = None
    """The names of the classes, where the file gives them."""
    sample_rate: int | None = None
    """Of a waveform, in Hz, where the file gives it."""

    def __str__(self) -> str:
        return f'"{self.name}" {self.dtype}[{", ".join(map(str, self.shape))}]'


class IModel(ABC):
    """A parsed model, which can write itself into the IR for any shapes of input."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    """As the file declares them. Output shapes are only reported, never believed."""
    signatures: Sequence[str] = ()
    """The names of all the file's entry points. Their sessions share states of the same name."""
    properties: Mapping[str, bytes] = MappingProxyType({})
    """What the file's author has stored under names, which a writer carries over."""
    optional_inputs: Sequence[str] = ()
    """The names of further inputs, which have defaults and so are constants unless they are fed."""

    def with_inputs(self, names: Sequence[str]) -> IModel:
        """The model with these of its `optional_inputs` after its `inputs`."""
        raise NotImplementedError

    def default_of(self, name: str) -> Array:
        """The value of one of its `optional_inputs`."""
        raise NotImplementedError

    def other_graphs(self) -> Sequence[IModel]:
        """A model for each graph that the file's other signatures run."""
        return ()

    @abstractmethod
    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        """Add the model's operators and return its outputs, in order. Do not `finish`.

        It may be called many times: with symbolic sizes, with other sizes than the file declares,
        and with constants in place of inputs. Wrap each operator in `b.source`, and `b.label` every
        tensor that it writes, in the file's layout. List all unsupported operators in one error.
        """
