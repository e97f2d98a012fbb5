"""Block formats as data: where in a block's bytes its codes and scales lie."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from nnweave.ir import Array
from nnweave.ir.types import float16, float32, int8, uint8


class Bits(NamedTuple):
    """`width` bits of each of `count` numbers, stored from the block's byte `start` on.

    The first `run` numbers lie in consecutive bytes, from bit `shift` up. The next `run` lie in the
    higher bits of the same bytes, and so on until those are full.
    """

    start: int
    count: int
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


Field: TypeAlias = tuple[Bits, ...]
"""Unsigned numbers, each joined from its parts."""


class Groups(NamedTuple):
    """An int8 for each group of a block: a `field` less its `zero`, in two's complement."""

    field: Field
    zero: int = 0


@dataclass(frozen=True, repr=False)
class BlockFormat:
    """`size` weights in `nbytes` bytes. A weight is `(code - zero) * scale + offset`.

    `code - zero` is an int8, so codes of eight bits are in two's complement.
    The scale and the offset are float16 numbers, found at these bytes of the block. A format may
    split its blocks into equal groups, each with whole factors for the two.
    """

    name: str
    size: int
    nbytes: int
    codes: Field
    scale: int
    zero: int = 0
    offset: int | None = None
    scale_factors: Groups | None = None
    offset_factors: Groups | None = None
    """They are subtracted: a group's offset is `-offset * factor`."""

    @property
    def bits(self) -> int:
        return max(part.place + part.width for part in self.codes)

    @property
    def group(self) -> int:
        """How many weights share a scale."""
        return self.size // _count(self.scale_factors.field) if self.scale_factors else self.size

    def decode(self, blocks: Array) -> Array:
        """The float32 weights, `[n, size]`, of the bytes `[n, nbytes]`."""
        planes = np.ascontiguousarray(blocks.T)
        codes = read_groups(planes, Groups(self.codes, self.zero))
        weights = codes.astype(float32).reshape(self.size // self.group, self.group, len(blocks))
        with np.errstate(all="ignore"):
            scales = read_half(planes, self.scale).astype(float32)[None]
            if self.scale_factors:
                scales = scales * read_groups(planes, self.scale_factors)
            weights *= scales[:, None]
            if self.offset is not None:
                offsets = read_half(planes, self.offset).astype(float32)[None]
                if self.offset_factors:
                    offsets = -offsets * read_groups(planes, self.offset_factors)
                weights += offsets[:, None]
        return weights.reshape(self.size, len(blocks)).T

    def __repr__(self) -> str:
        return self.name


# These take `planes`, which is `[nbytes, n]`: NumPy is quick only along a long last axis.


def read_field(planes: Array, field: Field) -> Array:
    """The numbers as uint8, `[count, n]`."""
    numbers = np.zeros((_count(field), planes.shape[1]), uint8)
    for part in field:
        for index in range(0, part.count, part.run):
            byte, shift = part.locate(index)
            bits = planes[byte : byte + part.run] >> shift
            bits &= 2**part.width - 1
            if part.place:
                bits *= 2**part.place  # NumPy multiplies bytes faster than it shifts them left
            numbers[part.first + index :][: part.run] |= bits
    return numbers


def read_groups(planes: Array, groups: Groups) -> Array:
    """The numbers as int8, `[count, n]`."""
    return (read_field(planes, groups.field) - uint8.type(groups.zero)).view(int8)


def read_half(planes: Array, start: int) -> Array:
    return np.stack(planes[start : start + 2], 1).view(float16)[:, 0]


def _count(field: Field) -> int:
    return max(part.first + part.count for part in field)


def _six_bit_factors(start: int, shift: int) -> Groups:
    """Q4_K's: the last four have their upper two bits above the first four."""
    upper = Bits(start, 4, 2, 4, shift=6, place=4, first=4)
    return Groups((Bits(start, 4, 6, 4), Bits(12, 4, 4, 4, shift=shift, first=4), upper))


_K_SCALES, _K_OFFSETS = _six_bit_factors(4, 0), _six_bit_factors(8, 4)

# fmt: off
GGML_FORMATS = {form.name: form for form in (
    BlockFormat("Q4_0", 32, 18, (Bits(2, 32, 4, 16),), scale=0, zero=8),
    BlockFormat("Q4_1", 32, 20, (Bits(4, 32, 4, 16),), scale=0, offset=2),
    BlockFormat("Q5_0", 32, 22, (Bits(6, 32, 4, 16), Bits(2, 32, 1, 1, place=4)), scale=0, zero=16),
    BlockFormat("Q5_1", 32, 24, (Bits(8, 32, 4, 16), Bits(4, 32, 1, 1, place=4)), 0, offset=2),
    BlockFormat("Q8_0", 32, 34, (Bits(2, 32, 8, 32),), scale=0),
    BlockFormat("Q2_K", 256, 84, (Bits(16, 256, 2, 32),), scale=80, offset=82,
                scale_factors=Groups((Bits(0, 16, 4, 16),)),
                offset_factors=Groups((Bits(0, 16, 4, 16, shift=4),))),
    BlockFormat("Q3_K", 256, 110, (Bits(32, 256, 2, 32), Bits(0, 256, 1, 32, place=2)), 108, zero=4,
                scale_factors=Groups((Bits(96, 16, 4, 8), Bits(104, 16, 2, 4, place=4)), zero=32)),
    BlockFormat("Q4_K", 256, 144, (Bits(16, 256, 4, 32),), scale=0, offset=2,
                scale_factors=_K_SCALES, offset_factors=_K_OFFSETS),
    BlockFormat("Q5_K", 256, 176, (Bits(48, 256, 4, 32), Bits(16, 256, 1, 32, place=4)), scale=0,
                offset=2, scale_factors=_K_SCALES, offset_factors=_K_OFFSETS),
    BlockFormat("Q6_K", 256, 210, (Bits(0, 256, 4, 64), Bits(128, 256, 2, 32, place=4)), scale=208,
                zero=32, scale_factors=Groups((Bits(192, 16, 8, 16),))),
)}
# fmt: on
"""The formats of GGUF and Circle files, by GGML's names."""
