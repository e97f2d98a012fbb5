"""The entry point: offers the loaders of GGUF files and decoder folders, and `nnweave generate`."""

from importlib import import_module
from pathlib import Path
from typing import Any

from nnweave import Command, hookimpl
from nnweave.formats import ILoader, IModel, LoadOptions, ModelSource
from nnweave_llm.folder import CONFIG_FILES


class GgufLoader(ILoader):
    name = "gguf"
    suffixes = (".gguf",)

    def recognizes(self, source: ModelSource) -> bool:
        return source.head.startswith(b"GGUF")

    def rehearse(self, path: str, **options: Any) -> bool:
        return path.lower().endswith(self.suffixes) and _rehearse(path, options)

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_llm.gguf.model import GgufModel

        return GgufModel(source, options)


class FolderLoader(ILoader):
    """A folder is loaded by its configuration file, so that it is cached as any file is."""

    name = "decoder"

    def recognizes(self, source: ModelSource) -> bool:
        return not source.is_folder and Path(source.name).name in CONFIG_FILES

    def rehearse(self, path: str, **options: Any) -> bool:
        is_folder = any(Path(path, name).exists() for name in CONFIG_FILES)
        return (is_folder or Path(path).name in CONFIG_FILES) and _rehearse(path, options)

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_llm.folder.model import FolderModel

        return FolderModel(source, options)


def _rehearse(path: str, options: dict[str, Any]) -> bool:
    """Prompts and single tokens, first and later, in case any needs its own specialization."""
    from nnweave_llm.model import load

    with load(path, **options) as model:
        for counts in ((1, 1, 2), (2, 1, 2)):
            sequence = model.sequence()
            for count in counts:
                sequence.feed([0] * count)
    return True


@hookimpl
def nnweave_loaders() -> list[ILoader]:
    return [GgufLoader(), FolderLoader()]


def _generate() -> Any:
    return import_module("nnweave_llm.command").command


@hookimpl
def nnweave_commands() -> list[Command]:
    return [Command("generate", "Continue a prompt with a language model, or chat.", _generate)]
