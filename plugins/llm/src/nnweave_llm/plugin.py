"""The entry point: offers the loaders of GGUF files and decoder folders, and `nnweave generate`."""

from importlib import import_module
from pathlib import Path
from typing import Any

from nnweave import Command, hookimpl
from nnweave.errors import ModelError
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
        if source.is_folder:  # only to say how it is loaded
            return bool(_config_in(source.name)) and Path(source.name, "tokenizer.json").exists()
        return Path(source.name).name in CONFIG_FILES

    def rehearse(self, path: str, **options: Any) -> bool:
        is_ours = bool(_config_in(path)) or Path(path).name in CONFIG_FILES
        return is_ours and _rehearse(path, options)

    def load(self, source: ModelSource, options: LoadOptions) -> IModel:
        from nnweave_llm.folder.model import FolderModel

        if source.is_folder:
            raise ModelError(
                "a language model's folder is for `nnweave generate` and `nnweave_llm.load`; "
                f"here, name {_config_in(source.name)}"
            )
        return FolderModel(source, options)


def _config_in(folder: str) -> Path | None:
    return next(filter(Path.exists, (Path(folder, name) for name in CONFIG_FILES)), None)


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
