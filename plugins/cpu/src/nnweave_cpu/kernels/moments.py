"""The sums that a normalisation over groups of channels needs, in one pass."""

from nnweave.compiler import Access
from nnweave.compiler.dsl import numeric
from nnweave.compiler.kernels import Kernel
from nnweave.ir import Dim, Shape, ceil_div, float64, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer

BLOCK = 16
"""The pixels whose sums stay in registers, while all their channels stay in the nearest cache."""


@dataclass(frozen=True)
class Moments(Kernel):
    """Sums each channel of `[batch, pixels, channels]`, and its squares, in float64.

    An item is one of `parts` stretches of pixels. The target is `[batch, parts, 2, channels]`.
    """

    space: Shape
    source: Access
    target: Access
    parts: int
    lanes: int

    @property
    def items(self) -> Dim:
        return self.space[0] * self.parts

    @property
    def cycles(self) -> Dim:
        return 4 * product(self.space) // self.lanes

    def emit(self, k: Writer) -> None:
        batch, pixels, channels = k.sizes(self.space)
        lanes, stretch = self.lanes, ceil_div(pixels, self.parts)
        with k.each_item([batch, self.parts]) as (n, part):
            rows = [k.start(self.target, [n, part, power]) for power in (0, 1)]
            for channel, count in k.strips(channels, lanes):
                for row in rows:
                    (row + channel).store(k.constant(0, float64, lanes), count)
            stop = k.minimum(part * stretch + stretch, pixels)
            with k.loop(stop, start=part * stretch, step=BLOCK) as first:
                for channel, count in k.strips(channels, lanes):
                    sums, squares = (k.variable((row + channel).load(lanes, count)) for row in rows)
                    with k.loop(k.minimum(first + BLOCK, stop), start=first) as pixel:
                        place = k.start(self.source, [n, pixel]) + channel
                        x = place.load(lanes, count).astype(float64)
                        sums.value += x
                        squares.value = numeric.muladd(x, x, squares.value)
                    for row, total in zip(rows, (sums, squares), strict=True):
                        (row + channel).store(total.value, count)
