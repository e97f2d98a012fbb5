"""Keeps constants that are views of mapped files from staying in memory beside their copies.

A page of a mapped file counts as the process's memory from its first use. So whatever makes an
array from constants has those pages dropped, and the system maps them again if they are needed.
"""

import weakref
from typing import Protocol

from nnweave.ir.types import Array

_BYTES_PER_PAGE_OUT = 1 << 20


class Pageable(Protocol):
    def page_out(self) -> None: ...


_files: set[weakref.ref[Pageable]] = set()
_made_bytes = 0
"""Since the last page-out. Threads that race for it only move the next one."""


def track_pages(file: Pageable) -> None:
    """Announce a mapped file that constants may be views of."""
    _files.add(weakref.ref(file, _files.discard))


def page_out_after(made: Array) -> None:
    """An array does not tell what it was computed from, so this pages out every file."""
    global _made_bytes
    _made_bytes += made.nbytes
    if _made_bytes >= _BYTES_PER_PAGE_OUT:
        _made_bytes = 0
        for reference in list(_files):
            if file := reference():
                file.page_out()
