"""An allocator that shows up careless use of memory."""

import numpy as np

from nnweave.backend.memory import HostAllocator, IAllocator
from nnweave.ir import Array

MARGIN = 4096
POISON = 0xFF
"""Reads as NaN in every float type."""


class CheckingAllocator(IAllocator):
    """Gives poisoned blocks between margins, and knows which have not come back."""

    def __init__(self) -> None:
        self.live: dict[int, Array] = {}
        self._overran = False

    def allocate(self, size: int, alignment: int) -> Array:
        padded = HostAllocator().allocate(size + 2 * MARGIN, max(alignment, MARGIN))
        padded.fill(POISON)
        block = padded[MARGIN : MARGIN + size]
        self.live[id(block)] = padded
        return block

    def free(self, block: Array) -> None:
        self._overran |= _is_marked(self.live.pop(id(block)))

    @property
    def overran(self) -> bool:
        """Whether anything has been written just outside a block."""
        return self._overran or any(map(_is_marked, self.live.values()))


def _is_marked(padded: Array) -> bool:
    return bool(np.any(padded[:MARGIN] != POISON) or np.any(padded[-MARGIN:] != POISON))
