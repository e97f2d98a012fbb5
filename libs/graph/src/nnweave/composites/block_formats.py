"""Block formats as data: where in a block's bytes its codes and scales lie."""

from typing import NamedTuple

import numpy as np

from nnweave.ir import Array
from nnweave.ir.types import float16, float32, int8, uint8
from nnweave.lazy import dataclass


class Bits(NamedTuple):
    """`width` bits of each of `length` numbers, stored from the block's byte `start` on.

    The first `run` numbers lie in consecutive bytes, from bit `shift` up. The next `run` lie in the
    higher bits of the same bytes, and so on until those are full.
    """

    start: int
    length: int
    width: int
    run: int
    shift: int = 0
    place: int = 0
    """The lowest bit of the number that they fill."""
    first: int = 0
    """The first number that they belong to."""

    def locate(self, index: int) -> tuple[int, int]:
        """The byte and the lowest bit that hold the part of number `first + index`."""
        chunk, layer = divmod(index // self.run, 8 // self.width)
        return self.start + chunk * self.run + index % self.run, self.shift + layer * self.width


class Field(NamedTuple):
    """Small numbers, each joined from its `parts`, less `zero`. Those of eight bits are signed."""

    parts: tuple[Bits, ...]
    zero: int = 0

    @property
    def bits(self) -> int:
        return max(part.place + part.width for part in self.parts)

    @property
    def length(self) -> int:
        return max(part.first + part.length for part in self.parts)

    def read(self, columns: Array) -> Array:
        """The bits of each number, `[length, ...]`, from blocks that are `[nbytes, ...]`.

        Blocks are columns since NumPy is quick only along a long last axis.
        """
        numbers = np.zeros((self.length, *columns.shape[1:]), uint8)
        for part in self.parts:
            for index in range(0, part.length, part.run):
                byte, shift = part.locate(index)
                bits = columns[byte : byte + part.run] >> shift
                bits &= 2**part.width - 1
                if part.place:
                    bits *= 2**part.place  # NumPy multiplies bytes faster than it shifts them left
                numbers[part.first + index :][: part.run] |= bits
        return numbers

    def values(self, columns: Array) -> Array:
        return (self.read(columns) - self.zero).view(int8)


@dataclass(frozen=True, repr=False)
class BlockFormat:
    """Weights in blocks of `nbytes` bytes. A weight is `code * scale + offset`.

    The scale and the offset are float16 numbers, found at these bytes of the block. A format may
    split its blocks into equal groups, each with whole factors for the two.
    """

    name: str
    nbytes: int
    codes: Field
    scale: int
    offset: int | None = None
    scale_factors: Field | None = None
    offset_factors: Field | None = None
    """They are subtracted: a group's offset is `-offset * factor`."""

    @property
    def size(self) -> int:
        """How many weights a block holds."""
        return self.codes.length

    @property
    def group(self) -> int:
        """How many weights share a scale."""
        return self.size // self.scale_factors.length if self.scale_factors else self.size

    def decode(self, blocks: Array) -> Array:
        """The float32 weights, `[n, size]`, of the bytes `[n, nbytes]`."""
        columns = np.ascontiguousarray(blocks.T)
        weights = self.codes.values(columns).astype(float32)
        groups = weights.reshape(self.size // self.group, self.group, len(blocks))
        with np.errstate(all="ignore"):
            scales = read_half(columns, self.scale).astype(float32)[None]
            if self.scale_factors:
                scales = scales * self.scale_factors.values(columns)
            groups *= scales[:, None]
            if self.offset is not None:
                offsets = read_half(columns, self.offset).astype(float32)[None]
                if self.offset_factors:
                    offsets = -offsets * self.offset_factors.values(columns)
                groups += offsets[:, None]
        return weights.T

    def __repr__(self) -> str:
        return self.name


def read_half(columns: Array, start: int) -> Array:
    """The float16 at this byte of blocks that are `[nbytes, ...]`."""
    bits: Array = columns[start] | columns[start + 1].astype(np.uint16) << 8
    return bits.view(float16)


def _field(*parts: Bits, zero: int = 0) -> Field:
    return Field(parts, zero)


def _six_bit_factors(start: int, shift: int) -> Field:
    """Q4_K's: the last four have their upper two bits above the first four."""
    upper = Bits(start, 4, 2, 4, shift=6, place=4, first=4)
    return _field(Bits(start, 4, 6, 4), Bits(12, 4, 4, 4, shift=shift, first=4), upper)


_K_SCALES, _K_OFFSETS = _six_bit_factors(4, 0), _six_bit_factors(8, 4)

# fmt: off
GGML_FORMATS = {form.name: form for form in (
    BlockFormat("Q4_0", 18, _field(Bits(2, 32, 4, 16), zero=8), scale=0),
    BlockFormat("Q4_1", 20, _field(Bits(4, 32, 4, 16)), scale=0, offset=2),
    BlockFormat("Q5_0", 22, _field(Bits(6, 32, 4, 16), Bits(2, 32, 1, 1, place=4), zero=16),
                scale=0),
    BlockFormat("Q5_1", 24, _field(Bits(8, 32, 4, 16), Bits(4, 32, 1, 1, place=4)),
                scale=0, offset=2),
    BlockFormat("Q8_0", 34, _field(Bits(2, 32, 8, 32)), scale=0),
    BlockFormat("Q2_K", 84, _field(Bits(16, 256, 2, 32)),
                scale=80, scale_factors=_field(Bits(0, 16, 4, 16)),
                offset=82, offset_factors=_field(Bits(0, 16, 4, 16, shift=4))),
    BlockFormat("Q3_K", 110, _field(Bits(32, 256, 2, 32), Bits(0, 256, 1, 32, place=2), zero=4),
                scale=108,
                scale_factors=_field(Bits(96, 16, 4, 8), Bits(104, 16, 2, 4, place=4), zero=32)),
    BlockFormat("Q4_K", 144, _field(Bits(16, 256, 4, 32)),
                scale=0, scale_factors=_K_SCALES, offset=2, offset_factors=_K_OFFSETS),
    BlockFormat("Q5_K", 176, _field(Bits(48, 256, 4, 32), Bits(16, 256, 1, 32, place=4)),
                scale=0, scale_factors=_K_SCALES, offset=2, offset_factors=_K_OFFSETS),
    BlockFormat("Q6_K", 210, _field(Bits(0, 256, 4, 64), Bits(128, 256, 2, 32, place=4), zero=32),
                scale=208, scale_factors=_field(Bits(192, 16, 8, 16))),
)}
# fmt: on
"""The formats of GGUF and Circle files, by GGML's names."""
