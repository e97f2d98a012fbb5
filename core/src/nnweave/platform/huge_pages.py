"""Memory on huge pages, which only Linux gives to any process that asks."""

import mmap
import sys
from contextlib import suppress

HUGE_PAGE = 2 << 20


def map_huge_pages(size: int) -> mmap.mmap | None:
    """Zeros that start on an ordinary page; `None` on a system without huge ones."""
    pages = None
    if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        try:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size} bytes") from error
        with suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
