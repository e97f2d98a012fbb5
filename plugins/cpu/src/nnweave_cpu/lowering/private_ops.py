"""Operators that exist only between this backend's own rewrite rules and its kernels."""

from nnweave import ops
from nnweave.ir import Operator, Shape, TensorType, int64, operator
from nnweave.ops import Pair
from nnweave_cpu.kernels.winograd import Blocking


@operator
class WinogradConv(ops.Weighted):
    """The first `size` pixels of a convolution of stride 1, of an image padded to whole tiles."""

    folds = False
    size: Shape
    blocking: Blocking
    window: Pair
    strides: Pair
    """The model's own window and strides, before the strides were moved into the channels."""

    def infer(self, x: TensorType, w: TensorType, bias: TensorType) -> TensorType:
        return TensorType(bias.dtype, (x.shape[0], *self.size, w.shape[0]))


@operator
class WidenedConv(ops.Conv2D):
    """A convolution whose filter has gaps, marked by -0.0, which even an infinity cannot cross."""

    folds = False


@operator
class PaddedSelection(Operator):
    """`NonZero` or `NonMaxSuppression` with room for every row, and the number that are used."""

    folds = False
    non_zero: bool
    room: int | None = None
    """The most rows, where fewer are known to do than one for each element."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, TensorType]:
        searched = inputs[0 if self.non_zero else 1]
        room = searched.size if self.room is None else self.room
        return TensorType(int64, (room, searched.rank)), TensorType(int64, ())


@operator
class PartialReductions(Operator):
    """Reductions over the same axes, each in `parts` shares, which lie along a new first axis."""

    folds = False
    reductions: tuple[ops.Reduce, ...]
    parts: int

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return tuple(x.with_shape((self.parts, *op.shape(x))) for op in self.reductions)
