"""One reply: samples tokens, and streams their text until something ends it."""

import time
import weakref
from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from nnweave.concurrency import fork_safe_lock
from nnweave.errors import ConfigError
from nnweave.hints import unknown
from nnweave_llm.sampling import Sampler
from nnweave_llm.sequence import TokenSequence
from nnweave_llm.settings import check_number

if TYPE_CHECKING:
    from nnweave_llm.text.tokenizer import Tokenizer


class GenerationOptions(TypedDict, total=False):
    """The keywords of `generate` and `chat`. Without a `temperature`, the likeliest token wins."""

    max_tokens: int | None
    stop: str | Iterable[str] | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None


class Generation:
    """An iterator over the text of a reply, in whole characters. It computes as it is read."""

    def __init__(
        self,
        borrowed: AbstractContextManager[TokenSequence],
        tokenizer: "Tokenizer",
        prompt: list[int],
        room: int,
        **options: Unpack[GenerationOptions],
    ) -> None:
        """`room` is how many more tokens the context holds."""
        for name in options.keys() - GenerationOptions.__annotations__:
            raise ConfigError(unknown("option", name, GenerationOptions.__annotations__))
        given: dict[str, Any] = {key: x for key, x in options.items() if x is not None}
        self.prompt = prompt
        self.tokens: list[int] = []
        """Those chosen so far, with any that ended the reply."""
        self.text = ""
        """All that has been read so far."""
        self.finish_reason: Literal["end", "stop", "max_tokens", "context"] | None = None
        self.reused = 0
        """How many of the prompt's tokens were in the KV cache already."""
        self.prefill_seconds = self.decode_seconds = 0.0
        """The time up to the first token, and that for the others."""
        self._most = given.pop("max_tokens", None)
        if self._most is not None:
            check_number("max_tokens", self._most, Integral, 0)
        self._stops = _checked_stops(given.pop("stop", ()))
        # A special token has no text in which to find it.
        self._stop_tokens = {tokenizer.special[x] for x in self._stops if x in tokenizer.special}
        self._sampler = Sampler(**given)
        self._lock, self._is_closed = fork_safe_lock(), False
        self._tokenizer, self._room = tokenizer, room
        # Without a cycle, a reply that is abandoned gives its sequence back at once.
        self._pieces = Generation._stream(weakref.proxy(self), borrowed)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        with self._lock:
            while not (piece := next(self._pieces)):
                pass
            self.text += piece
        return piece

    def close(self) -> None:
        """End the reply early, so that the next one can reuse its KV cache. Any thread may."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):  # or else its reader stops after the present token
            try:
                self._pieces.close()
            finally:
                self._lock.release()

    def _stream(
        self, borrowed: AbstractContextManager[TokenSequence]
    ) -> Generator[str, None, None]:
        decode, held = self._tokenizer.decoder(self.prompt[-1]), ""
        with borrowed as sequence:
            while self.finish_reason is None:
                if self._is_closed:
                    return
                if len(self.tokens) == self._most:
                    self.finish_reason = "max_tokens"
                elif len(self.tokens) > self._room:
                    self.finish_reason = "context"
                elif (token := self._next_token(sequence)) in self._tokenizer.end_tokens:
                    self.finish_reason = "end"
                elif token in self._stop_tokens:
                    self.finish_reason = "stop"
                else:
                    ready, held = self._before_stop(held + decode(token))
                    yield ready
        # A character that a limit cut short is dropped; one that the model broke is shown.
        yield held + (decode(None) if self.finish_reason == "end" else "")

    def _next_token(self, sequence: TokenSequence) -> int:
        began = time.perf_counter()
        # Whatever else has used the sequence since the last token, this puts it right.
        logits, kept = sequence.become(self.prompt + self.tokens)
        self.tokens.append(self._sampler.choose(logits))
        if len(self.tokens) == 1:
            self.reused, self.prefill_seconds = kept, time.perf_counter() - began
        else:
            self.decode_seconds += time.perf_counter() - began
        return self.tokens[-1]

    def _before_stop(self, text: str) -> tuple[str, str]:
        """The text that is sure to come before any stop string, and what may be starting one."""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.finish_reason = "stop"
            return text[: min(found)], ""
        starts = (
            at for at in range(len(text)) if any(x.startswith(text[at:]) for x in self._stops)
        )
        at = next(starts, len(text))
        return text[:at], text[at:]


def _checked_stops(stop: Any) -> list[str]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise ConfigError(f"stop must be strings that are not empty, but is {stop!r}")
    return stops
