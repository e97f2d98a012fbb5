"""Operators on sequences that only a run can know.

Loops use them on every turn, and a worker would be sent the whole sequence each time.
"""

from collections.abc import Callable
from typing import Any

from nnweave.errors import ExecutionError
from nnweave.ir import Array


def _index(items: list[Array], position: Array, spare: int = 0) -> int:
    index: int = position.item()
    if not -len(items) <= index < len(items) + spare:
        raise ExecutionError(f"a sequence of {len(items)} has no position {index}")
    return index


def _at(items: list[Array], position: Array) -> list[Array]:
    return [items[_index(items, position)]]


def _insert(items: list[Array], item: Array, position: Array | None = None) -> list[list[Array]]:
    index = len(items) if position is None else _index(items, position, spare=1)
    return [[*items[:index], item.copy(), *items[index:]]]  # the run reuses the item's memory


def _erase(items: list[Array], position: Array | None = None) -> list[list[Array]]:
    rest = list(items)
    del rest[-1 if position is None else _index(items, position)]
    return [rest]


def _length(items: list[Array]) -> list[int]:
    return [len(items)]


OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "SequenceAt": _at,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
}
"""Each gives a list of its one output."""
