"""Changes of element type and quantization."""

from nnweave.ir.elements import ElementType
from nnweave.ir.guards import require
from nnweave.ir.operator import operator
from nnweave.ir.types import DType, Quantization, TensorType, float32
from nnweave.ops.checks import NUMBER, ORDERED, require_one_scale, require_plain
from nnweave.ops.unary import Elementwise


@operator
class Cast(Elementwise):
    """Convert each number to `dtype`.

    Integers wrap around, and anything but zero is true. A float is rounded toward zero and
    saturated to int32 (to the target itself if that has 32 bits or more), with 0 for NaN, and then
    wraps around.
    """

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require_plain(x, ORDERED)
        require(ElementType.of(self.dtype).kind in ORDERED, f"cannot cast to {self.dtype}")
        return TensorType(self.dtype, x.shape)


@operator
class Reinterpret(Elementwise):
    """The same bits under another type of the same width, or another quantization."""

    dtype: DType
    quant: Quantization | None = None

    def infer(self, x: TensorType) -> TensorType:
        are_numbers = x.element.kind in NUMBER and ElementType.of(self.dtype).kind in NUMBER
        is_same_width = x.dtype.itemsize == self.dtype.itemsize
        require(are_numbers and is_same_width, f"cannot read {x} as {self.dtype}")
        return TensorType(self.dtype, x.shape, self.quant)


@operator
class Quantize(Elementwise):
    """`store(x / scale)` from float32, or `store(centred(x) * ratio(x, y))` from integers."""

    dtype: DType
    quant: Quantization

    def infer(self, x: TensorType) -> TensorType:
        result = TensorType(self.dtype, x.shape, self.quant)
        require(
            x.quant or x.dtype == float32, f"the input must be float32 or quantized, but is {x}"
        )
        require(self.dtype.itemsize <= 4, f"cannot quantize to {self.dtype}")
        if x.quant:
            require_one_scale(x)
            require_one_scale(result)
        return result


@operator
class Dequantize(Elementwise):
    """`centred(x) * scale`, in float32."""

    folds = False  # quantized weights must stay visible until integer operators have formed

    def infer(self, x: TensorType) -> TensorType:
        require(x.quant, f"the input must be quantized, but is {x}")
        return TensorType(float32, x.shape)
