"""A binary heap of positions, in the generated code."""

from collections.abc import Callable
from typing import Protocol

from nnweave.compiler.dsl import Function, Index, Register


class HeapStorage(Protocol):
    def __getitem__(self, index: Index) -> Register: ...
    def __setitem__(self, index: Index, value: Register) -> None: ...


class Heap:
    """Its root is the position that comes before all others by `precedes`.

    Each level waits for the loads of the one above, so cheap comparisons gain by a greater `arity`.
    """

    def __init__(
        self,
        k: Function,
        slots: HeapStorage,
        precedes: Callable[[Register, Register], Register],
        arity: int = 2,
    ) -> None:
        self._k, self._slots, self._precedes, self._arity = k, slots, precedes, arity

    def sink(self, start: Index, position: Register, size: Register) -> None:
        """Put a position at `start`, or as far below it as it belongs."""
        k, slots = self._k, self._slots
        hole, going = k.variable(start), k.variable(size > 0)

        def first(children: range) -> tuple[Register, Register]:
            """The place and the position of the one that precedes the others."""
            if len(children) == 1:
                place = k.minimum(self._arity * hole.value + children[0], size - 1)
                return place, slots[place]
            half = len(children) // 2
            (place, held), (other_place, other) = first(children[:half]), first(children[half:])
            wins = self._precedes(other, held)
            return k.select(wins, other_place, place), k.select(wins, other, held)

        with k.loop_while(lambda: going.value & (self._arity * hole.value + 1 < size)):
            child, held = first(range(1, self._arity + 1))
            going.value = self._precedes(held, position)
            with k.when(going.value):
                slots[hole.value], hole.value = held, child
        slots[hole.value] = position

    def build(self, size: Register) -> None:
        """Order the first `size` slots."""
        parents = (size + (self._arity - 2)) // self._arity
        with self._k.loop(parents) as done:
            parent = parents - 1 - done
            self.sink(parent, self._slots[parent], size)

    def pop(self, size: Register) -> Register:
        """Take the root of a heap of `size`, which frees its last slot."""
        root = self._slots[0]
        self.sink(0, self._slots[size - 1], size - 1)
        return root
