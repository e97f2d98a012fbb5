"""How users name a model's operators in options: by index, name or type."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from nnweave.hints import nearest
from nnweave.ir import Graph, Origin

__all__ = ["selectors"]

_T = TypeVar("_T")

MAX_INDEX_DIGITS = 9
"""A name may be all digits too, and too long for `int`."""


def selectors(origin: Origin) -> list[str]:
    """What users may call an operator of the file, most specific first."""
    return [origin.address, origin.name, origin.kind]


def check_selectors(keys: Iterable[int | str], root: Graph) -> None:
    """Warn of near misses. They are no error, as one configuration may serve many models."""
    known = set()
    for node in root.all_nodes():
        known.add(node.op.kind)
        for origin in node.origins:
            known.update((origin.name, origin.kind))
    for key in keys:
        if isinstance(key, int) or key in known:
            continue
        if meant := nearest(key, known, cutoff=0.75):
            warnings.warn(f'no operator is called "{key}"; did you mean "{meant}"?', stacklevel=1)


def select(table: Mapping[int | str, _T], origins: Sequence[Origin], kind: str) -> _T | None:
    """The table's entry for a node: by index, else name, else type in the file, else in the IR."""
    if not table:
        return None
    keys = [key for level in zip(*map(selectors, origins), strict=True) for key in level]
    for key in (*keys, kind):
        if key in table:
            return table[key]
        if key.isdecimal() and len(key) <= MAX_INDEX_DIGITS and int(key) in table:
            return table[int(key)]
    return None
