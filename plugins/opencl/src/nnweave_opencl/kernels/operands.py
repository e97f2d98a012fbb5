"""The two operands of a product. Each is lines of numbers, which are read in packs of four.

Fetching and decoding are apart, so that a kernel can compute while its loads are on their way.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from nnweave.compiler import Access, Walk
from nnweave.compiler.dsl import Index, Register, Truth
from nnweave.compiler.kernels import PanelLayout, PanelReader
from nnweave.ir import Dim, DType, Shape, int64
from nnweave_opencl.kernels.window import Slide
from nnweave_opencl.kernels.writer import Writer

PACK = 4


class Fetch(Protocol):
    def __call__(self, step: Index, is_valid: Truth, within: int | None = None) -> Register:
        """One line's pack at a step as it is stored, or that of zeros if it is not valid.

        With `within`, the step starts a burst, and the pack is that many steps further.
        """


@dataclass(frozen=True)
class Operand(ABC):
    access: Access
    zero: int
    batches: tuple[Walk, ...]

    @property
    @abstractmethod
    def has_dense_lines(self) -> bool:
        """Whether the next pack in memory is of the same line, and not of the next."""

    @property
    def burst(self) -> int:
        """How many neighbouring packs of a line are best fetched by one thread."""
        return 1

    @abstractmethod
    def line(self, k: Writer, batch: Index, line: Index) -> Fetch: ...

    def decode(self, stored: Register, dtype: DType) -> Register:
        value = stored.astype(dtype)
        return value - self.zero if self.zero else value


@dataclass(frozen=True)
class Matrix(Operand):
    lines: tuple[Walk, ...]
    depth: Walk
    pack_stride: Dim
    is_aligned: bool
    """Whether each pack is whole, and can be loaded as a vector."""

    @property
    def has_dense_lines(self) -> bool:
        return self.pack_stride == PACK

    def line(self, k: Writer, batch: Index, line: Index) -> Fetch:
        start = k.walk(k.walk(k.base(self.access), batch, self.batches), line, self.lines)
        depth, stride = self.depth

        def fetch(step: Index, is_valid: Truth, within: int | None = None) -> Register:
            first = k.advance(
                k.advance(start, step, self.pack_stride), within or 0, self.pack_stride
            )
            if self.is_aligned:
                return k.load_if(is_valid, first, PACK, self.zero)
            numbers = []
            for n in range(PACK):
                exists = (
                    is_valid
                    if depth % PACK == 0
                    else (step + (within or 0)) * PACK + n < k.size(depth)
                )
                numbers.append(k.load_if(exists, k.advance(first, n, stride), 1, self.zero))
            return k.vector(numbers)

        return fetch


@dataclass(frozen=True)
class Patches(Operand):
    """A line is the window of one output pixel, read from the image without a copy or a border."""

    pixels: Shape
    """The result's batch, height and width."""
    slides: tuple[Slide, Slide]
    channels: int
    is_aligned: bool

    @property
    def has_dense_lines(self) -> bool:
        return self.is_aligned

    def line(self, k: Writer, batch: Index, line: Index) -> Fetch:
        image, *pixel = k.position(line, k.sizes(self.pixels))
        by_image, *by_pixel, by_channel = k.sizes(self.access.strides)
        start = k.walk(k.base(self.access), batch, self.batches)
        corner = [slide.first(k, index) for slide, index in zip(self.slides, pixel, strict=True)]
        origin = image * by_image + corner[0] * by_pixel[0] + corner[1] * by_pixel[1]
        window = [slide.taps for slide in self.slides]

        def load(index: Index, lanes: int, is_inside: Truth) -> Register:
            *taps, vector = k.position(index, [*window, self.channels // lanes])
            offset = vector * lanes * by_channel
            for slide, first, tap, stride in zip(self.slides, corner, taps, by_pixel, strict=True):
                is_inside = slide.reaches(k, first + tap * slide.dilation) & is_inside
                offset += tap * slide.dilation * stride
            return k.load_if(is_inside, start + (origin + offset), lanes, self.zero)

        def fetch(step: Index, is_valid: Truth, within: int | None = None) -> Register:
            step += within or 0
            if self.is_aligned:
                return load(step, PACK, is_valid)
            depth = window[0] * window[1] * self.channels
            indices = [step * PACK + n for n in range(PACK)]
            return k.vector([load(index, 1, index < depth) for index in indices])

        return fetch


@dataclass(frozen=True)
class Panels(Operand):
    """Weights that stay packed in memory. A line is a channel."""

    layout: PanelLayout

    @property
    def has_dense_lines(self) -> bool:
        return False

    @property
    def burst(self) -> int:
        return self.layout.run // PACK  # they share their scale, and their codes share words

    def line(self, k: Writer, batch: Index, line: Index) -> Fetch:
        layout, reader = self.layout, PanelReader(self.layout, 1, converts_halves=True)
        number, channel = k.divmod(line, layout.width)
        panel = k.base(self.access) + number.astype(int64) * layout.panel_bytes

        def fetch(step: Index, is_valid: Truth, within: int | None = None) -> Register:
            index, quad = k.divmod(k.select(is_valid, step, 0), self.burst)
            run = reader.run(panel, index)
            weights = k.vector(
                list(
                    run.weights(
                        channel, quad if within is None else within, run.parameters(channel)
                    )
                )
            )
            return k.select(is_valid, weights, 0)

        return fetch
