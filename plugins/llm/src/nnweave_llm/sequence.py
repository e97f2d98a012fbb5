"""A run of tokens, with the keys and values that the model has computed for them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nnweave import Session
from nnweave.concurrency import fork_safe_lock
from nnweave.errors import ExecutionError, InputError
from nnweave.ir import Array
from nnweave_llm.decoder import LOGITS
from nnweave_llm.settings import token_list

PREFILL_CHUNK = 256
"""The most tokens in one run, since working memory grows with them."""
MERGED_PREFILL = 2048
"""The same for a merged decoder, which takes several tokens only while its cache is empty."""


class Bounds(NamedTuple):
    """What a model can be fed, and the inputs and outputs that are its state."""

    vocabulary: int
    context_length: int
    states: dict[str, str]
    own_context_length: int
    """The file's, which `context_length` may replace."""

    def checked(self, tokens: Iterable[int], after: int = 0) -> list[int]:
        """As a list of at least one token, which fits in the context `after` that many others."""
        if not (checked := token_list(tokens)):
            raise InputError("the prompt is empty, but the model needs at least one token")
        for token in min(checked), max(checked):
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"token ids are from 0 to {self.vocabulary - 1}, but one is {token}"
                )
        if after + len(checked) > self.context_length:
            raise InputError(
                f"{after + len(checked):,} tokens do not fit in the model's context of "
                f"{self.context_length:,}; shorten the prompt or the conversation"
            )
        return checked


class TokenSequence:
    """Tokens and their KV cache. Sequences share the weights, and may run in different threads."""

    def __init__(self, session: Session, bounds: Bounds, tokens: Iterable[int] = ()) -> None:
        self.session = session
        """Its own session, whose state is the KV cache: for `explain` and observers."""
        self._bounds, self._tokens = bounds, list(tokens)
        self._lock = fork_safe_lock()

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    def is_within(self, bounds: Bounds) -> bool:
        """Whether it belongs to the model that has these bounds."""
        return self._bounds is bounds

    def feed(self, tokens: Iterable[int]) -> Array:
        """Append tokens, and give the logits for the one after them. A failure appends none."""
        with self._lock:
            return self._append(self._bounds.checked(tokens, len(self._tokens)))

    def become(self, tokens: list[int]) -> tuple[Array, int]:
        """Hold just these tokens. Gives the next one's logits, and how many needed no computing."""
        with self._lock:
            kept = self.shared_length(tokens[:-1])
            fresh = self._bounds.checked(tokens[kept:], kept)
            del self._tokens[kept:]
            return self._append(fresh), kept

    def shared_length(self, tokens: list[int]) -> int:
        """How many of its first tokens are also the first of these."""
        own = self._tokens
        if own == tokens[: len(own)]:
            return len(own)
        pairs = enumerate(zip(own, tokens, strict=False))
        return next((at for at, (mine, other) in pairs if mine != other), len(tokens))

    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        with self._lock:
            if not (isinstance(length, int | np.integer) and 0 <= length <= len(self._tokens)):
                raise InputError(f"expected a length from 0 to {len(self._tokens)}, not {length!r}")
            del self._tokens[length:]

    def clone(self) -> "TokenSequence":
        """Another sequence, with a copy of the tokens and the KV cache."""
        with self._lock:
            return TokenSequence(self.session.clone(), self._bounds, self._tokens)

    def _append(self, tokens: list[int]) -> Array:
        """The list of tokens is the truth: it grows last, and the cache is first cut to match."""
        try:
            logits = self._run(np.array([tokens], np.int64))
        except ExecutionError as error:
            if len(self._tokens) + len(tokens) <= (own := self._bounds.own_context_length):
                raise
            raise type(error)(
                f"{error}\nThe model may not reach past its own context of {own:,} tokens, "
                "whatever context_length says"
            ) from error
        self._tokens += tokens
        return logits

    def _run(self, row: Array) -> Array:
        session = self.session
        if session.state_length != len(self._tokens):
            session.truncate_state(len(self._tokens))
        done, chunk = 0, 1 if session.signatures else PREFILL_CHUNK
        if session.signatures and not self._tokens:
            first = session.signature(session.signatures[0], states=self._bounds.states)
            outputs, done = first.run(row[:, :MERGED_PREFILL]), MERGED_PREFILL
        for start in range(done, row.shape[1], chunk):
            outputs = session.run(row[:, start : start + chunk])
        logits: Array = outputs[LOGITS][0, 0]
        return logits
