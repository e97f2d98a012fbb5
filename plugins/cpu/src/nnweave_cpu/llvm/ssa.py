"""Values that change inside loops and branches, kept in SSA form as the code is written.

A variable enters each open body when it is first used there. A loop then gives it a phi at its
head, and a branch gives it one where the ways meet, if it changed. LLVM therefore needs no pass
before code generation, which matters as llvmlite leaks memory with each run of one.
"""

from nnweave_cpu.llvm.text import Instructions, Value


class SsaVariable:
    def __init__(self, initial: Value, depth: int) -> None:
        self.latest = initial
        self.depth = depth
        """How many of the open bodies it has entered."""


class Body:
    """The inside of a branch, entered from the present block."""

    def __init__(self, code: Instructions) -> None:
        self._code, self._source = code, code.block
        self._before: dict[SsaVariable, Value] = {}

    def enter(self, variable: SsaVariable) -> None:
        """Called for an outer variable's first use in this body."""
        self._before[variable] = variable.latest
        variable.depth += 1

    def join(self, last: str | None) -> None:
        """Merge the variables, at the start of the block that follows the branch.

        `last` is the body's last block, or None if that returns or jumps elsewhere.
        """
        for variable, before in self._before.items():
            if last is None:
                variable.latest = before
            elif variable.latest != before:
                variable.latest = self._code.perform(before[0], self._phi(variable, last))

    def leave(self) -> None:
        for variable in self._before:
            variable.depth -= 1

    def _phi(self, variable: SsaVariable, last: str | None) -> str:
        type_, before = self._before[variable]
        return f"phi {type_} [{before}, %{self._source}], [{variable.latest[1]}, %{last}]"


class LoopBody(Body):
    """The inside of a loop. Making it starts the loop's first block, `head`.

    With `hides_counters`, each int64 passes through a `freeze`, which costs nothing but keeps LLVM
    from seeing an induction variable. Its loop strength reduction then has nothing to search.
    """

    def __init__(self, code: Instructions, hides_counters: bool) -> None:
        super().__init__(code)
        self._hides_counters = hides_counters
        self.head = code.name("loop")
        code.end_block(f"br label %{self.head}")
        code.start_block(self.head)
        self._line_of_phis, self._line_of_counters = code.reserve(), code.reserve()
        self._phis: dict[SsaVariable, str] = {}

    def enter(self, variable: SsaVariable) -> None:
        super().enter(variable)
        self._phis[variable] = self._code.name("%turn")
        variable.latest = type_, name = variable.latest[0], self._phis[variable]
        if self._hides_counters and type_ == "i64":
            frozen = self._code.name("%counter")
            self._code.lines[self._line_of_counters] += f"{frozen} = freeze {type_} {name}\n"
            variable.latest = type_, frozen

    def repeat(self) -> None:
        """Hand the variables to the next turn, as the present block jumps back to the head."""
        phis = (f"{name} = {self._phi(v, self._code.block)}" for v, name in self._phis.items())
        self._code.lines[self._line_of_phis] = "\n".join(phis)
