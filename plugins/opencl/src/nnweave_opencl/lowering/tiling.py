"""Ranks a family's tiles for a product by a model of their time."""

from typing import NamedTuple

from nnweave.ir import ceil_div
from nnweave_opencl.families import SMALLEST_TILE, Tile
from nnweave_opencl.kernels.operands import PACK
from nnweave_opencl.kernels.product import DIRECT_UNROLL
from nnweave_opencl.target import Target


class ProductSize(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    """The bytes in one of its sums."""


def ranked_tiles(target: Target, size: ProductSize) -> list[Tile]:
    """The tiles that the device can run, fastest first."""
    usable = (
        tile
        for tile in target.family.tiles
        if tile.threads <= target.threads
        and tile.local_numbers * size.itemsize <= target.local_bytes
    )
    return sorted(usable, key=lambda tile: nanoseconds(target, size, tile)) or [SMALLEST_TILE]


def nanoseconds(target: Target, size: ProductSize, tile: Tile) -> float:
    """The time of the busiest compute unit: its threads' work, and the waits that none hides."""
    costs, packs = target.family.costs, ceil_div(size.depth, PACK)
    groups = size.batches * ceil_div(size.rows, tile.height) * ceil_div(size.columns, tile.width)
    threads = ceil_div(groups, target.compute_units) * tile.threads
    sums, operands = tile.rows * tile.columns, tile.rows + tile.columns
    if tile.steps:
        turns = ceil_div(packs, tile.stage)
        fetches = sum(ceil_div(n * tile.stage, tile.threads) for n in (tile.height, tile.width))
        step = sums * costs.product + operands * costs.local_load
        work = turns * (tile.steps * step + fetches * costs.load)
    else:
        steps = ceil_div(packs, tile.slices)
        turns = ceil_div(steps, DIRECT_UNROLL)
        work = steps * (sums * costs.product + operands * costs.load)
    waits = ceil_div(threads, costs.resident) * (turns + 1)
    return threads * (work + sums * costs.finish) + waits * costs.wait
