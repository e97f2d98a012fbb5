"""Tensors that are made from dimensions alone."""

from nnweave.ir.dims import Dim
from nnweave.ir.elements import ElementType
from nnweave.ir.guards import require
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import DType, TensorType, int64
from nnweave.ops.checks import NUMBER


@operator
class Iota(Operator):
    """`0, 1, ..., count - 1`."""

    count: Dim
    dtype: DType = int64

    def infer(self) -> TensorType:
        require(ElementType.of(self.dtype).kind in NUMBER, f"cannot count in {self.dtype}")
        return TensorType(self.dtype, (self.count,))
