"""What a cached model says of itself, for checking it, listing it and explaining a miss."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from nnweave.ir import Array

MODEL = "the model"
REQUEST = "the request"
TARGET = "the target of "
_MAGIC = b"model, format 2\0"
_SIZE_BYTES = 8
_MAX_SHOWN = 120


class EntryIndex(NamedTuple):
    """The head of an entry in a cache's `models` folder."""

    facts: Mapping[str, str]
    """Its key. What follows a NUL in a value is not for reading."""
    name: str
    """Of the model's file, when it was compiled."""
    summary: str | None
    """The inputs of a compiled model; `None` for the small entries beside it."""
    companions: Mapping[str, bytes]
    """The digests of the model's other files."""
    packages: Mapping[str, str]
    """The fingerprints of plugins that may have had a part, beside those in the key."""
    weight_bytes: Mapping[str, int]
    """By their digests, the weights that it shares with other entries."""
    part_bytes: Sequence[int]

    @property
    def targets(self) -> list[str]:
        """What each backend compiled it for."""
        named = (
            (x.removeprefix(TARGET), _shown(key)) for x, key in self.facts.items() if _is_target(x)
        )
        return [f"{backend}: {key}" for backend, key in named if key]

    def packed(self) -> bytes:
        fields = pickle.dumps(tuple(self))
        return _MAGIC + len(fields).to_bytes(_SIZE_BYTES) + fields

    @classmethod
    def read(cls, entry: Array) -> tuple[Self, int]:
        """The index, and where it ends."""
        start = len(_MAGIC) + _SIZE_BYTES
        end = start + int.from_bytes(entry[len(_MAGIC) : start].tobytes())
        return cls(*pickle.loads(entry[start:end].data)), end

    @classmethod
    def all_in(cls, entries: Iterable[Array]) -> Iterator[Self]:
        """Those of entries in this format, which the caller must trust."""
        return (cls.read(x)[0] for x in entries if x[: len(_MAGIC)].tobytes() == _MAGIC)


def explain_miss(misses: Sequence[Mapping[str, str] | str], stored: Iterable[EntryIndex]) -> str:
    """`misses` are the keys that had no entry, or what was wrong with one."""
    if faults := [miss for miss in misses if isinstance(miss, str)]:
        return faults[0]
    other_shapes = "it was not compiled for these shapes or values; see --shape and --inputs"
    if not misses or isinstance(wanted := misses[0], str):
        return other_shapes
    compiled = (index.facts for index in stored if index.summary is not None)
    if not (candidates := [facts for facts in compiled if facts[MODEL] == wanted[MODEL]]):
        return "it holds no model with these contents"
    if not any(map(_is_target, wanted)):  # the look-up did not get as far as the backends
        candidates = [{x: facts[x] for x in facts if not _is_target(x)} for facts in candidates]
    differences = min((_differences(wanted, facts) for facts in candidates), key=_distance)
    differences.pop(REQUEST, None)
    return "; ".join(differences.values()) or other_shapes


def _shown(value: str) -> str:
    return value.partition("\0")[0][:_MAX_SHOWN]


def _is_target(fact: str) -> bool:
    return fact.startswith(TARGET)


def _distance(differences: Mapping[str, str]) -> float:
    """Other shapes are the likeliest cause, so they count least."""
    return len(differences) - 0.5 * (REQUEST in differences)


def _differences(wanted: Mapping[str, str], stored: Mapping[str, str]) -> dict[str, str]:
    names = (name for name in {**wanted, **stored} if wanted.get(name) != stored.get(name))
    return {name: _difference(name, wanted.get(name), stored.get(name)) for name in names}


def _difference(name: str, wanted: str | None, stored: str | None) -> str:
    here, there = ("unset" if x is None else _shown(x) for x in (wanted, stored))
    if name.startswith("the source of ") and wanted and stored:
        return f"{name} differs, as in another release or after an edit"
    return f"it was compiled with {name} as {there}, but here that is {here}"
