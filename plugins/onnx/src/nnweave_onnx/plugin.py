"""The entry point: offers the ONNX loader and writer."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nnweave import ImportedGraph, hookimpl
from nnweave.formats import ILoader, IModel, IWriter, LoadOptions, ModelSource
from nnweave.ir import Graph

# ONNX has no signature. A model starts with its IR version, then the tag of another of its fields.
_START = re.compile(rb"\x08[\x01-\x40][\x12\x1a\x22\x28\x32\x3a\x42]")


class OnnxLoader(ILoader):
    name = "onnx"
    suffixes = (".onnx",)

    def recognizes(self, source: ModelSource) -> bool:
        return bool(_START.match(source.head))

    def adopt(self, model: object) -> ModelSource | None:
        descriptor = getattr(model, "DESCRIPTOR", None)
        if getattr(descriptor, "full_name", "") != "onnx.ModelProto":
            return None
        return ModelSource("<ModelProto>", model.SerializeToString())  # type: ignore[attr-defined]

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_onnx.model import OnnxModel

        return OnnxModel(source, options)


class OnnxWriter(IWriter):
    name = "onnx"
    suffixes = (".onnx",)
    holds_packed_weights = True

    def write(self, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> bytes:
        return self.write_model([ImportedGraph(graph, tuple(input_names), tuple(output_names))])

    def write_model(self, graphs: Sequence[ImportedGraph]) -> bytes:
        from nnweave_onnx.write.model import OnnxDraft

        return OnnxDraft(graphs).to_bytes()

    def save(self, graphs: Sequence[ImportedGraph], path: str | os.PathLike[str]) -> None:
        from nnweave_onnx.write.model import OnnxDraft

        OnnxDraft(graphs).save(Path(path))


@hookimpl
def nnweave_writers() -> list[IWriter]:
    return [OnnxWriter()]


@hookimpl
def nnweave_loaders() -> list[ILoader]:
    return [OnnxLoader()]
