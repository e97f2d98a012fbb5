"""A kernel inside a branch."""

from nnweave.compiler.dsl.registers import Truth
from nnweave.compiler.kernels.kernel import Kernel
from nnweave.compiler.kernels.writer import KernelWriter
from nnweave.compiler.views import Access
from nnweave.ir import Dim
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class Guarded(Kernel):
    """Does nothing unless each flag has its value."""

    kernel: Kernel
    conditions: tuple[tuple[Access, bool], ...]

    @property
    def items(self) -> Dim:
        return self.kernel.items

    @property
    def cycles(self) -> Dim:
        return self.kernel.cycles

    def emit(self, k: KernelWriter) -> None:
        is_taken: Truth = True
        for flag, wanted in self.conditions:
            is_taken = k.start(flag).load().equals(wanted) & is_taken
        with k.when(is_taken):
            self.kernel.emit(k)
