"""The layout that packed weights of every format are kept in, and the code that reads it.

A panel holds `width` channels, and is read from start to end. It is a series of blocks along the
depth. A block is a header with its scales, then slabs of 32 codes for each channel. Channels lie
side by side throughout, so each lane of a vector, or each thread of a GPU, follows one channel.

Codes are unsigned, and split into planes of 8, 4, 2 and 1 bits. A word of 32 bits holds a plane of
one or more quads, which are four neighbours along the depth. So a shift and a mask give the four
bytes that a dot product takes, and no format needs more room than in its file.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nnweave.compiler.dsl import numeric
from nnweave.compiler.dsl.pointers import Pointer
from nnweave.compiler.dsl.registers import Index, Register
from nnweave.ir.types import float32, int32
from nnweave.lazy import cached_property, dataclass

SLAB, QUAD = 32, 4
Storage: TypeAlias = Literal["uint8", "bfloat16", "float16", "float32"]
STORAGE_BYTES: dict[Storage, int] = {"uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4}
uint16, uint32 = np.dtype(np.uint16), np.dtype(np.uint32)

_EACH_BYTE = 0x01010101
_WHOLE = 2.0**23
"""The low bits of this float32 count ones."""


class Plane(NamedTuple):
    width: int
    place: int
    """Its lowest bit in the number."""
    first_word: int


def planes(bits: int, count: int) -> list[Plane]:
    """How `count` numbers of so many bits are split."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    places = (sum(widths[:index]) for index in range(len(widths)))
    return [Plane(w, place, place * count // 32) for w, place in zip(widths, places, strict=True)]


@dataclass(frozen=True, kw_only=True)
class PanelLayout:
    """A weight is `(code - zero) * scale + offset`, or else one of the narrow `floats`."""

    width: int
    blocks: int
    size: int = SLAB
    """The depth of a block, in whole slabs."""
    group: int = SLAB
    """The depth that shares a scale. It is half a slab, or whole slabs."""
    bits: int
    floats: Storage | None = None
    zero: int = 0
    scales: Storage | None = None
    zeros: Storage | None = None
    """How zero points are stored, if each scale has its own in place of `zero`."""
    offsets: Storage | None = None
    factor_bits: int = 0
    """If not 0, a block has one scale and one offset. Each group multiplies them by a factor of
    so many bits, less `factor_zero`. The scale's factors come first."""
    factor_zero: int = 0

    @property
    def depth(self) -> int:
        return self.blocks * self.size

    @property
    def run(self) -> int:
        """The depth that kernels take at once."""
        return min(self.group, SLAB)

    @property
    def groups(self) -> int:
        return self.size // self.group

    @property
    def factors(self) -> int:
        return self.groups * (2 if self.offsets else 1) if self.factor_bits else 0

    @cached_property
    def starts(self) -> dict[str, int]:
        """Where each part of a block starts, in bytes for each channel."""
        count = 1 if self.factor_bits else self.groups
        stored = {"scales": self.scales, "offsets": self.offsets, "zeros": self.zeros}
        sizes = {name: count * STORAGE_BYTES[kind] for name, kind in stored.items() if kind}
        sizes["factors"] = self.factors * self.factor_bits // 8
        sizes |= {"codes": self.size * self.bits // 8, "end": 0}
        return {name: sum(list(sizes.values())[:index]) for index, name in enumerate(sizes)}

    @property
    def slab_bytes(self) -> int:
        return self.width * SLAB * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.width * self.starts["end"]

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.block_bytes

    def __str__(self) -> str:
        return self.floats or f"{self.bits}-bit"


class PanelReader(NamedTuple):
    """Reads `lanes` channels at a time. Without `converts_halves`, float16 is widened by hand."""

    layout: PanelLayout
    lanes: int
    converts_halves: bool

    def runs(self, panel: Pointer) -> Iterator["Run"]:
        """Loop along the depth of the panel whose first byte is given."""
        k, layout = panel.k, self.layout
        slabs, per_slab = layout.size // SLAB, SLAB // layout.run
        with k.loop(layout.blocks) as block, k.loop(slabs) as slab:
            header = panel + block * layout.block_bytes
            codes = header + layout.starts["codes"] * layout.width + slab * layout.slab_bytes
            for part in range(per_slab):
                within = slab * per_slab + part
                group = within // (layout.group // layout.run) if layout.groups > 1 else 0
                index = block * (slabs * per_slab) + within
                yield Run(self, index, header, codes, group, part * layout.run // QUAD)

    def run(self, panel: Pointer, number: Register) -> "Run":
        """Any one of the `runs`, for threads that share the depth."""
        layout, unsigned = self.layout, np.dtype(f"u{number.dtype.itemsize}")

        def split(index: Index, count: int) -> tuple[Index, Index]:
            if count == 1 or isinstance(index, int):
                return index // count, 0
            index = index.view(unsigned)  # whose division is cheaper
            return (index // count).view(number.dtype), (index % count).view(number.dtype)

        block, within = split(number, layout.size // layout.run)
        slab, part = split(within, SLAB // layout.run)
        header = panel + block * layout.block_bytes
        codes = header + layout.starts["codes"] * layout.width + slab * layout.slab_bytes
        group = split(within, layout.group // layout.run)[0] if layout.groups > 1 else 0
        return Run(self, number, header, codes, group, part * (layout.run // QUAD))

    def floats(self, start: Pointer, storage: Storage, index: Index) -> Register:
        if storage in ("uint8", "float32") or (storage == "float16" and self.converts_halves):
            return (start.view(np.dtype(storage)) + index).load(self.lanes).astype(float32)
        bits = (start.view(uint16) + index).load(self.lanes).astype(uint32)
        return (bits << 16).view(float32) if storage == "bfloat16" else _widened_half(bits)

    def quad(self, words: Pointer, bits: int, count: int, quad: Index) -> Register:
        """Four of the `count` numbers at `words`, in the bytes of a uint32."""

        def part(plane: Plane) -> Register:
            per_word = 8 // plane.width
            index = (plane.first_word + quad // per_word) * self.layout.width
            word = (words + index).load(self.lanes)
            if plane.width == 8:
                return word
            shift, mask = quad % per_word * plane.width, ((1 << plane.width) - 1) * _EACH_BYTE
            if isinstance(shift, Register):
                return _shifted(_shifted(word, shift) & mask, -plane.place)
            return _shifted(word, shift - plane.place) & (mask << plane.place)

        return reduce(Register.__or__, map(part, planes(bits, count)))


class Run(NamedTuple):
    """A stretch of the depth with one scale. Each method gives the lanes from `channel` on."""

    reader: PanelReader
    number: Index
    header: Pointer
    slab: Pointer
    group: Index
    first_quad: Index

    def codes(self, channel: Index, quad: Index) -> Register:
        """Four codes in the bytes of a uint32."""
        words = self.slab.view(uint32) + channel
        return self.reader.quad(words, self.reader.layout.bits, SLAB, self.first_quad + quad)

    def parameters(self, channel: Index) -> "Scaling":
        layout = self.reader.layout

        def read(name: str, storage: Storage | None) -> Register | None:
            if storage is None:
                return None
            start = self.header + layout.starts[name] * layout.width
            if not layout.factor_bits:
                return self.reader.floats(start, storage, self.group * layout.width + channel)
            index = self.group + (layout.groups if name == "offsets" else 0)
            return self.reader.floats(start, storage, channel) * self._factor(channel, index)

        scale, offset = read("scales", layout.scales), read("offsets", layout.offsets)
        return Scaling(scale, read("zeros", layout.zeros), offset)

    def weights(self, channel: Index, quad: Index, parameters: "Scaling") -> Iterator[Register]:
        """A quad in float32, exactly as the format defines it."""
        layout, (scale, zero, offset) = self.reader.layout, parameters
        if layout.floats:
            for step in range(QUAD):
                index = ((self.first_quad + quad) * QUAD + step) * layout.width + channel
                yield self.reader.floats(self.slab, layout.floats, index)
            return
        assert scale is not None
        codes = self.codes(channel, quad)
        for step in range(QUAD):
            code = _byte_less(codes, step, layout.zero)
            code = code if zero is None else code - zero
            yield code * scale if offset is None else numeric.muladd(code, scale, offset)

    def _factor(self, channel: Index, index: Index) -> Register:
        layout = self.reader.layout
        words = (self.header + layout.starts["factors"] * layout.width).view(uint32) + channel
        quad = self.reader.quad(words, layout.factor_bits, layout.factors, index // QUAD)
        return _byte_less(quad, index % QUAD, layout.factor_zero)


class Scaling(NamedTuple):
    """A run's scale, zero point and offset in float32, where its layout has them."""

    scale: Register | None
    zero: Register | None
    offset: Register | None


def _shifted(word: Register, right: Index) -> Register:
    if isinstance(right, Register):
        return word >> right.astype(uint32)
    return word >> right if right > 0 else word << -right if right else word


def _byte_less(word: Register, byte: Index, zero: int) -> Register:
    whole = int(np.float32(_WHOLE).view(uint32))
    return (_shifted(word, 8 * byte) & 0xFF | whole).view(float32) - (_WHOLE + zero)


def _widened_half(bits: Register) -> Register:
    """Exact, and with no subnormal float32 on the way, which some machines flush to zero."""
    k, magnitude = bits.k, bits & 0x7FFF
    exponents = k.select(magnitude >= 0x7C00, bits.like(255 - 31), 127 - 15)
    normal = ((magnitude << 13) + (exponents << 23)).view(float32)
    value = k.select(magnitude < 0x400, magnitude.view(int32).astype(float32) * 2.0**-24, normal)
    return numeric.with_sign(value, (bits << 16).view(float32))
