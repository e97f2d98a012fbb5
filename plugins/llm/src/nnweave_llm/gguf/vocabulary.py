"""The tokenizer that a GGUF file's metadata describes."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

import numpy as np

from nnweave.errors import UnsupportedError
from nnweave.ir import require
from nnweave_llm.gguf.header import Header
from nnweave_llm.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from nnweave_llm.text.pieces import byte_level_piece, compile_tokenizer, sentencepiece_piece
from nnweave_llm.text.sentencepiece import encode_by_scores
from nnweave_llm.text.tokenizer import END_MARKERS, AddedToken, Tokenizer

_PREFIX = "tokenizer.ggml"
_SENTENCEPIECE, _BYTE_LEVEL = "llama", "gpt2"


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def read_tokenizer(header: Header) -> Tokenizer:
    settings = header.under(_PREFIX)
    model = settings.get("model", str)
    if model not in (_SENTENCEPIECE, _BYTE_LEVEL):
        known = f"{_SENTENCEPIECE}, {_BYTE_LEVEL}"
        raise UnsupportedError(f"the tokenizer {model!r} is not supported; these are: {known}")
    spellings = header.strings(f"{_PREFIX}.tokens")
    kinds = _for_each_token(header, "token_type", len(spellings), _Kind.NORMAL)
    added, ids = {}, {text: token for token, text in enumerate(spellings)}
    markers = (ids[text] for text in END_MARKERS & ids.keys())
    for token in {*np.flatnonzero(np.not_equal(kinds, _Kind.NORMAL)).tolist(), *markers}:
        text, kind = spellings[token], kinds[token]
        # Some converters leave the markers as plain tokens.
        is_marker = text in END_MARKERS or (text == "</s>" and kind == _Kind.USER_DEFINED)
        if is_marker or kind in (_Kind.CONTROL, _Kind.UNKNOWN):
            added[text] = AddedToken(token, is_special=True)
            ids.pop(text, None)  # so that no merge makes it
        elif kind == _Kind.USER_DEFINED:
            added[text] = AddedToken(token, is_special=False)

    if model == _SENTENCEPIECE:
        adds_space, adds_start = settings.get("add_space_prefix", bool, True), True
        scores = _for_each_token(header, "scores", len(spellings), 0)
        named, to_bytes = {"unknown": 0, "bos": 1, "eos": 2}, sentencepiece_piece
        encode: Callable[[str], list[int]] = partial(encode_by_scores, ids=ids, scores=scores)
    else:
        pre_tokenizer = _pre_tokenizer(settings.get("pre", str, "default"))
        adds_space, adds_start = False, pre_tokenizer.adds_start
        named, to_bytes = {}, byte_level_piece
        encode = _byte_level_encoder(header, pre_tokenizer, ids)

    roles = "bos", "eos", "eot", "eom", "unknown", "padding"
    named = {role: settings.get(f"{role}_token_id", int, named.get(role, -1)) for role in roles}
    named = {role: token for role, token in named.items() if 0 <= token < len(spellings)}
    adds_start = settings.get("add_bos_token", bool, adds_start) and "bos" in named
    variables = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}

    def piece(token: int) -> bytes:
        is_text = 0 <= token < len(spellings) and kinds[token] != _Kind.UNUSED
        return to_bytes(spellings[token]) if is_text else b""

    return Tokenizer(
        lambda text, _is_first: encode(" " * adds_space + text),
        piece,
        added,
        start_tokens=[named["bos"]] if adds_start else [],
        end_tokens=[named[role] for role in ("eos", "eot", "eom") if role in named],
        adds_space=adds_space,
        chat_template=header.get("tokenizer.chat_template", str, ""),
        template_variables={v: spellings[named[k]] for k, v in variables.items() if k in named},
    )


def _for_each_token(header: Header, name: str, count: int, default: int) -> list[float]:
    values = header.get(f"{_PREFIX}.{name}", np.ndarray, np.full(count, default))
    require(len(values) >= count, f"there are {count} tokens, but {len(values)} of {name}")
    return list(values[:count].tolist())


def _pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise UnsupportedError(f"the pre-tokenizer {name!r} is not supported; these are: {known}")
    return PRE_TOKENIZERS[name]


def _byte_level_encoder(
    header: Header, pre_tokenizer: PreTokenizer, ids: dict[str, int]
) -> Callable[[str], list[int]]:
    merges = [x for x in header.strings(f"{_PREFIX}.merges") if x.replace(" ", "") in ids]
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    model = {"vocab": ids, "merges": merges, "ignore_merges": pre_tokenizer.keeps_known_words}
    spec = {
        "version": "1.0",
        "model": {"type": "BPE", **model},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*steps, {"type": "ByteLevel", **flags}],
        },
    }
    return compile_tokenizer(spec)
