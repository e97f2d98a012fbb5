"""What models do with Python's own strings and dictionaries while they run.

A cached model imports this module and no converter. Each function gives a list of its one result.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from nnweave.errors import ExecutionError
from nnweave.ir import Array, DType


def box(item: object) -> Array:
    boxed = np.empty((), object)
    boxed[()] = item
    return boxed


def boxed_copy(dtype: DType, x: Array) -> list[Array]:
    return [box(x.astype(dtype))]  # the run reuses the tensor's memory


def fail(complaint: str) -> NoReturn:
    raise ExecutionError(complaint)


def positions(known: Mapping[str, int], unknown: int | None, x: Array) -> list[Array]:
    """Without a position for `unknown` strings, they are an error."""
    words = x.ravel().tolist()
    found = [known.get(word, unknown) for word in words]
    if unknown is None and None in found:
        fail(f"{words[found.index(None)]!r} is none of its categories")
    return [np.array(found, np.int64).reshape(x.shape)]


def names(table: Array, positions: Array) -> list[Array]:
    return [table.take(positions)]


def dictionaries(labels: Sequence[object], scores: Array) -> list[Array]:
    """One for each row. Many are filled faster by columns."""
    if len(scores) < 4:
        return [box([dict(zip(labels, row)) for row in scores.tolist()])]  # noqa: B905 (slow)
    maps: list[dict[object, float]] = [{} for _ in range(len(scores))]
    for label, column in zip(labels, scores.T.tolist(), strict=True):
        for entries, score in zip(maps, column, strict=True):
            entries[label] = score
    return [box(maps)]


def rows(keys: Sequence[object], absent: Array, boxed: Array) -> list[Array]:
    """A dictionary is one row. A list of them is a batch."""
    maps: Any = boxed.item()
    maps, default = [maps] if isinstance(maps, dict) else maps, absent.item()
    table = [[row.get(key, default) for key in keys] for row in maps]
    return [np.array(table, absent.dtype).reshape(len(maps), len(keys))]


def normal_quantiles(chances: Array) -> list[Array]:
    from statistics import NormalDist

    quantiles = np.select([chances == 0, chances == 1], [-np.inf, np.inf], np.nan)
    inside = (chances > 0) & (chances < 1)
    quantiles[inside] = list(map(NormalDist().inv_cdf, chances[inside].tolist()))
    return [quantiles.astype(chances.dtype)]
