"""Picks the register tiles and the cache blocks of a matrix product."""

from functools import cache

from nnweave.ir import Dim
from nnweave.ir.dims import ceil_div
from nnweave_cpu.isa import Dot, Isa
from nnweave_cpu.kernels.gemm import Tiling
from nnweave_cpu.lowering.estimates import (
    FAR_BYTES,
    NEAR_BYTES,
    TYPICAL_EXTENT,
    Estimate,
    tile_cycles,
    tiles,
)

MAX_ROWS = 12
MAX_UNKNOWN_ROWS = 8
MIN_ITEMS = 16
"""Enough pieces for threads to share."""
MAX_PREFETCHERS = 4
"""How many tiles share the fetching of the next panel; more would not finish it on short inputs."""


def choose_tiling(
    isa: Isa,
    dot: Dot,
    estimate: Estimate,
    space: tuple[Dim, Dim, Dim],
    steps: Dim,
    weight_size: int,
) -> Tiling:
    """For a space of lines, rows and columns. `weight_size` is that of one packed weight, or 0."""
    (lines, rows, columns), depth = map(estimate, space), estimate(steps)
    lanes, fixed = dot.lanes(isa), isinstance(space[1], int)
    heights, vectors = _best_tile(
        isa, dot, rows if fixed else None, ceil_div(columns, lanes), depth
    )
    if not fixed and rows > 2 * TYPICAL_EXTENT:  # the last few rows are not worth more code
        heights = tuple(dict.fromkeys((heights[0], 1)))
    height, row_bytes = heights[0], depth * dot.group * dot.activation.itemsize
    count, step_bytes = ceil_div(rows, height), vectors * lanes * dot.group * weight_size
    weight_bytes = columns * depth * dot.group * weight_size
    # Windows overlap, so the input is smaller than the rows that it makes.
    all_near = lines * rows * row_bytes <= FAR_BYTES * (2 if lines == 1 else 16)
    heavy = weight_bytes > FAR_BYTES or (weight_bytes > 2 * NEAR_BYTES and all_near)
    by_panel = columns > vectors * lanes and (
        (heavy and (all_near or lines == 1)) or lines * count < MIN_ITEMS // 2
    )
    if by_panel or heavy:
        chunk = max(FAR_BYTES // row_bytes // height, 2 * MAX_PREFETCHERS)
    else:
        chunk = max(NEAR_BYTES // row_bytes // height, 1)
    if fixed or not heavy:
        others = lines * (ceil_div(columns, vectors * lanes) if by_panel else 1)
        wanted = ceil_div(MIN_ITEMS, others) if others < MIN_ITEMS // 2 else 1
        chunk = ceil_div(count, max(ceil_div(count, chunk), wanted))
    sharers = min(chunk, rows // height, MAX_PREFETCHERS) if fixed else MAX_PREFETCHERS
    prefetch = ceil_div(step_bytes, sharers) if heavy and sharers else 0
    return Tiling(lanes, heights, vectors, chunk * height, by_panel, prefetch)


@cache
def _best_tile(
    isa: Isa, dot: Dot, rows: int | None, vectors: int, steps: int
) -> tuple[tuple[int, ...], int]:
    def heights(height: int) -> tuple[int, ...]:
        smaller = [(height + 1) // 2, 1] if rows is None else [rows % height]
        return tuple(dict.fromkeys(h for h in (height, *smaller) if h))

    def cost(tile: tuple[int, int]) -> float:
        height, width = tile
        total, left, variants = 0.0, TYPICAL_EXTENT if rows is None else rows, 0
        for size in heights(height):
            count, left = divmod(left, size)
            for panels, wide in ((vectors // width, width), (1, vectors % width)):
                if wide:
                    total += count * panels * tile_cycles(isa, dot, size, wide, steps)
                    variants += 1
        return total * (1 + 0.01 * variants)  # each variant is more code to compile and fetch

    tallest = MAX_UNKNOWN_ROWS if rows is None else min(rows, MAX_ROWS)
    height, width = min(tiles(isa, dot, tallest, vectors), key=cost)
    return heights(height), width
