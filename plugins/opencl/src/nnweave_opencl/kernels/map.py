"""A fused expression by itself."""

from dataclasses import dataclass

from nnweave.compiler import Access
from nnweave.compiler.kernels import ExpressionStep, FusedExpression, Result, Save, Scope
from nnweave.ir import Dim, Shape, product
from nnweave_opencl.kernels.writer import GpuKernel, Writer


@dataclass(frozen=True)
class Map(GpuKernel):
    """A thread takes `lanes` neighbours on the last axis."""

    space: Shape
    expression: FusedExpression
    lanes: int

    @property
    def items(self) -> Dim:
        return product(self.space) // self.lanes

    def emit(self, k: Writer) -> None:
        *outer, size = k.sizes(self.space)
        with k.each_item([*outer, size // self.lanes]) as (*position, vector):
            scope = Scope(k, self.expression, len(self.space), self.lanes)
            scope.at_leading([*position, vector * self.lanes]).finish()


def plain_store(target: Access) -> FusedExpression:
    """The epilogue that only writes a kernel's result."""
    result = ExpressionStep(Result(), target.dtype)
    return FusedExpression((result, ExpressionStep(Save(), target.dtype, (0,), target)))
