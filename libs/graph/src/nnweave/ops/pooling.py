"""Pools over images."""

from collections.abc import Sequence

from nnweave.ir.dims import Shape
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import operator
from nnweave.ir.types import Quantization, TensorType
from nnweave.ops.checks import FLOAT, NUMBER, arithmetic_type, require_one_scale
from nnweave.ops.window import NO_PADS, Pads, Pair, Windowed, require_extents


@operator
class Pool(Windowed):
    """Combines the pixels in each window, for each channel by itself."""

    window: Pair

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
        return (*outputs[0], *self.window)


@operator
class MaxPool2D(Pool):
    """The greatest pixel in each window; NaN if any is. Padding holds the type's least value."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.element.kind in NUMBER, f"the image must hold numbers, but is {x}")
        require_one_scale(x)
        size = self.output_size(x, self.window)
        return x.with_shape((x.shape[0], *size, x.shape[3]))


@operator
class AveragePool2D(Pool):
    """Each window's sum over the count of its taps that lie in the image or in `counted_pads`.

    The count is at least 1. Quantized: `store(float32(sum(x - zx)) * ratio(x, y) / count)`.
    """

    counted_pads: Pads = NO_PADS
    quant: Quantization | None = None

    def infer(self, x: TensorType) -> TensorType:
        size = self.output_size(x, self.window)
        require(len(self.counted_pads) == 2, "the counted padding must have two axes")
        for pads in self.counted_pads:
            require_extents(pads, "the counted padding")
            for pad in pads:
                require_at_least(pad, 0, "the counted padding")
        return arithmetic_type([x], FLOAT, (x.shape[0], *size, x.shape[3]), self.quant)
