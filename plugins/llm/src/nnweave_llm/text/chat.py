"""Writes a conversation in a model's chat template, and keeps users' text from steering it."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from nnweave.errors import InputError
from nnweave_llm.text.sandbox import Sandbox

_ESCAPES = range(0x20000, 0x2A6D7)
"""Rare ideographs. They are printable, so `repr` leaves them as they are."""


class ChatTemplate:
    """`special` has the spellings of the special tokens."""

    def __init__(self, source: str, special: Collection[str], variables: Mapping[str, str]) -> None:
        self._source, self._variables = source, variables
        self._render = Sandbox(tojson=_to_json).compile_limited(source)
        self._special = re.compile(f"(?={'|'.join(map(re.escape, special)) or '(?!)'})")
        self._beginnings = {text[:size] for text in special for size in range(1, len(text))}
        self._longest = max(map(len, special), default=0)
        self.writes_start = "bos_token" in source

    def render(
        self, messages: Iterable[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> tuple[str, str]:
        """The text, and a character that precedes each special token that the caller spelled."""
        given = {"add_generation_prompt": True, **variables, "messages": _checked(messages)}
        try:
            everything = json.dumps(given, ensure_ascii=False)
            escape = _unused_character(everything + self._source)
            escaped = self._escaped(given, escape)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a conversation must be made of JSON's types: {error}") from error
        context = {"raise_exception": _refuse, "strftime_now": _now, **self._variables}
        return self._render(context | escaped, len(everything)), escape

    def _escaped(self, data: Any, escape: str) -> Any:
        if isinstance(data, dict):
            return {self._escaped(k, escape): self._escaped(v, escape) for k, v in data.items()}
        if isinstance(data, list | tuple):
            return [self._escaped(item, escape) for item in data]
        if not isinstance(data, str):
            return data
        # What the template writes next could complete a token that the text only begins.
        end = len(data.rstrip())
        tail = range(max(end - self._longest, 0), end)
        starts = {at for at in tail if data[at:end] in self._beginnings}
        starts.update(found.start() for found in self._special.finditer(data))
        cuts = itertools.pairwise([0, *sorted(starts), len(data)])
        return escape.join(data[start:stop] for start, stop in cuts)


def _unused_character(text: str) -> str:
    used = set(text)
    for character in map(chr, _ESCAPES):
        if character not in used:
            return character
    raise InputError("the conversation uses every rare ideograph, so it cannot be escaped")


def _checked(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    form = 'a list of messages such as {"role": "user", "content": "Hi"}'
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise InputError(f"expected {form}, but got a {type(messages).__name__}")
    checked = []
    for message in messages:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise InputError(f"expected {form}, but one is {message!r:.80}")
        if message.get("content") is None and not message.get("tool_calls"):
            raise InputError(f"the message {message!r:.80} has no content")
        checked.append(dict(message))
        if (text := _joined(message.get("content"))) is not None:
            checked[-1]["content"] = text
    if not checked:
        raise InputError(f"expected {form}, but it is empty")
    return checked


def _joined(content: Any) -> str | None:
    """The text of a list of parts, as chat APIs send it. Most templates take only a string."""
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        return None
    is_text = all(x.get("type") == "text" and isinstance(x.get("text"), str) for x in content)
    return "".join(part["text"] for part in content) if is_text else None


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """As in `transformers`, but `ensure_ascii` is ignored: it would spell the escape out."""
    return json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses the conversation: {message!s:.300}")


def _now(pattern: str) -> str:
    if re.search(r"%[^a-zA-Z%]*\d", pattern):
        raise ValueError("a date's fields cannot have widths")
    return datetime.now().strftime(pattern)
