"""The entry point: offers the ONNX loader."""

import re

from nnweave import hookimpl
from nnweave.formats import ILoader, IModel, LoadOptions, ModelSource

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


@hookimpl
def nnweave_loaders() -> list[ILoader]:
    return [OnnxLoader()]
