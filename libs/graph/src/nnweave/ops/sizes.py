"""Passages between dimensions and tensors."""

from nnweave.ir.dims import Dim, Expr, Shape, product
from nnweave.ir.elements import ElementType
from nnweave.ir.guards import require, require_equal
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import DType, TensorType, int64
from nnweave.ops.checks import INTEGER, NUMBER, require_plain


@operator
class DimValues(Operator):
    """An integer tensor that holds the values of dimensions."""

    values: Shape
    shape: tuple[int, ...]
    dtype: DType = int64

    def infer(self) -> TensorType:
        require_equal(len(self.values), product(self.shape), "the number of dimensions")
        require(self.dtype.kind in INTEGER, f"sizes cannot be {self.dtype}")
        return TensorType(self.dtype, self.shape)


@operator
class ReadDims(Operator):
    """Bind one symbol to each element of an integer tensor. It has no outputs."""

    targets: tuple[Expr, ...]

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.targets

    def infer(self, x: TensorType) -> tuple[()]:
        require_plain(x, INTEGER, "sizes")
        require_equal(x.size, len(self.targets), "the number of sizes")
        return ()


@operator
class Iota(Operator):
    """`0, 1, ..., count - 1`."""

    count: Dim
    dtype: DType = int64

    def infer(self) -> TensorType:
        require(ElementType.of(self.dtype).kind in NUMBER, f"cannot count in {self.dtype}")
        return TensorType(self.dtype, (self.count,))
