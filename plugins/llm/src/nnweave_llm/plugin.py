"""The entry point: offers the loaders of GGUF files and decoder folders, and `nnweave generate`."""

from importlib import import_module
from pathlib import PurePath
from typing import Any

from nnweave import Command, hookimpl
from nnweave.formats import ILoader, IModel, LoadOptions, ModelSource

CONFIG_FILES = "genai_config.json", "config.json"


class GgufLoader(ILoader):
    name = "gguf"
    suffixes = (".gguf",)

    def recognizes(self, source: ModelSource) -> bool:
        return source.head.startswith(b"GGUF")

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_llm.gguf.model import GgufModel

        return GgufModel(source, options)


class FolderLoader(ILoader):
    """A folder is loaded by its configuration file, so that it is cached as any file is."""

    name = "decoder"

    def recognizes(self, source: ModelSource) -> bool:
        return not source.is_folder and PurePath(source.name).name in CONFIG_FILES

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_llm.folder.model import FolderModel

        return FolderModel(source, options)


@hookimpl
def nnweave_loaders() -> list[ILoader]:
    return [GgufLoader(), FolderLoader()]


def _generate() -> Any:
    return import_module("nnweave_llm.command").command


@hookimpl
def nnweave_commands() -> list[Command]:
    return [Command("generate", "Continue a prompt with a language model, or chat.", _generate)]
