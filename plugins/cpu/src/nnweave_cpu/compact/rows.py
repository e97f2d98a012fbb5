"""What the compact kernels share: each item is one row of an image, which may lie in a ring."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Truth
from nnweave.compiler.kernels import FusedExpression, Kernel, Scope
from nnweave.ir import Dim, int32, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.map import Map
from nnweave_cpu.kernels.writer import Writer

MAX_HELD_LINES = 3


class Axis(NamedTuple):
    """How a window moves along one axis of an image of `size` pixels."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def pixel(self, output: Index, tap: Index = 0) -> Index:
        return output * self.stride + (tap * self.dilation - self.pad)

    def holds(self, output: Index, tap: Index, outputs: int) -> Truth:
        """Whether a tap lies in the image. A side that no window crosses is not tested."""
        first, last = (tap, tap) if isinstance(tap, int) else (0, self.taps - 1)
        pixel = self.pixel(output, tap)
        return (self.pixel(0, first) >= 0 or pixel >= 0) & (
            self.pixel(outputs - 1, last) < self.size or pixel < self.size
        )


def fixed(dim: Dim) -> int:
    assert isinstance(dim, int), "only fixed shapes are compiled for size"
    return dim


def use_short_indices(k: Writer) -> None:
    """An export is smaller than 2 GiB, and a 32-bit core has no registers to spare for pairs."""
    k.index_dtype = int32
    begin, end = (k.as_register(index).astype(int32) for index in k.item_range)
    k.item_range = begin, end


@dataclass(frozen=True)
class RowKernel(Kernel):
    """The space is `[..., height, width, channels]`.

    Before the last two, the epilogue has one more axis for each size of ring that it reads or
    writes. A tensor in a ring moves along that axis, and not along the height.
    """

    space: tuple[int, ...]
    image: Access
    image_ring: int
    """The rows that exist at once, or 0 for all."""
    down: Axis
    across: Axis
    epilogue: FusedExpression
    rings: tuple[int, ...]

    @property
    def items(self) -> Dim:
        return product(self.space[:-2])

    @property
    def cycles(self) -> Dim:
        return product(self.space) * self.down.taps * self.across.taps

    @contextmanager
    def each_row(self, k: Writer, lanes: int) -> Iterator[tuple[Pointer, Index, Scope]]:
        """The row's image, its number, and the epilogue with all but the last two axes fixed."""
        use_short_indices(k)
        root = Scope(k, self.epilogue, len(self.space) + len(self.rings), lanes)
        with k.each_item(self.space[:-2]) as (*leading, y):
            slots = (_slot(k, y, ring) for ring in self.rings)
            yield k.start(self.image, leading), y, root.at_leading([*leading, y, *slots])

    def line(self, k: Writer, image: Pointer, y: Index, tap: Index) -> tuple[Pointer, Truth]:
        """The row of the image under a row of taps, and whether there is one."""
        row = self.down.pixel(y, tap)
        slot = _slot(k, row, self.image_ring) if self.image_ring else row
        line = k.advance(image, slot, self.image.strides[-3])
        return line, self.down.holds(y, tap, self.space[-3])

    def held_lines(self, k: Writer, image: Pointer, y: Index) -> list[tuple[Pointer, Truth]]:
        """`line` for every row of taps, or for none if they are too many to write out."""
        taps = self.down.taps if self.down.taps <= MAX_HELD_LINES else 0
        return [self.line(k, image, y, tap) for tap in range(taps)]


def _slot(k: Writer, row: Index, ring: int) -> Index:
    return k.position(row, [2, ring])[1]


@dataclass(frozen=True)
class Stage(Kernel):
    """A kernel in a band. `rows` moves with the turn, and holds the range to compute."""

    kernel: Kernel
    rows: Access

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def items(self) -> Dim:
        return 1

    @property
    def cycles(self) -> Dim:
        return self.kernel.cycles

    @property
    def local_bytes(self) -> Dim:
        return self.kernel.local_bytes

    def emit(self, k: Writer) -> None:
        begin, end = (k.start(self.rows, [turn]).load().astype(int32) for turn in (0, 1))
        k.run_items(self.kernel, begin, end)


@dataclass(frozen=True)
class CompactMap(Map):
    def generalized(self, passed: Callable[[Dim], Dim]) -> Self:
        return self

    def emit(self, k: Writer) -> None:
        use_short_indices(k)
        super().emit(k)
