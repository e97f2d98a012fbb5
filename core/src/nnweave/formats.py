"""What a plugin implements to read or write a file format."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

from nnweave.custom import CustomOperator
from nnweave.errors import ModelError, UnsupportedError
from nnweave.files import write_atomically
from nnweave.graph_model import WithConstants, spec_of
from nnweave.importing import ImportedGraph
from nnweave.ir import Graph
from nnweave.lazy import dataclass
from nnweave.limits import Limits
from nnweave.model import ANY_RANK, DEFAULT_SIGNATURE, FIRST_GRAPH, IModel, TensorSpec
from nnweave.source import Location, ModelSource, open_source

__all__ = [
    "ANY_RANK",
    "DEFAULT_SIGNATURE",
    "FIRST_GRAPH",
    "ILoader",
    "IModel",
    "IWriter",
    "Limits",
    "LoadOptions",
    "Location",
    "ModelSource",
    "TensorSpec",
    "WithConstants",
    "open_source",
    "spec_of",
]


def _no_loaders(source: ModelSource) -> IModel:
    raise UnsupportedError(f"{source.name}: a model within a model needs a runtime to load it")


@dataclass(frozen=True, eq=False)
class LoadOptions:
    signature: str | None = None
    """Which of the file's entry points to load; `None` for its default one."""
    custom_operators: Mapping[str, CustomOperator] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The user's `format_options` under this loader's name."""
    load: Callable[[ModelSource], IModel] = _no_loaders
    """Parses a member of a package with whichever loader knows it."""
    standalone: bool = False
    """Whether no other signature will run, so a variable that only others assign is constant."""


class ILoader(ABC):
    """Reads one format. It is cheap to import and create: keep heavy imports inside `load`."""

    name: str
    suffixes: tuple[str, ...] = ()
    """In lower case, with the dot. They are tried when no loader recognizes the contents."""

    @abstractmethod
    def recognizes(self, source: ModelSource) -> bool:
        """Whether the contents look like this format. It must be quick: use `source.head`."""

    def adopt(self, model: object) -> ModelSource | None:
        """The file for a model in memory, if that is an object of this format's own library."""
        return None

    def rehearse(self, path: str, **options: Any) -> bool:
        """For `nnweave compile`: load and run the model, if the plugin has its own way to.

        `options` are for `nnweave.load`. Says whether it did, in which case nothing else is tried.
        """
        return False

    @abstractmethod
    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        """Parse the model, or raise `ModelError`; the core adds the file's name."""


class IWriter(ABC):
    """Writes one format."""

    name: str
    suffixes: tuple[str, ...]
    holds_packed_weights = False
    """Whether `convert` is to leave float16 and block-quantized weights as `PackedWeights`."""

    @abstractmethod
    def write(self, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> bytes:
        """The file's contents, or an `UnsupportedError` that names each operator it cannot hold."""

    def write_model(self, graphs: Sequence[ImportedGraph]) -> bytes:
        """As `write`, for the graphs of all a model's signatures and with its metadata.

        A format that can hold those overrides this.
        """
        imported, *others = graphs
        if others:
            raise UnsupportedError(f"{self.name} holds one graph, but the model has {len(graphs)}")
        if (model := imported.model) and (model.signatures or _has_metadata(model)):
            warnings.warn(f"{self.name} holds no signatures and no metadata", stacklevel=1)
        return self.write(imported.graph, imported.input_names, imported.output_names)

    def save(self, graphs: Sequence[ImportedGraph], path: str | os.PathLike[str]) -> None:
        """Put what `write_model` gives in a file. A format of several files overrides this."""
        write_atomically(path, self.write_model(graphs))


def _has_metadata(model: IModel) -> bool:
    specs = (*model.inputs, *model.outputs)
    return bool(model.properties) or any(
        s.labels or s.normalization or s.sample_rate for s in specs
    )


def choose_loader(loaders: Sequence[ILoader], source: ModelSource) -> ILoader:
    by_content = (loader for loader in loaders if loader.recognizes(source))
    by_suffix = (loader for loader in loaders if source.name.lower().endswith(loader.suffixes))
    if loader := next(by_content, None) or next(by_suffix, None):
        return loader
    known = ", ".join(suffix for loader in loaders for suffix in loader.suffixes)
    found = "a folder" if source.is_folder else f"a file that starts with {source.head[:12]!r}"
    expected = f"expected a model ({known})" if known else "no loader is installed"
    raise ModelError(
        f"{expected}, but found {found}; "
        "formats come from plugins, such as nnweave-tflite and nnweave-onnx"
    )
