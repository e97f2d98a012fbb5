"""Picks the register tiles and the cache blocks of a matrix product."""

from __future__ import annotations

from functools import cache, partial

from nnweave.compiler.lowering import TYPICAL_EXTENT, Estimate
from nnweave.ir import Dim, Shape, ceil_div, product
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot, Isa
from nnweave_cpu.kernels.gemm import DEEP_SUM, MAX_PREFETCHERS, Tiling
from nnweave_cpu.lowering.estimates import NEAR_BYTES, shares_last, tile_cycles, tiles

MAX_ROWS = 12
MAX_UNKNOWN_ROWS = 8
SHALLOW_STEPS, MAX_SHALLOW_TILE = 16, 15
"""After so short a sum, a small tile's epilogue runs beside the next tile's multiplies."""
MIN_ITEMS = 16
"""Enough pieces for threads to share."""
SURE_PREFETCHERS = 4
"""How many tiles are assumed to share the prefetching, if the rows are dynamic."""
VARIANT_COST = 0.02
"""What each shape of tile adds to a product's cost, as more code to compile and fetch."""


@dataclass(frozen=True)
class ProductSize:
    """At typical sizes: `lines` matrices of `rows` by `columns` sums, each of `steps` steps."""

    lines: int
    rows: int
    columns: int
    steps: int
    has_fixed_rows: bool
    is_minor: bool = False
    """Whether it typically has one row, and is too little work to be worth taller tiles."""

    @staticmethod
    def of(space: Shape, steps: Dim, estimate: Estimate) -> ProductSize:
        *leading, rows, columns = space
        return ProductSize(
            lines=estimate(product(leading)),
            rows=estimate(rows),
            columns=estimate(columns),
            steps=estimate(steps),
            has_fixed_rows=isinstance(rows, int),
        )


def choose_tiling(
    isa: Isa, dot: Dot, size: ProductSize, packed_itemsize: int, one_layout: bool = False
) -> Tiling:
    """`packed_itemsize` is the size of one packed weight, or 0 if the weights are not packed.

    With `one_layout`, a panel's width does not depend on the rows, so that all specializations of a
    model pack the weights alike.
    """
    lanes = dot.lanes(isa)
    known_rows = size.rows if size.has_fixed_rows or size.is_minor else None
    best_tile = partial(_best_tile, isa, dot, ceil_div(size.columns, lanes), size.steps)
    heights, vectors = best_tile(known_rows, width=best_tile(None)[1] if one_layout else None)
    height = heights[0]
    if known_rows is None and size.rows > 2 * TYPICAL_EXTENT:
        heights = _distinct(height, 1)  # the last few rows are not worth more code
    row_tiles, panels = ceil_div(size.rows, height), ceil_div(size.columns, vectors * lanes)

    row_bytes = size.steps * dot.group * dot.activation.itemsize
    weight_bytes = size.columns * size.steps * dot.group * packed_itemsize
    # Windows overlap, so the input is smaller than the rows that it makes.
    overlap = 2 if size.lines == 1 else 16
    input_stays = size.lines * size.rows * row_bytes <= isa.core.far_bytes * overlap
    # Heavy weights do not stay in cache, so each panel should serve many rows once it is there.
    is_heavy = weight_bytes > (2 * NEAR_BYTES if input_stays else isa.core.far_bytes)
    has_few_tiles = size.lines * row_tiles < MIN_ITEMS // 2
    by_panel = panels > 1 and (has_few_tiles or (is_heavy and (input_stays or size.lines == 1)))

    if by_panel or is_heavy:
        item_tiles = max(isa.core.far_bytes // row_bytes // height, 16 if by_panel else 8)
    else:
        item_tiles = max(NEAR_BYTES // row_bytes // height, 1)
    if size.has_fixed_rows or not is_heavy:
        item_tiles = _evened(item_tiles, row_tiles, size.lines * (panels if by_panel else 1))

    prefetchers = SURE_PREFETCHERS
    if size.has_fixed_rows:
        prefetchers = min(item_tiles, size.rows // height, MAX_PREFETCHERS)
    step_bytes = vectors * lanes * dot.group * packed_itemsize
    prefetch = ceil_div(step_bytes, prefetchers) if is_heavy and prefetchers else 0
    # The core does not foresee a panel's short pieces of rows, which come from beyond its caches.
    result_bytes = size.lines * size.rows * size.columns * dot.activation.itemsize
    is_far = panels > 1 and size.steps >= DEEP_SUM and result_bytes > isa.core.cache_bytes
    shares = packed_itemsize > 0 and shares_last(isa, dot, size.columns, vectors)
    return Tiling(lanes, heights, vectors, item_tiles * height, by_panel, prefetch, is_far, shares)


def _evened(item_tiles: int, row_tiles: int, other_items: int) -> int:
    """At most `item_tiles`, so that the chunks of rows are alike, and enough for the threads."""
    chunks = ceil_div(row_tiles, item_tiles)
    if other_items < MIN_ITEMS // 2:
        chunks = max(chunks, ceil_div(MIN_ITEMS, other_items))
    return ceil_div(row_tiles, chunks)


@cache
def _best_tile(
    isa: Isa, dot: Dot, vectors: int, steps: int, rows: int | None, width: int | None = None
) -> tuple[tuple[int, ...], int]:
    """The heights and the width of the tiles that cover `rows`, which may be unknown, fastest."""

    def heights(tallest: int) -> tuple[int, ...]:
        if rows is None:
            return _distinct(tallest, ceil_div(tallest, 2), 1)
        return _distinct(tallest, rows % tallest)

    def cost(tile: tuple[int, int]) -> float:
        tallest, widest = tile
        whole_panels, last_width = divmod(vectors, widest)
        rows_left = TYPICAL_EXTENT if rows is None else rows
        cycles, variants = 0.0, 0
        for height in heights(tallest):
            count, rows_left = divmod(rows_left, height)
            for panels, across in ((whole_panels, widest), (1, last_width)):
                if across:
                    cycles += count * panels * tile_cycles(isa, dot, height, across, steps)
                    variants += 1
        return cycles * (1 + VARIANT_COST * variants)

    most_rows = MAX_UNKNOWN_ROWS if rows is None else min(rows, MAX_ROWS)
    candidates = (tile for tile in tiles(isa, dot, most_rows, vectors) if width in (None, tile[1]))
    if steps <= SHALLOW_STEPS and not isa.by_lane:
        candidates = (tile for tile in candidates if tile[0] * tile[1] <= MAX_SHALLOW_TILE)
    height, width = min(candidates, key=cost)
    return heights(height), width


def _distinct(*heights: int) -> tuple[int, ...]:
    """In their order, without zeros and repeats."""
    return tuple(dict.fromkeys(height for height in heights if height))
