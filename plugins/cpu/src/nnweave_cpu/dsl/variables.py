"""Values that change inside loops and branches, kept in SSA form as the code is written.

A variable enters each open body when it is first used there. A loop then gives it a phi at its
head, and a branch gives it one where the ways meet, if it changed. LLVM therefore needs no pass
before code generation, which matters as llvmlite leaks memory with each run of one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nnweave_cpu.dsl.values import Operand, Value

if TYPE_CHECKING:
    from nnweave_cpu.dsl.function import Function


class Variable:
    """A changing value, for use in the body where it was made and in the bodies within that."""

    def __init__(self, k: Function, initial: Value) -> None:
        self._k, self.latest = k, initial
        self.depth = len(k.bodies)
        """How many of the open bodies it has entered."""

    @property
    def value(self) -> Value:
        for body in self._k.bodies[self.depth :]:
            body.enter(self)
        return self.latest

    @value.setter
    def value(self, value: Operand) -> None:
        self.latest = self._k.unify(self.value, value)[1]


class Body:
    """The inside of a branch, entered from the block `source`."""

    def __init__(self, k: Function, source: Any) -> None:
        self._k, self._source = k, source
        self._at_start: dict[Variable, Value] = {}

    def enter(self, variable: Variable) -> None:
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

    def _phi(self, *incoming: tuple[Value, Any]) -> Value:
        first, _ = incoming[0]
        phi = self._k.builder.phi(first.llvm.type)
        for value, block in incoming:
            phi.add_incoming(value.llvm, block)
        return Value(self._k, phi, first.dtype, first.lanes)


class LoopBody(Body):
    """The inside of a loop, which starts at the block `head`."""

    def __init__(self, k: Function, source: Any, head: Any) -> None:
        super().__init__(k, source)
        self.head = head

    def enter(self, variable: Variable) -> None:
        with self._k.builder.goto_block(self.head):
            self._k.builder.position_at_start(self.head)
            variable.latest = self._phi((variable.latest, self._source))
        super().enter(variable)

    def repeat(self) -> None:
        """Hand the variables to the next turn, as the present block jumps back to the head."""
        for variable, phi in self._at_start.items():
            phi.llvm.add_incoming(variable.latest.llvm, self._k.builder.block)
