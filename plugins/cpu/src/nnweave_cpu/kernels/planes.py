"""Pools over images whose channels lie in separate planes."""

from functools import reduce

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.compiler.kernels import Fold, FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, minimum, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.window import Slide
from nnweave_cpu.kernels.writer import Writer

ROWS = 8
"""The rows in an item: enough for the first's stores to finish before it is read again."""


@dataclass(frozen=True)
class PlanePool(Kernel):
    """The space is `[batch, channels, height, width]`, and lanes run along the width.

    Rows of the image are folded into local lines with borders, and those are folded across.
    """

    space: Shape
    image: Access
    fold: Fold
    down: Slide
    across: Slide
    is_padded: bool
    """Whether windows reach above or below the image."""
    pitch: Dim
    """The length of a local line, in whole vectors."""
    lanes: int
    epilogue: FusedExpression

    @property
    def name(self) -> str:
        return f"pool {self.down.taps}x{self.across.taps} by planes"

    @property
    def items(self) -> Dim:
        return product(self.space[:2]) * ceil_div(self.space[2], ROWS)

    @property
    def flops(self) -> Dim:
        return product(self.space) * (self.down.taps * self.across.stride + self.across.taps)

    @property
    def cycles(self) -> Dim:
        return 2 * self.flops // self.lanes + self.items * 40

    @property
    def local_bytes(self) -> Dim:
        return minimum(self.space[2], ROWS) * self.pitch * self.fold.dtype.itemsize

    def emit(self, k: Writer) -> None:
        batch, channels, height, width = k.sizes(self.space)
        across, lanes, pitch = self.across, self.lanes, k.size(self.pitch)
        root, lines = Scope(k, self.epilogue, 4, lanes), k.local.view(self.fold.dtype)
        with k.loop(k.minimum(height, ROWS) * pitch, step=lanes) as index:
            (lines + index).store(self.fold.identity(k, lanes))
        with k.each_item([batch, channels, ceil_div(height, ROWS)]) as (*plane, band):
            top, scope, image = band * ROWS, root.at_leading(plane), k.start(self.image, plane)
            rows = k.minimum(height - top, ROWS)
            with k.loop(rows) as row:
                self._fold_down(k, image, top + row, lines + row * pitch + k.size(across.pad))
            with k.loop(rows) as row:
                results = scope.at(2, top + row)
                for x, count in k.strips(width, lanes):
                    first = lines + row * pitch + x * across.stride
                    taps = (self._spaced(first + n * across.dilation) for n in range(across.taps))
                    results.at(3, x, count).finish(reduce(self.fold.combine, taps))

    def _fold_down(self, k: Writer, image: Pointer, y: Index, line: Pointer) -> None:
        down, fold, lanes = self.down, self.fold, self.lanes
        rows = [down.first_pixel(k, y) + n * down.dilation for n in range(down.taps)]
        # A row in the padding is read as the nearest one, and then replaced.
        inside = [k.maximum(k.minimum(row, k.size(down.size) - 1), 0) for row in rows]
        starts = [k.advance(image, row, self.image.strides[2]) for row in inside]
        for x, count in k.strips(k.size(self.across.size), lanes):
            taps = [fold.read(start + x, lanes, count) for start in starts]
            for n, row in enumerate(rows if self.is_padded else ()):
                taps[n] = k.select(
                    k.as_register(row).equals(inside[n]), taps[n], fold.identity(k, lanes)
                )
            (line + x).store(fold.neutral_past(k, reduce(fold.combine, taps), count))

    def _spaced(self, first: Pointer) -> Register:
        """One tap of a vector of windows."""
        stride = self.across.stride
        if stride == 1:
            return first.load(self.lanes)
        return first.load(self.lanes * stride).shuffle(range(0, self.lanes * stride, stride))
