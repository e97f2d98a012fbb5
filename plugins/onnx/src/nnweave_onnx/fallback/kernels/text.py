"""Operators on strings."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import onnx

from nnweave.ir import Array

Kernel: TypeAlias = Callable[..., Sequence[Any]]
"""Takes a node's inputs and gives all its outputs."""
Floats: TypeAlias = Sequence[float]
Integers: TypeAlias = Sequence[int]

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_LOCALES_WITH_OWN_CASES = re.compile(r"(tr|az|lt)(?![a-z])")

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_ONLY_IN_RE2 = re.compile(r"\[:\^?[a-z]+:\]|\{,\d*\}")
"""Python's `re` accepts these, but takes them to mean something else."""
_IGNORES_CASE = re.compile(r"\(\?[a-zU]*i")


def _each(function: Callable[[Any], object], x: Array, dtype: Any) -> Array:
    return np.array(list(map(function, x.ravel().tolist())), dtype).reshape(x.shape)


def string_normalizer(
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Kernel:
    """The stock one also strips accents, splits at spaces and drops empty strings."""
    if _LOCALES_WITH_OWN_CASES.match(locale):
        raise ValueError(f"the locale {locale!r} has rules for case that are not supported")
    change, key = _CASES[case_change_action], _CASES["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(key, stopwords))

    def kernel(x: Array) -> list[Array]:
        if not dropped:
            return [_each(change, x, object)]
        if x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"the words must be one row, but are {list(x.shape)}")
        kept = [change(word) for word in x.flat if key(word) not in dropped]
        return [np.array(kept or [""], object).reshape(*x.shape[:-1], -1)]

    return kernel


def string_split(delimiter: str = "", maxsplit: int = -1) -> Kernel:
    """The stock one keeps trailing spaces after `maxsplit`, and finds a part in an empty string."""

    def split(text: str) -> list[str]:
        if delimiter and text:
            return text.split(delimiter, maxsplit)
        return text.strip().split(None, maxsplit)

    def kernel(x: Array) -> list[Array]:
        rows = list(map(split, x.flat))
        width = max(map(len, rows), default=0)
        parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
        counts = np.array(list(map(len, rows)), np.int64)
        return [parts.reshape(*x.shape, width), counts.reshape(x.shape)]

    return kernel


def tf_idf_vectorizer(
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Integers,
    ngram_indexes: Integers,
    pool_strings: Sequence[str] = (),
    pool_int64s: Integers = (),
    weights: Floats = (),
) -> Kernel:
    """The stock one takes `weights` to be in the order of the result, and not of the pool."""
    pool = pool_strings or pool_int64s
    grams = [
        tuple(pool[start : start + length])
        for length, ends in enumerate(pairwise([*ngram_counts, len(pool)]), 1)
        for start in range(*ends, length)
    ]
    factors = weights if weights and mode != "TF" else [1.0] * len(grams)
    entries = dict(zip(grams, zip(ngram_indexes, factors, strict=True), strict=True))
    is_counted, width = {"TF": True, "TFIDF": True, "IDF": False}[mode], max(ngram_indexes) + 1

    def occurrences(tokens: list[Any]) -> Iterator[tuple[Any, ...]]:
        for length in range(min_gram_length, min(max_gram_length, len(tokens)) + 1):
            for step in range(1, 2 + min(max_skip_count, len(tokens)) * (length > 1)):
                yield from zip(*(tokens[i * step :] for i in range(length)), strict=False)

    def kernel(x: Array) -> list[Array]:
        rows = np.atleast_2d(x).tolist()
        result = np.zeros((len(rows), width), np.float32)
        for scores, tokens in zip(result, rows, strict=True):
            for gram, count in Counter(filter(entries.__contains__, occurrences(tokens))).items():
                column, factor = entries[gram]
                scores[column] += factor * (count if is_counted else 1)
        return [result.reshape(*x.shape[:-1], width)]

    return kernel


def regex_full_match(pattern: str) -> Kernel:
    """The standard's syntax is RE2's, in which classes such as `\\w` hold only ASCII."""
    if found := _ONLY_IN_RE2.search(_ESCAPE.sub("_", pattern)):
        raise ValueError(f"{found[0]} in a pattern is not supported")
    if _IGNORES_CASE.search(pattern) and not pattern.isascii():
        raise ValueError("a pattern that ignores case is supported only in ASCII")
    compiled = re.compile(pattern, re.ASCII)
    return lambda x: [_each(lambda text: bool(compiled.fullmatch(text)), x, bool)]


def _written(item: str | float) -> str:
    if isinstance(item, float):
        return "NaN" if math.isnan(item) else f"{item:.8g}".replace("inf", "INF")
    return item if isinstance(item, str) else str(int(item))


def cast(to: int) -> Kernel:
    """To strings, in ONNX Runtime's spelling, or from them."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)

    def kernel(x: Array, _like: Array | None = None) -> list[Array]:
        if to == onnx.TensorProto.STRING:
            return [_each(_written, x, object)]
        if dtype.kind in "iu":
            return [_each(lambda text: int(Decimal(text)), x, dtype)]
        return [_each(float, x, np.float64).astype(dtype)]

    return kernel
