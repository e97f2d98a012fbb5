"""What users hold: a decoder's session, its tokenizer, and the KV caches of recent replies."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

import nnweave
from nnweave.concurrency import fork_safe_lock
from nnweave.errors import ConfigError, ExecutionError, ModelError
from nnweave.formats import Location, open_source
from nnweave.importing import naming
from nnweave.lazy import cached_property
from nnweave_llm.decoder import DecoderFiles, cache_names
from nnweave_llm.sequence import Bounds, TokenSequence
from nnweave_llm.settings import check_number

if TYPE_CHECKING:
    from nnweave_llm.generation import Generation, GenerationOptions
    from nnweave_llm.text.tokenizer import Tokenizer

MAX_IDLE_SEQUENCES = 4


def load(path: Location, *, context_length: int | None = None, **options: Any) -> LanguageModel:
    """Load a .gguf file, or an ONNX folder or one .onnx file in it; each may be `hf://`.

    `context_length` replaces the model's own. Other options are those of `nnweave.load`.
    """
    for name in {"outputs", "shapes", "signature", "states"} & options.keys():
        raise ConfigError(f"a language model does not take the option `{name}`")
    if context_length is not None:
        check_number("context_length", context_length, Integral, 1)
    files = _find_files(path)
    states = cache_names(files.layers)
    session = nnweave.load(files.source, signature=files.signature, states=states, **options)
    for name in session.signatures:  # so that no prompt has to compile
        session.signature(name, states=states)
    return LanguageModel(session, files, int(context_length or files.context_length))


def _find_files(path: Location) -> DecoderFiles:
    if isinstance(path, str | os.PathLike):
        from nnweave_llm.folder.files import find_folder

        if files := find_folder(os.fsdecode(path)):
            return files
    from nnweave_llm.gguf.files import find_gguf

    source = open_source(path)
    with naming(source.name):
        return find_gguf(source)


class LanguageModel:
    """Made by `load`. Any number of threads may use it, on one copy of the weights."""

    def __init__(self, session: nnweave.Session, files: DecoderFiles, context_length: int) -> None:
        self._session, self._read_tokenizer = session, files.read_tokenizer
        self.name, self.context_length = session.name, context_length
        vocabulary = session.outputs[0].shape[-1]
        if not isinstance(vocabulary, int):
            raise ModelError(f"{self.name}: the number of logits must be fixed, not {vocabulary}")
        self.vocabulary_size = vocabulary
        states = cache_names(files.layers)
        self._bounds = Bounds(vocabulary, context_length, states, files.context_length)
        self._idle: list[TokenSequence] = []
        self._lock, self._is_closed = fork_safe_lock(), False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """It is read when it is first used."""
        with naming(self.name):
            return self._read_tokenizer()

    def sequence(self) -> TokenSequence:
        """A new, empty sequence."""
        return TokenSequence(self._session.clone(), self._bounds)

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        sequence: TokenSequence | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """Continue text or token ids. Text that spells a special token stays text.

        The KV cache is that of `sequence`, or else of the most similar earlier prompt.
        """
        from nnweave_llm.generation import Generation

        if self._is_closed:
            raise ExecutionError(f"{self.name}: the model is closed")
        given = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        tokens = self._bounds.checked(given)
        is_own = isinstance(sequence, TokenSequence) and sequence.is_within(self._bounds)
        if not (sequence is None or is_own):
            raise ConfigError(
                f"sequence must come from this model's `sequence()`, but is {sequence!r:.60}"
            )
        borrowed = nullcontext(sequence) if sequence else self._borrowing(tokens)
        room = self.context_length - len(tokens)
        return Generation(borrowed, self.tokenizer, tokens, room, **options)

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        variables: Mapping[str, Any] | None = None,
        sequence: TokenSequence | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """Reply to a conversation. `variables` are for the chat template, such as `tools`."""
        if not isinstance(variables, Mapping | None) or any(
            name == "messages" or not isinstance(name, str) for name in variables or ()
        ):
            raise ConfigError(
                f"variables must map other names than messages, not {variables!r:.60}"
            )
        tokens = self.tokenizer.encode_chat(messages, **variables or {})
        return self.generate(tokens, sequence=sequence, **options)

    def close(self) -> None:
        """Refuse new work. Memory is released when the last sequence is gone."""
        self._session.close()
        self._idle, self._is_closed = [], True

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<nnweave_llm.LanguageModel {self.name}, context of {self.context_length:,}>"

    @contextmanager
    def _borrowing(self, tokens: list[int]) -> Iterator[TokenSequence]:
        with self._lock:
            best = max(self._idle, key=lambda idle: idle.shared_length(tokens), default=None)
            self._idle = [idle for idle in self._idle if idle is not best]
        sequence = best or self.sequence()
        try:
            yield sequence
        finally:
            # No lock: the garbage collector may end an abandoned reply while this thread holds it.
            if not self._is_closed:
                self._idle.append(sequence)
            del self._idle[:-MAX_IDLE_SEQUENCES]
