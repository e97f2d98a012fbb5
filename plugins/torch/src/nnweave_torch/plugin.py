"""The entry point: offers the loader of exported programs."""

import sys

from nnweave import hookimpl
from nnweave.errors import UnsupportedError
from nnweave.formats import ILoader, IModel, LoadOptions, ModelSource


class ProgramLoader(ILoader):
    name = "torch"
    suffixes = (".pt2",)

    def recognizes(self, source: ModelSource) -> bool:
        """Never by its contents: PyTorch runs code from such a file, so its name must say so."""
        return False

    def adopt(self, model: object) -> ModelSource | None:
        export = sys.modules.get("torch.export")
        if not (export and isinstance(model, export.ExportedProgram)):
            return None
        from nnweave_torch.conversion import whole_to_onnx

        return whole_to_onnx(model, "<ExportedProgram>")

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        try:
            from nnweave_torch.conversion import read_program, whole_to_onnx
        except ImportError as error:
            raise UnsupportedError(f"a .pt2 file needs PyTorch installed: {error}") from error
        return options.load(whole_to_onnx(read_program(source.data), f"{source.name}.onnx"))


@hookimpl
def nnweave_loaders() -> list[ILoader]:
    return [ProgramLoader()]
