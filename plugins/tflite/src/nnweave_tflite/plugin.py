"""The hooks. Everything else is imported when a file is read or written."""

from collections.abc import Sequence

from nnweave import ImportedGraph, hookimpl
from nnweave.formats import ILoader, IModel, IWriter, LoadOptions, ModelSource
from nnweave.ir import Graph
from nnweave_tflite import MANIFEST, ZIP_MAGIC


class FlatLoader(ILoader):
    name = "tflite"
    suffixes = (".tflite", ".lite", ".circle")

    def recognizes(self, source: ModelSource) -> bool:
        return source.head[4:8] in (b"TFL3", b"CIR0")

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_tflite.read.file import File, Namespace
        from nnweave_tflite.read.model import FlatModel

        return FlatModel(File(source.view().data, Namespace()), options)


class PackageLoader(ILoader):
    name = "nnpackage"
    suffixes = (".nnpackage", ".nnpkg")

    def recognizes(self, source: ModelSource) -> bool:
        if source.is_folder:
            unpickled = MANIFEST in source.companions
            return unpickled or bool(source.path and (source.path / MANIFEST).exists())
        is_named = source.name.lower().endswith(self.suffixes)  # then a warm load need not read it
        return source.head.startswith(ZIP_MAGIC) and (is_named or b"MANIFEST" in source.data)

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_tflite.read.package import load_package

        return load_package(source, options)


class FlatWriter(IWriter):
    holds_packed_weights = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.suffixes = (f".{name}",)

    def write(self, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> bytes:
        return self.write_model([ImportedGraph(graph, tuple(input_names), tuple(output_names))])

    def write_model(self, graphs: Sequence[ImportedGraph]) -> bytes:
        from nnweave_tflite.format.schemas import CIRCLE, TFLITE
        from nnweave_tflite.write.model import write_model

        schema = CIRCLE if self.name == "circle" else TFLITE
        return write_model(schema, graphs)


@hookimpl
def nnweave_loaders() -> list[ILoader]:
    return [FlatLoader(), PackageLoader()]


@hookimpl
def nnweave_writers() -> list[IWriter]:
    return [FlatWriter("tflite"), FlatWriter("circle")]
