"""Operators that exist only between the rewrite rules and a backend's kernels."""

from collections.abc import Callable, Iterable

from nnweave import ops
from nnweave.compiler.program import Ramp, SizeFunction
from nnweave.ir import (
    Array,
    Builder,
    Dim,
    DType,
    Operator,
    Quantization,
    Shape,
    TensorType,
    Value,
    operator,
)
from nnweave.ir.dims import Bindings, symbols_of
from nnweave.ir.types import float32, float64, int32
from nnweave.ops.checks import broadcast
from nnweave.ops.window import Pair

VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Broadcast)
"""Operators that only make a new `View`, and so need no kernel."""


@operator
class SubtractZeroPoint(ops.Elementwise):
    """`float32(x - zero_point)`. It costs nothing, as registers hold quantized numbers so."""

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(float32, x.shape)


@operator
class Store(ops.Elementwise):
    """Requantize: round `x`, clamp it between `low` and `high`, and add the zero point."""

    folds = False
    dtype: DType
    quant: Quantization
    low: int
    high: int

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape, self.quant)


@operator
class Copy(ops.Elementwise):
    """Gives a view memory of its own, in its own order of axes."""

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return x


@operator
class Position(ops.Elementwise):
    """A quantized number's distance from its type's least value, as int32."""

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(int32, x.shape)


@operator
class FusedGather(ops.Elementwise):
    """`x[i, j, ...]` for index tensors that broadcast with each other and the other axes of `x`."""

    folds = False
    checked: bool

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return x.with_shape(broadcast(x.shape[len(indices) :], *(index.shape for index in indices)))


@operator
class SizeTable(Operator):
    """A tensor that is computed from dynamic dimensions, once for each shape."""

    folds = False
    function: SizeFunction

    def infer(self) -> TensorType:
        return self.function.type


@operator
class SumPool2D(ops.Windowed):
    """Each window's sum. Quantized: `float32(sum(x - zx))`."""

    folds = False
    window: Pair

    def infer(self, x: TensorType) -> TensorType:
        shape = (x.shape[0], *self.output_size(x, self.window), x.shape[3])
        return TensorType(float32 if x.quant else x.dtype, shape)


@operator
class IntegerSum(ops.Reduce):
    """`float32(sum(x - zx))`."""

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(float32, self.shape(x))


@operator
class Float64Sum(ops.Reduce):
    """The sum of float32 numbers, as a float64."""

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(float64, self.shape(x))


def size_table(
    b: Builder,
    compute: Callable[..., Array],
    sizes: Shape,
    dtype: DType,
    shape: Shape,
    ramps: Iterable[Ramp] = (),
    margin: Dim = 0,
) -> Value:
    function = SizeFunction(compute, sizes, TensorType(dtype, shape), tuple(ramps), margin)
    if symbols_of((*sizes, *shape)):
        return b.add(SizeTable(function))
    return b.constant(function.contents(Bindings()))
