"""The two ways in which vocabularies spell bytes, and the `tokenizers` package that splits text."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nnweave.errors import ModelError

SPACE = "▁"
"""SentencePiece's spelling of a space."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(0x100)) - set(_VISIBLE))
BYTE_OF = {chr(x): x for x in _VISIBLE} | {chr(0x100 + n): x for n, x in enumerate(_HIDDEN)}
"""In a byte-level vocabulary, each byte is spelled as a visible character."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def byte_level_piece(spelling: str) -> bytes:
    if BYTE_OF.keys() >= set(spelling):
        return bytes(map(BYTE_OF.__getitem__, spelling))
    return spelling.encode(errors="replace")


def sentencepiece_piece(spelling: str) -> bytes:
    if found := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(found[1])
    return spelling.replace(SPACE, " ").encode(errors="replace")


def compile_tokenizer(spec: Mapping[str, Any]) -> Callable[[str], list[int]]:
    """The encoder for the contents of a tokenizer.json, without its added tokens."""
    from tokenizers import Tokenizer

    unused = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
    with _blaming_vocabulary():
        tokenizer: Any = Tokenizer.from_str(json.dumps({**spec, **unused, "added_tokens": []}))
        if hasattr(tokenizer, "compile"):  # from version 1.0, only its result can encode
            tokenizer = tokenizer.compile()

    def encode(text: str) -> list[int]:
        with _blaming_vocabulary():
            return list(tokenizer.encode(text, add_special_tokens=False).ids)

    return encode


@contextmanager
def _blaming_vocabulary() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The package raises plain `Exception`s, and panics that are not even that.
        if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
            raise
        raise ModelError(f"the model's tokenizer does not work: {error}") from error
