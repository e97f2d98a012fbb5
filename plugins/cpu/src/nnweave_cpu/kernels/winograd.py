"""Dense convolution with fewer multiplications, a block of tiles at a time so it stays in cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from nnweave.compiler import Access, Walk, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, Truth, may_hold
from nnweave.compiler.kernels import FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product, uint8
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.tile import Prefetch, Sums, multiply
from nnweave_cpu.kernels.tile_step import Reduction
from nnweave_cpu.kernels.transforms import Transform
from nnweave_cpu.kernels.winograd_check import DirectTile, TileCheck
from nnweave_cpu.kernels.writer import Writer

_SPREAD_VECTORS = 4
_SKEW = 32
"""Elements between the planes of scratch, so that they do not all fall in one cache set."""


@dataclass(frozen=True)
class Blocking:
    down: Transform
    across: Transform
    height: int
    """Image tiles per register tile."""
    vectors: int
    block: int
    """Image tiles per item; a multiple of `height`."""
    scaled: Dot | None = None
    """The product of a float layer whose rows are scaled first: in int16, or crossed, or both."""
    shares_last: bool = False
    """`Reduction.shares_last`, for a layer of one panel."""

    @property
    def is_rounded(self) -> bool:
        return self.scaled is not None and self.scaled.rounds

    @property
    def points(self) -> int:
        return self.down.size * self.across.size


@dataclass(frozen=True)
class Winograd(Kernel):
    """The space is `[batch, height, width, channels]`; the image is padded to whole tiles.

    An item is one panel of channels for one block of tiles. Weights are packed by panel and then
    by point. Integer sums come out `2 ** shift` times too large, exactly.
    """

    space: Shape
    image: Access
    depth: int
    weights: Access
    bias: Access
    dot: Dot
    shift: int
    lanes: int
    blocking: Blocking
    epilogue: FusedExpression
    direct: DirectTile | None
    """Computes the float tiles that fail their check. Integer tiles are exact, and need none."""

    @property
    def name(self) -> str:
        down, across = self.blocking.down, self.blocking.across
        return f"winograd {down.outputs}x{across.outputs} {self.dot.activation}"

    @property
    def items(self) -> Dim:
        return ceil_div(self._tiles, self.blocking.block) * ceil_div(self.space[3], self._panel)

    @property
    def flops(self) -> Dim:
        return 2 * self._tiles * self.blocking.points * self.depth * self.space[3]

    @property
    def cycles(self) -> Dim:
        return self.flops // (3 * self.lanes * self.dot.group)

    @property
    def local_bytes(self) -> Dim:
        return self.blocking.points * (
            self._spread_plane * self.dot.activation.itemsize
            + self._product_plane * self.dot.accumulator.itemsize
        )

    @property
    def _tiles(self) -> Dim:
        batch, height, width, _ = self.space
        down, across = self.blocking.down.outputs, self.blocking.across.outputs
        return product((batch, ceil_div(height, down), ceil_div(width, across)))

    @property
    def _panel(self) -> int:
        return self.lanes * self.blocking.vectors

    @property
    def _row(self) -> int:
        """The room for one tile's channels at one point."""
        return round_up(self.depth, self.lanes * self.dot.group)

    @property
    def _spread_plane(self) -> int:
        return self.blocking.block * self._row + _SKEW

    @property
    def _product_plane(self) -> int:
        return self.blocking.block * self._panel + _SKEW

    def generalized(self, passed: Callable[[Dim], Dim]) -> Self:
        """So that a result with a border needs no other code than one without."""
        return replace(self, epilogue=self.epilogue.generalized(2, passed))

    def emit(self, k: Writer) -> None:
        blocking = self.blocking
        batch, height, width, channels = k.sizes(self.space)
        down, across = blocking.down.outputs, blocking.across.outputs
        rows, columns = ceil_div(height, down), ceil_div(width, across)
        tiles = batch * rows * columns
        spread = k.local.view(self.dot.activation)
        products = (spread + blocking.points * self._spread_plane).view(self.bias.dtype)
        root = Scope(k, self.epilogue, len(self.space), self.lanes)
        spread_block = k.variable(-1)  # which the next panels of that block need not spread again

        def corner(tile: Index) -> tuple[Index, Index, Index]:
            n, row, column = k.position(tile, [batch, rows, columns])
            return n, row * down, column * across

        blocks = ceil_div(tiles, blocking.block)
        with k.each_item([blocks, ceil_div(channels, self._panel)]) as (block, panel):
            first, left = block * blocking.block, panel * self._panel
            count = k.minimum(tiles - first, blocking.block)
            rounded = round_up(count, blocking.height)
            with k.when(~spread_block.value.equals(block)), k.loop(rounded) as t:
                spread_block.value = block
                source = k.start(self.image, corner(k.minimum(first + t, tiles - 1)))
                self._spread_tile(k, source, spread, t)
            self._multiply(k, spread, panel, rounded, products)
            right = k.minimum(left + self._panel, channels)
            with k.loop(count) as t:
                position = corner(first + t)
                for channel, used in k.strips(right, self.lanes, start=left, extent=channels):
                    at = products + t * self._panel + (channel - left)
                    self._gather_tile(k, at, root, position, channel, used)

    def _spread_tile(self, k: Writer, source: Pointer, spread: Pointer, tile: Index) -> None:
        lanes = self.lanes * self.dot.group
        self._transform_tile(k, source, spread + tile * self._row, self._spread_plane, lanes)

    def _transform_tile(
        self, k: Writer, source: Pointer, target: Pointer, plane_size: int, lanes: int
    ) -> None:
        """Transform one tile of the image across, then down, into a plane for each point."""
        down, across = self.blocking.down, self.blocking.across
        _, row_stride, column_stride, _ = self.image.strides
        # Several vectors at a time, so that every pass uses whole cache lines.
        width = min(_SPREAD_VECTORS * lanes, self._row)
        half = k.stack_array(source.dtype, self.blocking.points * width)
        for first, channels in k.strips(self.depth, width):
            with k.loop(down.size) as y:
                line = k.advance(source + first, y, row_stride)
                for channel, count in k.strips(channels, lanes):
                    pixels = [
                        k.advance(line + channel, x, column_stride) for x in range(across.size)
                    ]
                    values = across.spread([pixel.load(lanes, count) for pixel in pixels])
                    for x, value in enumerate(values):
                        (half + y * width + channel + x * down.size * width).store(value)
            with k.loop(across.size) as column, k.loop(channels, step=lanes) as channel:
                top = half + column * (down.size * width) + channel
                values = down.spread([(top + y * width).load(lanes) for y in range(down.size)])
                plane = target + first + channel + column * (down.size * plane_size)
                for row, value in enumerate(values):
                    (plane + row * plane_size).store(value)

    def _multiply(
        self, k: Writer, spread: Pointer, panel: Index, tiles: Index, products: Pointer
    ) -> None:
        blocking, dot, lanes = self.blocking, self.dot, self.lanes
        steps, step = ceil_div(self.depth, dot.group), self._panel * dot.group
        reduction = Reduction(
            dot, (Walk(steps, dot.group),), step, shares_last=blocking.shares_last
        )
        sharers = blocking.block // blocking.height
        ahead = ceil_div(step * dot.weight.itemsize, sharers)
        with k.loop(blocking.points) as point, k.loop(tiles, step=blocking.height) as t:
            weights = k.start(self.weights) + (panel * blocking.points + point) * (steps * step)
            top = spread + point * self._spread_plane + t * self._row
            following = (weights + steps * step).view(uint8)
            sums = multiply(
                k,
                reduction,
                [top + r * self._row for r in range(blocking.height)],
                weights,
                [lanes] * blocking.vectors,
                self._initial(k, panel, point),
                prefetch=Prefetch(following + t // blocking.height * (steps * ahead), ahead),
            )
            target = products + point * self._product_plane + t * self._panel
            for r, row in enumerate(self._products(k, sums, top, panel, point, t)):
                for v, total in enumerate(row):
                    (target + (r * self._panel + v * lanes)).store(total)

    def _initial(self, k: Writer, panel: Index, point: Index) -> list[Register]:
        return [k.constant(0, self.dot.accumulator, self.lanes)] * self.blocking.vectors

    def _products(
        self, k: Writer, sums: Sums, top: Pointer, panel: Index, point: Index, tile: Index
    ) -> Sums:
        """The products to store for a register tile's sums. `top` is its first row, of `tile`."""
        return sums

    def _gather_tile(
        self,
        k: Writer,
        products: Pointer,
        root: Scope,
        corner: Sequence[Index],
        channel: Index,
        used: Index,
    ) -> None:
        """Transform one tile's products down, then across, and run the epilogue on its pixels."""
        down, across, lanes = self.blocking.down, self.blocking.across, self.lanes
        n, top, left = corner
        _, height, width, _ = k.sizes(self.space)
        half = k.stack_array(products.dtype, down.outputs * across.size * lanes)
        with k.loop(across.size) as column:
            plane = products + column * (down.size * self._product_plane)
            values = [(plane + y * self._product_plane).load(lanes) for y in range(down.size)]
            for y, value in enumerate(down.gather(values)):
                (half + column * lanes + y * across.size * lanes).store(value)
        whole = isinstance(width, int) and width % across.outputs == 0
        rows = k.minimum(height - top, down.outputs)

        def is_present(x: int) -> Truth:
            return whole or x == 0 or left + x < width

        def place(row: Index, x: int) -> Pointer:
            return half + row * (across.size * lanes) + x * lanes

        def gather_row(row: Index) -> list[Register]:
            return across.gather([place(row, x).load(lanes) for x in range(across.size)])

        if self.direct:
            check = TileCheck(k, lanes, self.blocking.is_rounded)
            with k.loop(rows) as row:
                for x, total in enumerate(gather_row(row)):
                    check.take(total, is_present(x))
                    place(row, x).store(total)
            with k.when(check.fails()):
                source, weight_at = k.start(self.image, corner), partial(self._weight, k, channel)
                tile = self.direct.convolve(k, source, self.image, weight_at, lanes)
                for y, sums in enumerate(tile):
                    for x, total in enumerate(sums):
                        place(y, x).store(total)

        bias = (k.start(self.bias) + channel).load(lanes)
        scope = root.at(0, n).at(3, channel, used).shift(2, left)
        with k.loop(rows) as row:
            line = scope.at(1, top + row)
            if self.direct:
                sums = [place(row, x).load(lanes) for x in range(across.outputs)]
            else:
                sums = gather_row(row)
            for x, total in enumerate(sums):
                if may_hold(is_wanted := is_present(x)):
                    with k.when(is_wanted):
                        line.at(2, x).finish((total >> self.shift if self.shift else total) + bias)

    def _weight(self, k: Writer, channel: Index, point: Index, depth: Index) -> Register:
        """What `direct` reads, for a vector of channels."""
        first = self._column(k, self.weights, channel, self.blocking.points * self.depth)
        return (first + depth * self._panel + point * self.depth * self._panel).load(self.lanes)

    def _column(self, k: Writer, numbers: Access, channel: Index, length: int) -> Pointer:
        """The first of a channel's `length` numbers, which are packed in panels."""
        lane = channel % self._panel
        return k.start(numbers) + (channel - lane) * length + lane
