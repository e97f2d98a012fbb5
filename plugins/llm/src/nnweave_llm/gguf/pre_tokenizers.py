"""How text is cut into words before byte-pair encoding, by the name that a GGUF file gives."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts further what the earlier ones have cut."""
    keeps_known_words: bool = False
    """Whether a word that is a token becomes that token, whatever the merges say."""
    adds_start: bool = False
    """Whether a prompt gets a start token, where the file does not say."""


_SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"
_DEFAULT = r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"

_ROWS = {
    "default": PreTokenizer(_DEFAULT),
    "gpt-2 phi-2 olmo mpt": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "qwen2 deepseek-r1-qwen megrez stablelm2": PreTokenizer((_QWEN2,)),
    "llama3 llama-v3 llama-bpe falcon3": PreTokenizer((_LLAMA3,), True, True),
    "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), True, True),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}
