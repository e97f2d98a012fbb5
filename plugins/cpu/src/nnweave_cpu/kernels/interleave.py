"""An expression whose result has a few channels side by side, as an image that was in planes."""

from nnweave.compiler import Access
from nnweave.compiler.dsl import Register
from nnweave.compiler.kernels import FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer

MAX_CHANNELS = 4
CHUNK = 1024
"""The pixels in one item."""


@dataclass(frozen=True)
class Interleave(Kernel):
    """The space is `[..., channels, pixels]`. The expression's last step goes to `target`."""

    space: Shape
    expression: FusedExpression
    target: Access
    lanes: int

    @property
    def items(self) -> Dim:
        return product(self.space[:-2]) * ceil_div(self.space[-1], CHUNK)

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (self.expression.cost + 3) // (2 * self.lanes)

    def emit(self, k: Writer) -> None:
        *outer, channels, pixels = k.sizes(self.space)
        assert isinstance(channels, int)
        lanes, axis = self.lanes, len(outer)
        root = Scope(k, self.expression, len(self.space), lanes)
        with k.each_item([*outer, ceil_div(pixels, CHUNK)]) as (*line, chunk):
            scope, start = root.at_leading(line), chunk * CHUNK
            planes = [scope.at(axis, channel) for channel in range(channels)]
            stop = k.minimum(start + CHUNK, pixels)
            for pixel, count in k.strips(stop, lanes, start=start, extent=pixels):
                values = [plane.at(axis + 1, pixel, count).compute() for plane in planes]
                target = k.start(self.target, [*line, 0, pixel])
                for v, vector in enumerate(_interleaved(values)):
                    used = k.minimum(count * channels - v * lanes, lanes)
                    if isinstance(used, Register) or used > 0:
                        (target + v * lanes).store(vector, used)


def _interleaved(planes: list[Register]) -> list[Register]:
    channels, lanes = len(planes), planes[0].lanes
    a, b, c, d = (planes * 2)[:MAX_CHANNELS]
    low, high = a.shuffle(range(2 * lanes), b), c.shuffle(range(2 * lanes), d)
    picks = [n % channels * lanes + n // channels for n in range(channels * lanes)]
    return [low.shuffle(picks[n : n + lanes], high) for n in range(0, len(picks), lanes)]
