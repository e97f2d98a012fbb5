"""Convolutions and matrix products.

Each has these forms:

- Float: everything has one float type.
- Integer: `x` and the weights are quantized, the weights perhaps per channel, and the bias
  is unquantized int32 (int64 if `x` has 16 bits). The accumulator is `sum((x - zx) * (w - zw)) +
  bias` in the bias's type. The result is `store(float32(accumulator) * product_ratio(x, w, y))`
  under `quant`, or the accumulator itself if `quant` is `None`.
- Dynamic range: `x` and the bias are float32 and the weights are quantized. It means the float
  form on dequantized weights, but a backend may round `x` to 8 bits or more as it runs.
"""

from collections.abc import Sequence
from dataclasses import field

from nnweave.errors import ModelError
from nnweave.ir.dims import Dim, Shape, maximum
from nnweave.ir.guards import require, require_at_least, require_equal
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import DType, Quantization, TensorType, float32, int32, int64
from nnweave.ops.checks import (
    FLOAT,
    NUMBER,
    broadcast,
    require_one_scale,
    require_plain,
    require_rank,
    require_shape,
)
from nnweave.ops.window import Windowed, span


def accumulator_dtype(x: TensorType) -> DType:
    """The type of the sums, and of the bias, for an input of this type."""
    if not x.quant:
        return x.dtype
    return int32 if x.dtype.itemsize == 1 else int64


@operator
class Linear(Operator):
    """Sums of products. A quantized result has `x`'s element type unless `dtype` gives another."""

    quant: Quantization | None = field(default=None, kw_only=True)
    dtype: DType | None = field(default=None, kw_only=True)

    def result(self, x: TensorType, w: TensorType, shape: Shape) -> TensorType:
        if x.quant:
            fits = bool(w.quant) and max(x.dtype.itemsize, w.dtype.itemsize) <= 2
        else:
            fits = x.dtype == (float32 if w.quant else w.dtype)
        if not fits:
            raise ModelError(f"{x} cannot be multiplied by {w}")
        if not x.quant:
            if self.quant:
                raise ModelError(f"a quantized result needs a quantized input, but it is {x}")
            return TensorType(x.dtype, shape)
        dtype = x.dtype if self.dtype is None else self.dtype
        result = TensorType(dtype if self.quant else accumulator_dtype(x), shape, self.quant)
        require(not self.quant or dtype.itemsize <= 4, f"cannot quantize to {dtype}")
        require_one_scale(x)
        require_one_scale(result)
        return result


@operator
class Weighted(Linear):
    """Takes `x`, weights whose first axis counts output channels, and a bias for each."""

    def check_weights(self, x: TensorType, w: TensorType, bias: TensorType, depth: Dim) -> None:
        if not x.quant:
            require_plain(x, FLOAT)
        require_equal(x.shape[-1], depth, "the number of channels of the input {}", x.shape)
        require_shape(bias.shape, w.shape[:1], "the bias")
        if bias.dtype != accumulator_dtype(x) or bias.quant:
            raise ModelError(f"the bias must be unquantized {accumulator_dtype(x)}, but is {bias}")
        if w.quant and w.quant.axis not in (None, 0):
            raise ModelError(f"the weights {w} must have one scale, or one for each output channel")

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
        return (2, *outputs[0], *inputs[1][1:])


@operator
class FullyConnected(Weighted):
    """`x @ w.T + bias`, for `x` of `[..., depth]` and `w` of `[channels, depth]`."""

    def infer(self, x: TensorType, w: TensorType, bias: TensorType) -> TensorType:
        require(x.rank, "the input must not be a scalar")
        require_rank(w, 2, "the weights")
        self.check_weights(x, w, bias, w.shape[1])
        return self.result(x, w, (*x.shape[:-1], w.shape[0]))


@operator
class Convolution(Weighted, Windowed):
    """The filter is `[output channels, height, width, input channels / groups]`."""

    groups: int = field(default=1, kw_only=True)

    def check_filter(self, x: TensorType, w: TensorType, bias: TensorType) -> None:
        require_rank(x, 4, "the image")
        require_rank(w, 4, "the filter")
        require_at_least(self.groups, 1, "the number of groups")
        require_at_least(maximum(w.shape[0], 1), self.groups, "the number of output channels")
        require_equal(w.shape[0] % self.groups, 0, "the remainder of output channels by groups")
        self.check_weights(x, w, bias, w.shape[3] * self.groups)


@operator
class Conv2D(Convolution):
    """Correlation with padding of real zeros. Depthwise if each input channel is a group."""

    def infer(self, x: TensorType, w: TensorType, bias: TensorType) -> TensorType:
        self.check_filter(x, w, bias)
        return self.result(x, w, (x.shape[0], *self.output_size(x, w.shape[1:3]), w.shape[0]))


@operator
class ConvTranspose2D(Convolution):
    """Input pixel `i` and tap `t` add to output pixel `i * stride + t * dilation - pad before`.

    `pads` crop the result; a negative one extends it with pixels that hold only the bias.
    """

    def infer(self, x: TensorType, w: TensorType, bias: TensorType) -> TensorType:
        self.check_filter(x, w, bias)
        self.check_window(x, w.shape[1:3])
        size = self.spread_size(x.shape[1:3], w.shape[1:3])
        return self.result(x, w, (x.shape[0], *size, w.shape[0]))

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
        return (2, *inputs[0][:-1], *inputs[1])

    def spread_size(self, image: Shape, window: Shape) -> Shape:
        """The height and width of the result."""
        return tuple(
            (size - 1) * stride + span(taps, dilation) - before - after
            for size, taps, stride, dilation, (before, after) in zip(
                image, window, self.strides, self.dilations, self.pads, strict=True
            )
        )


@operator
class MatMul(Linear):
    """`a @ b` for operands of one rank, at least 2, whose leading axes broadcast.

    It also takes plain integers. If quantized, both operands are, each with a single scale.
    """

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.rank == b.rank >= 2, f"{a} and {b} must have one rank, at least 2")
        require_one_scale(b)
        if not a.quant:
            require_plain(a, NUMBER)
            require_plain(b, NUMBER)
        require_equal(a.shape[-1], b.shape[-2], "the last axis of {}", a.shape)
        return self.result(a, b, (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
        return (2, *outputs[0], inputs[0][-1])
