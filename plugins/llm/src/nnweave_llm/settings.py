"""Typed look-ups in a model's own settings, which may hold anything."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from nnweave.errors import ModelError

_T = TypeVar("_T")

MAX_COUNT = 2**31 - 1


class Settings:
    """`find` gives a key's value, or `None`. A key without a default is required."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self.find = find

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self.find(key)
        if value is None:
            if default is None:
                raise ModelError(f"the setting {key} is missing")
            return default
        if kind is float and type(value) is int and abs(value) <= MAX_COUNT:
            value = float(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise ModelError(f"{key} must be of type {kind.__name__}, but is {value!r:.60}")
        return value

    def count(self, key: str, default: int | None = None, most: int = MAX_COUNT) -> int:
        if not 0 < (value := self.get(key, int, default)) <= most:
            raise ModelError(f"{key} must be from 1 to {most}, but is {value}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        if not 0 <= (value := self.get(key, float, default)) < math.inf:
            raise ModelError(f"{key} must be finite and not negative, but is {value}")
        return value

    def under(self, prefix: str) -> "Settings":
        return Settings(lambda key: self.find(f"{prefix}.{key}"))
