"""Weights in the narrow and block-quantized forms that files store them in.

The inputs of these operators are constants, and each decomposes into one constant. Importers use
them like any weights. Tracing then joins them with their readers into the operators of `packed`.
"""

from dataclasses import field

import numpy as np

from nnweave.composites.block_formats import BlockFormat
from nnweave.errors import UnsupportedError
from nnweave.ir import (
    Array,
    Builder,
    Composite,
    DType,
    ElementType,
    Quantization,
    Shape,
    TensorType,
    Value,
    operator,
)
from nnweave.ir.dims import MAX_EXTENT, ceil_div, static
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.types import float32, uint8
from nnweave.ops.checks import require_axis, require_rank, require_shape

_BLOCKS_AT_ONCE = 2000
"""Few enough to be decoded within the processor's cache."""


@operator
class PackedWeights(Composite):
    """Weights that are computed from the constants which a file has for them."""

    folds = False
    int8_activations: bool = field(default=False, kw_only=True)
    """Whether the format's own runtime rounds what it multiplies them by to 8 bits. A backend may
    then do so too, with a scale for each run of at most 256 numbers in a row."""


@operator
class Widen(PackedWeights):
    """The elements of a narrow constant, as float32 or as 8-bit integers under `quant`."""

    quant: Quantization | None = None

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank and x.element.widened != x.dtype, f"{x} is not a tensor of a narrow type")
        return TensorType(x.element.widened, _element_counts(x), self.quant)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b.constant(_widened(x), quant=self.quant)

    @staticmethod
    @np.errstate(over="ignore")
    def undo(data: Array, dtype: DType) -> Array | None:
        """The numbers in a narrower float type, if that holds each of them exactly."""
        start = data.flat[:64]  # spares the pass over nearly all tensors that do not fit
        if (start.astype(dtype) == start).all() and ((narrow := data.astype(dtype)) == data).all():
            return narrow
        return None


@operator
class DequantizeBlocks(PackedWeights):
    """`(codes - zero_points) * scales` in float32, with a scale for each `block` along `axis`.

    The integer `codes` have `shape`, and the last block may be short. The zero points are one for
    each block, or one scalar. All inputs may have narrow types, and spare elements at the end of
    their last axis.
    """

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


@operator
class DecodeBlocks(PackedWeights):
    """The float32 weights of uint8 rows that each hold whole blocks of a `format`."""

    format: BlockFormat

    def infer(self, raw: TensorType) -> TensorType:
        form = self.format
        fits = raw.dtype == uint8 and raw.rank and not raw.quant
        require(
            fits and raw.static_shape[-1] % form.nbytes == 0,
            f"rows of {form} must be whole blocks of {form.nbytes} bytes, but are {raw}",
        )
        return TensorType(float32, (*raw.shape[:-1], raw.shape[-1] // form.nbytes * form.size))

    def decompose(self, b: Builder, raw: Value) -> Value:
        blocks = _widened(raw).reshape(-1, self.format.nbytes)
        weights = np.empty((len(blocks), self.format.size), float32)
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            piece = slice(start, start + _BLOCKS_AT_ONCE)
            weights[piece] = self.format.decode(blocks[piece])
        return b.constant(weights.reshape(self.infer(raw.type).static_shape))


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
