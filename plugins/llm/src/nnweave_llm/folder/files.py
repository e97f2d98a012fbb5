"""What `load` needs of a folder, which it finds without reading the ONNX file."""

import os
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nnweave.errors import ModelError
from nnweave.formats import ModelSource, open_source
from nnweave.importing import naming
from nnweave_llm.decoder import DecoderFiles
from nnweave_llm.folder import CONFIG_FILES

if TYPE_CHECKING:
    from nnweave_llm.text.tokenizer import Tokenizer

_HUB = "hf://"


def find_folder(path: str) -> DecoderFiles | None:
    """`None` if the path is not a folder, nor a folder's configuration or ONNX file."""
    is_remote = path.startswith(_HUB)
    if path.endswith(".onnx"):
        whole = path if is_remote else Path(os.path.abspath(path)).as_posix()  # noqa: PTH100
        if not (is_remote or Path(path).exists()):
            raise ModelError(f"{path}: cannot read the model: there is no such file")
        folder = posixpath.dirname(whole)
        is_nested = posixpath.basename(folder) == "onnx"  # as on the Hub
        source = _open_config(folder, *[posixpath.dirname(folder)] * is_nested)
        return _describe(source, whole.removeprefix(posixpath.dirname(source.name) + "/"))
    if Path(path).name in CONFIG_FILES:
        return _describe(open_source(path), None)
    is_folder = not path.lower().endswith(".gguf") if is_remote else Path(path).is_dir()
    return _describe(_open_config(path.rstrip("/")), None) if is_folder else None


def _open_config(*folders: str) -> ModelSource:
    for path in (f"{folder}/{name}" for folder in folders for name in CONFIG_FILES):
        if not path.startswith(_HUB):
            if Path(path).exists():
                return open_source(path)
        elif path == f"{folders[-1]}/{CONFIG_FILES[-1]}":  # its error says what is wrong
            return open_source(path)
        else:
            with suppress(ModelError):
                return open_source(path)
    raise ModelError(
        f"{folders[0]}: expected a folder with {' or '.join(CONFIG_FILES)}; "
        "for GGUF, name the file itself"
    )


def _describe(source: ModelSource, file: str | None) -> DecoderFiles:
    from nnweave_llm.folder.config import find_decoder, read_config

    with naming(source.name):
        config = read_config(source)
        file = file or find_decoder(source, config)

    def read_tokenizer() -> "Tokenizer":
        from nnweave_llm.folder import vocabulary

        # A source of its own, so that these files do not join the key of the compiled model.
        return vocabulary.read_tokenizer(ModelSource(source.name, b"", source.path), config)

    return DecoderFiles(source, config.layers, config.context_length, read_tokenizer, file)
