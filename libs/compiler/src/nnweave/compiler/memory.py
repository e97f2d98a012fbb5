"""Aligned memory for arenas and constants."""

import mmap
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

from nnweave.ir import Array
from nnweave.ir.dims import ceil_div

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_Size = TypeVar("_Size", bound=Any)


def round_up(size: _Size, multiple: int = CACHE_LINE) -> _Size:
    return cast(_Size, ceil_div(size, multiple) * multiple)


def aligned_bytes(size: int) -> Array:
    """Zeros that start on a cache line; on huge pages where they fill half of one or more."""
    if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return _aligned(np.zeros(size + CACHE_LINE, np.uint8), CACHE_LINE)[:size]
    try:
        pages = mmap.mmap(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    with suppress(OSError):  # a kernel built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(pages, np.uint8), _HUGE_PAGE)[:size]


def _aligned(memory: Array, alignment: int) -> Array:
    return memory[-memory.ctypes.data % alignment :]
