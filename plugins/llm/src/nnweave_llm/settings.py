"""Checks of the caller's numbers, and of a model's own settings, which may hold anything."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from nnweave.errors import ConfigError, InputError, ModelError

_T = TypeVar("_T")

MAX_COUNT = 2**31 - 1


def check_number(
    name: str, value: object, kind: type, least: float, most: float = math.inf
) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value != math.inf):  # type: ignore[operator]
        noun = "an integer" if kind is Integral else "a number"
        span = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise ConfigError(f"{name} must be {noun} {span}, but is {value!r}")


def token_list(tokens: Iterable[int]) -> list[int]:
    try:
        array = np.asarray(tokens if isinstance(tokens, np.ndarray) else list(tokens))
    except (TypeError, ValueError):
        array = np.array(None)
    if (
        array.ndim != 1
        or (array.size and array.dtype.kind not in "iu")
        or isinstance(tokens, bytes)
    ):
        raise InputError(f"expected a list of token ids, but got {tokens!r:.60}")
    return list(array.tolist())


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
