"""Values that change inside loops and branches, kept in SSA form as the code is written.

A variable enters each open body when it is first used there. A loop then gives it a phi at its
head, and a branch gives it one where the ways meet, if it changed. LLVM therefore needs no pass
before code generation, which matters as llvmlite leaks memory with each run of one.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class SsaVariable:
    latest: Any
    depth: int
    """How many of the open bodies it has entered."""


class Body:
    """The inside of a branch, entered from the builder's present block."""

    def __init__(self, builder: Any) -> None:
        self._builder, self._source = builder, builder.block
        self._at_start: dict[SsaVariable, Any] = {}

    def enter(self, variable: SsaVariable) -> None:
        """Called for an outer variable's first use in this body."""
        self._at_start[variable] = variable.latest
        variable.depth += 1

    def join(self, last: Any | None) -> None:
        """Merge the variables, at the start of the block that follows the branch.

        `last` is the body's last block, or None if that returns or jumps elsewhere.
        """
        for variable, before in self._at_start.items():
            if last is None:
                variable.latest = before
            elif variable.latest is not before:
                variable.latest = self._phi((before, self._source), (variable.latest, last))

    def leave(self) -> None:
        for variable in self._at_start:
            variable.depth -= 1

    def _phi(self, *incoming: tuple[Any, Any]) -> Any:
        first, _ = incoming[0]
        phi = self._builder.phi(first.type)
        for value, block in incoming:
            phi.add_incoming(value, block)
        return phi


class LoopBody(Body):
    """The inside of a loop, which starts at the block `head`."""

    def __init__(self, builder: Any, head: Any) -> None:
        super().__init__(builder)
        self.head = head

    def enter(self, variable: SsaVariable) -> None:
        with self._builder.goto_block(self.head):
            self._builder.position_at_start(self.head)
            variable.latest = self._phi((variable.latest, self._source))
        super().enter(variable)

    def repeat(self) -> None:
        """Hand the variables to the next turn, as the present block jumps back to the head."""
        for variable, phi in self._at_start.items():
            phi.add_incoming(variable.latest, self._builder.block)
