"""The multiply-adds of small cores as data, each with the layout of its weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnweave.compiler.dsl import Pointer, Register, numeric
from nnweave.ir import Array, DType, ceil_div, int8, int16, int32, uint8
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Target, fitted_lanes
from nnweave_cpu.llvm.function import function_of


@dataclass(frozen=True)
class Tile:
    """Sums for `pixels` by `channels`. The portable tile: channels lie along the lanes."""

    operand: DType
    """The type in which the pixels of a window are gathered."""
    pixels: int
    channels: int
    lanes: int = 1
    """The lanes of a register of sums."""
    group: int = 1
    """The products that one step adds to a sum."""
    unrolled: int = 4
    """Steps in a turn of the loop."""
    has_even_sums: bool = False

    def pack(self, weights: Array) -> Array:
        """From `[..., channels, group]`, the order in which a step reads them."""
        return weights

    def weights(self, at: Pointer, offset: int, dtype: DType) -> Sequence[Register]:
        """One step's weights plus `offset`: a register for each register of a pixel's sums."""
        starts = range(0, self.channels, self.lanes)
        loaded = [(at + start).load(self.lanes).astype(dtype) for start in starts]
        return [w + offset for w in loaded] if offset else loaded

    def operands(self, at: Pointer, dtype: DType) -> Register:
        return at.load().astype(dtype).splat(self.lanes)

    def add(self, total: Register, x: Register, w: Register) -> Register:
        return numeric.muladd(x, w, total)


@dataclass(frozen=True)
class PairTile(Tile):
    """Arm's DSP extension multiplies pairs of int16. A word holds a pair for two channels."""

    def pack(self, weights: Array) -> Array:
        return weights.reshape(*weights.shape[:-2], -1, 2, 2).swapaxes(-1, -2)

    def weights(self, at: Pointer, offset: int, dtype: DType) -> Sequence[Register]:
        k = function_of(at)
        offsets = k.constant(int(np.full(2, offset, int16).view(int32)[0]), int32)
        name, added = ("arm.sxtab16", [offsets]) if offset else ("arm.sxtb16", [])
        pairs = []
        for start in range(self.channels // 2):
            word = at.view(int32)[start]
            turned = k.intrinsic("fshr.i32", word, word, word, word.like(8))
            pairs += [k.intrinsic(name, word, *added, even) for even in (word, turned)]
        return pairs

    def operands(self, at: Pointer, dtype: DType) -> Register:
        return at.view(int32).load()

    def add(self, total: Register, x: Register, w: Register) -> Register:
        return function_of(x).intrinsic("arm.smlad", total, x, w, total)


@dataclass(frozen=True)
class AcrossTile(Tile):
    """Helium adds all the products of two vectors to a scalar."""

    def weights(self, at: Pointer, offset: int, dtype: DType) -> Sequence[Register]:
        starts = range(0, self.channels * self.group, self.group)
        if self.operand == int8:  # loads of words reach four times as far from their pointer
            return [(at.view(int32) + start // 4).load(4).view(int8) for start in starts]
        return [(at + start).load(self.group).astype(self.operand) + offset for start in starts]

    def operands(self, at: Pointer, dtype: DType) -> Register:
        return at.load(self.group)

    def add(self, total: Register, x: Register, w: Register) -> Register:
        name = f"arm.mve.vmldava.v{self.group}i{8 * self.operand.itemsize}"
        plain = [total.like(0)] * 3  # signed, adding, and without exchange
        return function_of(x).intrinsic(name, total, *plain, total, x, w)


_PAIRS = PairTile(int16, pixels=3, channels=2, group=2, unrolled=8)
_ACROSS_BYTES = AcrossTile(int8, pixels=1, channels=4, group=16, unrolled=8, has_even_sums=True)
_ACROSS_WORDS = replace(_ACROSS_BYTES, operand=int16, group=8)


def choose_tile(target: Target, x: DType, weights: Array, offset: int, width: int) -> Tile:
    """For rows of `width` pixels of type `x`, and weights of `[..., channels, depth]`."""
    *_, channels, depth = weights.shape
    are_bytes = x in (int8, uint8) and weights.dtype == int8
    if are_bytes and "mve" in target.features:
        return _ACROSS_WORDS if offset or x == uint8 or depth <= 8 else _ACROSS_BYTES
    if are_bytes and "dsp" in target.features:
        return _PAIRS if width > 1 else replace(_PAIRS, pixels=1, channels=4)
    lanes = fitted_lanes(target.isa.lanes, channels)
    sums = 4 if target.isa.registers < 16 or x.itemsize == 2 else 8
    pixels = min(width, 2 if sums == 4 else 4)

    vectors = min(max(sums // pixels, 2), ceil_div(channels, lanes), 4)
    return Tile(x, pixels, vectors * lanes, lanes)
