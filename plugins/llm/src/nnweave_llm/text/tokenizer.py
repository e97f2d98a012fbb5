"""Turns text and conversations into tokens, and tokens into text."""

import codecs
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from nnweave.errors import InputError, UnsupportedError
from nnweave.lazy import cached_property
from nnweave_llm.settings import token_list

if TYPE_CHECKING:
    from nnweave_llm.text.chat import ChatTemplate

END_MARKERS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>"),
}
"""Tokens that end a reply, though many files name only one of theirs."""


class AddedToken(NamedTuple):
    """A token that is found by its spelling, before the text around it is split."""

    id: int
    is_special: bool
    """Whether it steers the model, and so is never made from users' text and never shown."""
    strips_left: bool = False
    strips_right: bool = False


@dataclass(eq=False, repr=False)
class Tokenizer:
    """A model's vocabulary and chat template. Any number of threads may use it."""

    encode_plain: Callable[[str, bool], list[int]]
    """Splits text that has no added tokens, given whether it starts the whole text."""
    piece: Callable[[int], bytes]
    """The bytes of a token that is not an added one; none if there is no such token."""
    added: Mapping[str, AddedToken]
    start_tokens: Sequence[int] = ()
    end_tokens: Collection[int] = ()
    adds_space: bool = False
    """Whether `encode_plain` puts a space before a text, as SentencePiece does."""
    chat_template: str = ""
    template_variables: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.added = {text: token for text, token in self.added.items() if text}
        markers = (self.added[text].id for text in END_MARKERS & self.added.keys())
        self.end_tokens = frozenset((*self.end_tokens, *markers))
        self._spellings = {token.id: text for text, token in self.added.items()}
        self.special = {text: token.id for text, token in self.added.items() if token.is_special}
        """The special tokens, by their spellings."""
        self._special = set(self.special.values())
        # Where several start at one place, the longest wins.
        spellings = sorted(self.added, key=len, reverse=True)
        self._added_pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def encode(self, text: str, *, special: bool = False, start: bool = True) -> list[int]:
        """With `special`, text such as `<|im_end|>` becomes that token; otherwise it stays text.

        With `start`, the result begins with the model's start token, if it has one.
        """
        if not isinstance(text, str):
            raise InputError(f"expected text, but got a {type(text).__name__}")
        tokens = self._encode(text, special)
        return self._started(tokens) if start else tokens

    def encode_chat(self, /, messages: Iterable[Mapping[str, Any]], **variables: Any) -> list[int]:
        """A conversation in the model's template, up to where its reply starts.

        Only the template can write special tokens. `variables` are its own, such as `tools`.
        """
        text, escape = self._template.render(messages, variables)
        tokens = self._encode(text, True, escape)
        # Old templates leave the start token to the tokenizer.
        return tokens if self._template.writes_start else self._started(tokens)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, without special tokens. Bytes that are not UTF-8 become U+FFFD."""
        step = self.decoder()
        return "".join(map(step, token_list(tokens))) + step(None)

    def decoder(self, previous: int | None = None) -> Callable[[int | None], str]:
        """A function that gives the whole characters that each token completes; `None` ends.

        `previous` is the token before the first.
        """
        characters = codecs.getincrementaldecoder("utf-8")("replace")

        def step(token: int | None) -> str:
            nonlocal previous
            if token is None:
                return characters.decode(b"", final=True)
            if token in self._spellings:
                text = "" if token in self._special else self._spellings[token]
                piece = text.encode(errors="replace")
            else:
                piece = self.piece(token)
                if self.adds_space and (previous is None or previous in self._special):
                    piece = piece.removeprefix(b" ")
            previous = token
            return characters.decode(piece)

        return step

    @cached_property
    def _template(self) -> "ChatTemplate":
        from nnweave_llm.text.chat import ChatTemplate

        if not self.chat_template:
            raise UnsupportedError("the model has no chat template; give it a prompt to continue")
        return ChatTemplate(self.chat_template, self.special, self.template_variables)

    def _started(self, tokens: list[int]) -> list[int]:
        first = list(self.start_tokens)
        return tokens if tokens[: len(first)] == first else first + tokens

    def _encode(self, text: str, special: bool, escape: str = "") -> list[int]:
        """A special token stays text where `escape` precedes it. All of `escape` is dropped."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        tokens: list[int] = []

        def add_plain(plain: str) -> None:
            if plain := plain.replace(escape, ""):
                tokens.extend(self.encode_plain(plain, not tokens))

        done = at = 0
        while found := self._added_pattern.search(text, at):
            token, (start, at) = self.added[found[0]], found.span()
            if token.is_special and (not special or (escape and text.endswith(escape, 0, start))):
                at = start + 1
                continue
            add_plain(text[done:start].rstrip() if token.strips_left else text[done:start])
            tokens.append(token.id)
            while token.strips_right and text[at : at + 1].isspace():
                at += 1
            done = at
        add_plain(text[done:])
        return tokens
