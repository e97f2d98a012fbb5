"""Memory on huge pages, which only Linux gives to any process that asks."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from nnweave.ir import Array

HUGE_PAGE = 2 << 20


def map_huge_pages(size: int) -> Array | None:
    """At least so many zeros, on whole huge pages; `None` on a system without them."""
    if not (sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE")):
        return None
    whole = size + -size % HUGE_PAGE
    try:
        pages = mmap.mmap(-1, whole + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    with suppress(OSError):  # a kernel built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:whole]
