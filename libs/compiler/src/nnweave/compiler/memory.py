"""Aligned memory for arenas and constants."""

from typing import Any, TypeVar, cast

import numpy as np

from nnweave.ir import Array
from nnweave.ir.dims import ceil_div
from nnweave.platform.huge_pages import HUGE_PAGE, map_huge_pages

CACHE_LINE = 64
_Size = TypeVar("_Size", bound=Any)


def round_up(size: _Size, multiple: int = CACHE_LINE) -> _Size:
    return cast(_Size, ceil_div(size, multiple) * multiple)


def aligned_bytes(size: int) -> Array:
    """Zeros that start on a cache line; on huge pages where they fill half of one or more."""
    if size >= HUGE_PAGE // 2 and (pages := map_huge_pages(size)) is not None:
        return pages[:size]
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]
