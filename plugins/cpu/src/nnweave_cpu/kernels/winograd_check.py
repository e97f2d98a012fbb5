"""Finds the float tiles that Winograd's algorithm gets wrong, and convolves them directly.

The algorithm mixes all pixels of a tile, and relies on their cancelling. So an infinity spoils the
results outside its window, and the rounding errors of large results drown a zero beside them.
"""

import math
from collections.abc import Callable

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Truth, numeric
from nnweave.ir import float32
from nnweave.lazy import dataclass
from nnweave.ops import Pair
from nnweave_cpu.kernels.transforms import Transform
from nnweave_cpu.kernels.writer import Writer

NOISE = 2.0**-14
"""A result below this share of its tile's total magnitude may be nothing but rounding error."""
ROUNDED_NOISE = 2.0**-10
"""`NOISE` for products in int16."""


class TileCheck:
    """Watches the results of one tile, for one vector of channels."""

    def __init__(self, k: Writer, lanes: int, is_rounded: bool) -> None:
        self._k, self._noise = k, ROUNDED_NOISE if is_rounded else NOISE
        self._total = k.variable(k.constant(0, float32, lanes))
        self._least = k.variable(k.constant(math.inf, float32, lanes))

    def take(self, result: Register, is_present: Truth) -> None:
        k, size = self._k, numeric.absolute(result)
        self._total.value += size
        self._least.value = k.minimum(self._least.value, k.select(is_present, size, math.inf))

    def fails(self) -> Register:
        """Whether a result is not finite, or every channel has one that is lost in the noise.

        One channel often has such a result by chance. A window of zeros gives one to all.
        """
        least = numeric.across(self._least.value, self._k.maximum)
        return numeric.any_lane(~(self._total.value * self._noise - least <= 0))


@dataclass(frozen=True)
class DirectTile:
    """The plain convolution of one tile.

    It recovers each tap from the transformed filter, so that the weights are stored only once.
    """

    down: Transform
    across: Transform
    window: Pair
    strides: Pair
    """The model's own window and strides, before the strides were moved into the channels."""
    depth: int
    """The model's own input channels."""
    recovery: Access | None
    """For each tap, the Kronecker product of its rows of `Transform.for_recovery`.

    With `None`, the weights are the taps themselves.
    """

    def convolve(
        self,
        k: Writer,
        corner: Pointer,
        image: Access,
        weight_at: Callable[[Index, Index], Register],
        lanes: int,
    ) -> list[list[Register]]:
        """The results by row and column. `weight_at` takes a point and an input channel."""
        down, across = self.down, self.across
        step_down, step_across = self.strides
        _, row_stride, column_stride, _ = image.strides

        def moved(pixel: Pointer, y: Index, x: Index) -> Pointer:
            return k.advance(k.advance(pixel, y, row_stride), x, column_stride)

        zero = k.constant(0, float32, lanes)
        sums = [[k.variable(zero) for _ in range(across.outputs)] for _ in range(down.outputs)]
        with k.loop(math.prod(self.window)) as tap:
            i, j = k.position(tap, self.window)
            factors = k.start(self.recovery, [tap]) if self.recovery else None
            first = (i % step_down * step_across + j % step_across) * self.depth
            with k.loop(first + self.depth, start=first) as channel:
                weight = k.variable(zero)
                if factors is None:
                    weight.value = weight_at(j // step_across * down.taps + i // step_down, channel)
                else:
                    with k.loop(down.taps) as y:  # a loop is less to compile
                        for x in range(across.taps):
                            point = across.recovery_point(x) * down.size + down.recovery_point(y)
                            part, factor = weight_at(point, channel), factors[y * across.taps + x]
                            weight.value = numeric.muladd(part, factor, weight.value)
                pixel = moved(corner + channel, i // step_down, j // step_across)
                for y, row in enumerate(sums):
                    for x, total in enumerate(row):
                        value = moved(pixel, y, x).load()
                        total.value = numeric.muladd(weight.value, value, total.value)
        return [[total.value for total in row] for row in sums]
