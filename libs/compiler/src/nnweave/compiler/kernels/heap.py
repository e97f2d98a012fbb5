"""A binary heap of positions, in the generated code."""

from collections.abc import Callable
from typing import Protocol

from nnweave.compiler.dsl import Function, Index, Register


class HeapStorage(Protocol):
    def __getitem__(self, index: Index) -> Register: ...
    def __setitem__(self, index: Index, value: Register) -> None: ...


class Heap:
    """Its root is the position that comes before all others by `precedes`."""

    def __init__(
        self, k: Function, slots: HeapStorage, precedes: Callable[[Register, Register], Register]
    ) -> None:
        self._k, self._slots, self._precedes = k, slots, precedes

    def sink(self, start: Index, position: Register, size: Register) -> None:
        """Put a position at `start`, or as far below it as it belongs."""
        k, slots = self._k, self._slots
        hole, going = k.variable(start), k.variable(size > 0)
        with k.loop_while(lambda: going.value & (2 * hole.value + 1 < size)):
            left = 2 * hole.value + 1
            right = k.minimum(left + 1, size - 1)
            child = k.select(self._precedes(slots[right], slots[left]), right, left)
            going.value = self._precedes(slots[child], position)
            with k.when(going.value):
                slots[hole.value], hole.value = slots[child], child
        slots[hole.value] = position

    def build(self, size: Register) -> None:
        """Order the first `size` slots."""
        with self._k.loop(size // 2) as done:
            parent = size // 2 - 1 - done
            self.sink(parent, self._slots[parent], size)

    def pop(self, size: Register) -> Register:
        """Take the root of a heap of `size`, which frees its last slot."""
        root = self._slots[0]
        self.sink(0, self._slots[size - 1], size - 1)
        return root
