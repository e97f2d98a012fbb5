"""A kernel inside a branch."""

from dataclasses import dataclass

from nnweave.compiler import Access
from nnweave.compiler.dsl import Truth
from nnweave.compiler.kernels import Kernel
from nnweave.ir import Dim
from nnweave_cpu.kernels.writer import Writer


@dataclass(frozen=True)
class Guarded(Kernel):
    """Does nothing unless each flag has its value. A skipped call costs a few nanoseconds."""

    kernel: Kernel
    conditions: tuple[tuple[Access, bool], ...]

    @property
    def items(self) -> Dim:
        return self.kernel.items

    @property
    def cycles(self) -> Dim:
        return self.kernel.cycles

    def emit(self, k: Writer) -> None:
        is_taken: Truth = True
        for flag, wanted in self.conditions:
            is_taken = k.start(flag).load().equals(wanted) & is_taken
        with k.when(is_taken):
            self.kernel.emit(k)
