"""What the cost models assume of a core, beside `isa.Core`. The figures were taken on Zen 3."""

from functools import lru_cache

from nnweave_cpu.isa import Dot, Isa
from nnweave_cpu.kernels.tile import CHAINS

NEAR_BYTES = 16 << 10
"""A share of the first-level cache, which has 32 KB or a little more on all cores."""
MAX_VECTORS = 8


def fetch_cycles(isa: Isa, nbytes: float) -> float:
    """The cycles to fetch weights. Unless they are few, other layers have evicted them."""
    return nbytes / (isa.core.bytes_per_cycle * (4 if nbytes < 4 * isa.core.far_bytes else 1))


@lru_cache(256)
def tiles(isa: Isa, dot: Dot, tallest: int, vectors: int) -> list[tuple[int, int]]:
    """The register tiles that fit, as rows and vectors."""
    return [
        (height, width)
        for height in range(1, max(tallest, 1) + 1)
        for width in range(1, max(min(vectors, MAX_VECTORS), 1) + 1)
        if isa.fits(dot, height, width)
    ]


def shares_last(isa: Isa, dot: Dot, columns: int, width: int) -> bool:
    """Whether the last panel ends in half a vector, which two rows should fill together.

    Joining their activations takes an instruction, which must not compete with the multiplies.
    """
    lanes = dot.lanes(isa)
    whole, rest = divmod(columns % (width * lanes), lanes)
    return isa.core.has_spare_adders and not dot.crosses and whole > 0 and 0 < rest <= lanes // 2


def tile_cycles(isa: Isa, dot: Dot, height: int, width: int, steps: float) -> float:
    """A core does two multiplies and two vector loads a cycle, but never quite both."""
    height += -height % dot.rows
    products, loads = height * width, width + (height / 4 if isa.by_lane else height)
    # Weights stream from further away than activations do.
    step = max(products * dot.cycles, loads / 2) + loads / 32 + width / 16
    if products < CHAINS and not dot.temporaries:
        step = max(step, CHAINS / 2 / (CHAINS // products))
    return steps * step + 6 + products
