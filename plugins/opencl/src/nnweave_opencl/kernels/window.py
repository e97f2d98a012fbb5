"""Depthwise convolutions and pools."""

from collections.abc import Iterator
from dataclasses import dataclass

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Truth, numeric
from nnweave.compiler.kernels import Fold, FusedExpression, Scope
from nnweave.ir import Dim, Shape, int64, product
from nnweave_opencl.kernels.writer import GpuKernel, Writer

MAX_UNROLLED_TAPS = 7


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of an image."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim
    is_padded: bool

    def first(self, k: Writer, output: Index) -> Index:
        """The pixel under the first tap."""
        return output * self.stride - k.size(self.before)

    def reaches(self, k: Writer, pixel: Index) -> Truth:
        return not self.is_padded or k.is_within(pixel, k.size(self.size))

    def each_tap(self, k: Writer, output: Index) -> Iterator[tuple[Index, Index, Truth]]:
        """Each tap, its pixel, and whether that is in the image."""
        first = self.first(k, output)
        if self.taps <= MAX_UNROLLED_TAPS:
            for number in range(self.taps):
                pixel = first + number * self.dilation
                yield number, pixel, self.reaches(k, pixel)
            return
        # A window may dwarf the image, so only the taps on it are visited.
        at, before, size = (
            k.as_register(n).astype(int64) for n in (output, *k.sizes((self.before, self.size)))
        )
        start, stop = (
            numeric.clamp(
                (edge - at * self.stride + self.dilation - 1) // self.dilation, 0, self.taps
            )
            for edge in (before, before + size)
        )
        with k.loop(stop.astype(k.index_dtype), start=start.astype(k.index_dtype), unroll=4) as tap:
            yield tap, first + tap * self.dilation, True


@dataclass(frozen=True)
class Window(GpuKernel):
    """A thread takes `lanes` channels of one pixel."""

    space: Shape
    image: Access
    weights: Access | None
    """The bias and then each tap, for all channels."""
    fold: Fold
    slides: tuple[Slide, Slide]
    lanes: int
    epilogue: FusedExpression

    @property
    def name(self) -> str:
        return "depthwise" if self.weights else "pool"

    @property
    def items(self) -> Dim:
        return product(self.space) // self.lanes

    @property
    def flops(self) -> Dim:
        taps = self.slides[0].taps * self.slides[1].taps
        return product(self.space) * taps * (2 if self.weights else 1)

    def emit(self, k: Writer) -> None:
        *outer, channels = k.sizes(self.space)
        fold, lanes, (down, across) = self.fold, self.lanes, self.slides
        _, by_row, by_pixel, _ = k.sizes(self.image.strides)
        identity = fold.identity(k, lanes)
        with k.each_item([*outer, channels // lanes]) as (image, y, x, vector):
            channel = vector * lanes
            start = k.start(self.image, [image, 0, 0, channel])
            total = k.variable(
                k.start(self.weights, [0, channel]).load(lanes) if self.weights else identity
            )
            for row_tap, row, has_row in down.each_tap(k, y):
                for tap, column, has_column in across.each_tap(k, x):
                    is_inside = has_row & has_column
                    place = start + (row * by_row + column * by_pixel)
                    value = k.load_if(is_inside, place, lanes, fold.zero).astype(fold.dtype)
                    value = value - fold.zero if fold.zero else value
                    if self.weights:
                        number = 1 + row_tap * across.taps + tap
                        weight = k.start(self.weights, [number, channel]).load(lanes)
                        total.value = numeric.muladd(value, weight, total.value)
                    else:
                        value = k.select(is_inside, value, identity)
                        total.value = fold.combine(total.value, value)
            scope = Scope(k, self.epilogue, len(self.space), lanes)
            scope.at_leading([image, y, x, channel]).finish(total.value)
