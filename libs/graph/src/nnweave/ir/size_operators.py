"""The two operators by which the IR itself passes between dimensions and tensors."""

from nnweave.ir.dims import Expr, Shape, product
from nnweave.ir.guards import require, require_equal
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import DType, TensorType, int64


@operator
class DimValues(Operator):
    """An integer tensor that holds the values of dimensions."""

    values: Shape
    shape: tuple[int, ...]
    dtype: DType = int64

    def infer(self) -> TensorType:
        require_equal(len(self.values), product(self.shape), "the number of dimensions")
        require(self.dtype.kind in "iu", f"sizes cannot be {self.dtype}")
        return TensorType(self.dtype, self.shape)


@operator
class ReadDims(Operator):
    """Bind one symbol to each element of an integer tensor. It has no outputs."""

    targets: tuple[Expr, ...]

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.targets

    def infer(self, x: TensorType) -> tuple[()]:
        is_plain = x.element.kind in "iu" and not x.quant
        require(is_plain, f"sizes must hold unquantized integers, but is {x}")
        require_equal(x.size, len(self.targets), "the number of sizes")
        return ()
