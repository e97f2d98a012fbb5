"""Weights in the narrow and block-quantized forms that files store them in.

The inputs of these operators are constants, and each decomposes into one constant. A backend that
accepts one can fuse it with the products and look-ups that read it, and so keep the weights packed.
"""

import numpy as np

from nnweave.errors import UnsupportedError
from nnweave.ir import (
    Array,
    Builder,
    Composite,
    ElementType,
    Quantization,
    Shape,
    TensorType,
    Value,
    operator,
)
from nnweave.ir.dims import MAX_EXTENT, ceil_div, static
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.types import float32
from nnweave.ops.checks import require_axis, require_rank, require_shape


@operator
class Widen(Composite):
    """The elements of a narrow constant, as float32 or as 8-bit integers under `quant`."""

    folds = False
    quant: Quantization | None = None

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank and x.element.widened != x.dtype, f"{x} is not a tensor of a narrow type")
        return TensorType(x.element.widened, _element_counts(x), self.quant)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b.constant(_widened(x), quant=self.quant)


@operator
class DequantizeBlocks(Composite):
    """`(codes - zero_points) * scales` in float32, with a scale for each `block` along `axis`.

    The integer `codes` have `shape`, and the last block may be short. The zero points are one for
    each block, or one scalar. All inputs may have narrow types, and spare elements at the end of
    their last axis.
    """

    folds = False
    shape: Shape
    axis: int
    block: int

    def infer(self, codes: TensorType, scales: TensorType, zero_points: TensorType) -> TensorType:
        result = TensorType(float32, self.shape)
        require_axis(result, self.axis)
        require(0 < self.block <= MAX_EXTENT, f"blocks cannot have {self.block} elements")
        _require_holds(codes, "iu", result.static_shape, "the codes")
        _require_holds(scales, "f", self.blocks, "the scales")
        _require_holds(zero_points, "fiu", self.blocks if zero_points.rank else (), "the zeros")
        return result

    @property
    def blocks(self) -> Shape:
        """The shape of the scales."""
        count = ceil_div(self.shape[self.axis], self.block)
        return (*self.shape[: self.axis], count, *self.shape[self.axis + 1 :])

    def decompose(self, b: Builder, codes: Value, scales: Value, zero_points: Value) -> Value:
        shape = static(self.shape)
        block_of = np.arange(shape[self.axis]) // self.block

        def spread(parameter: Value) -> Array:
            data = _widened(parameter).astype(float32, copy=False)
            return data[..., : self.blocks[-1]].take(block_of, self.axis) if data.ndim else data

        weights = _widened(codes)[..., : shape[-1]].astype(float32)
        with np.errstate(all="ignore"):
            weights -= spread(zero_points)
            weights *= spread(scales)
        return b.constant(weights)


def _widened(x: Value) -> Array:
    if x.data is None:
        raise UnsupportedError(f"packed weights must be constant, but {x} is computed")
    return x.type.element.widen(x.data)


def _element_counts(x: TensorType) -> Shape:
    return (*x.shape[:-1], x.shape[-1] * x.element.per_item)


def _require_holds(x: TensorType, kinds: str, shape: Shape, subject: str) -> None:
    fits = ElementType.of(x.element.widened).kind in kinds and (x.rank or x.element.per_item == 1)
    require(fits and not x.quant, f"{subject} cannot be {x}")
    require_rank(x, len(shape), subject)
    if shape:
        require_shape(x.shape[:-1], shape[:-1], subject)
        require_at_least(_element_counts(x)[-1], shape[-1], f"the last axis of {subject}")
