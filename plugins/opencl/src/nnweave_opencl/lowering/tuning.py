"""Chooses each product's tile: the one that tuning has stored, or else the likeliest."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from struct import pack
from time import perf_counter

import numpy as np
import pyopencl as cl

from nnweave.backend import ModelContext
from nnweave.compiler import Address, Encoding, fresh_view
from nnweave.compiler.kernels import KernelSignature
from nnweave.ir import Expr, product, static
from nnweave_opencl.families import Tile
from nnweave_opencl.kernels.map import plain_store
from nnweave_opencl.kernels.product import Product
from nnweave_opencl.kernels.writer import write_kernels
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.linear import matrix
from nnweave_opencl.lowering.tiling import ProductSize, ranked_tiles
from nnweave_opencl.runtime.choices import StoredTiles
from nnweave_opencl.runtime.programs import new_kernel
from nnweave_opencl.target import Target

CANDIDATES = 8
ROUNDS = 3
SECONDS_PER_ROUND = 0.002


class Tuner:
    def __init__(self, context: ModelContext) -> None:
        self._device, self._tunes = context.runtime.device, context.options.tune
        self._stored = StoredTiles(context)

    def choose(self, c: GpuContext, kernel: Product, rows: int) -> Tile:
        batches, columns, depth = map(
            c.estimate, (product(kernel.batches), kernel.columns, kernel.depth)
        )
        size = ProductSize(batches, rows, columns, depth, kernel.dtype.itemsize)
        tiles = ranked_tiles(c.target, size)
        forms = [(type(x).__name__, x.access.dtype.name) for x in (kernel.left, kernel.right)]
        key = repr((c.target.family.name, *size, kernel.dtype.name, *forms))
        if (stored := self._stored.get(key)) in tiles:
            assert stored
            return stored
        if self._tunes and len(tiles) > 1:
            times = self.measure(_stand_in(kernel, size), tiles[:CANDIDATES], c.target)
            tiles.sort(key=lambda tile: times.get(tile, np.inf))
            self._stored.put(key, tiles[0])
        return tiles[0]

    def measure(self, kernel: Product, tiles: Sequence[Tile], target: Target) -> dict[Tile, float]:
        """The seconds that a kernel of fixed sizes takes with each tile that fits, on zeros."""
        device, times = self._device, {}
        signatures = {tile: KernelSignature(replace(kernel, tile=tile)) for tile in tiles}
        code = write_kernels(signatures.values(), target)
        program, queue = code.build(device, None), cl.CommandQueue(device.context)
        words, buffers = [], []
        for parameter in signatures[tiles[0]].parameters:
            if isinstance(parameter, Address):
                words += [0, parameter.offset, *[0] * len(parameter.steps)]
                zeros = np.zeros(static([parameter.buffer.nbytes]), np.uint8)
                buffers.append(device.tensor(zeros))
            else:
                words.append(parameter)
        oversized = code.oversized(device, program)
        for tile, signature in signatures.items():
            if signature.symbol not in oversized:
                function = new_kernel(program, signature.symbol)
                arguments = [pack(f"{len(words) + 1}q", *words, 0), *(x.buffer for x in buffers)]
                arguments += [bytes(16)] * code.interfaces[signature.symbol].takes_turns
                for number, argument in enumerate(arguments):
                    function.set_arg(number, argument)
                times[tile] = _seconds(
                    queue, function, static([signature.kernel.items]), tile.threads
                )
        return times


def _seconds(
    queue: cl.CommandQueue, function: cl.Kernel, grid: tuple[int, ...], threads: int
) -> float:
    def average(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            cl.enqueue_nd_range_kernel(queue, function, grid, (threads,))
        queue.finish()
        return (perf_counter() - start) / count

    average(1)  # a driver may finish compiling only now
    count = max(int(SECONDS_PER_ROUND / average(2)), 1)
    return min(average(count) for _ in range(ROUNDS))


def _stand_in(kernel: Product, size: ProductSize) -> Product:
    """With a plain store, and with dense operands in place of those whose sizes are dynamic."""
    batches, rows, columns, depth, _ = size
    result = fresh_view(Encoding(kernel.dtype), (batches, rows, columns)).access
    left, right = [
        operand
        if _is_fixed(operand) and isinstance(product(lines) * kernel.depth, int)
        else matrix(fresh_view(Encoding(operand.access.dtype), (batches, count, depth)), 1)
        for operand, lines, count in (
            (kernel.left, (*kernel.batches, *kernel.rows), rows),
            (kernel.right, (*kernel.batches, kernel.columns), columns),
        )
    ]
    sizes = (batches,), (rows,), columns, depth
    return Product(*sizes, left, right, None, kernel.dtype, plain_store(result), kernel.tile, 1)


def _is_fixed(item: object) -> bool:
    """Whether no dynamic dimension is anywhere in a description."""
    if is_dataclass(item):
        item = tuple(vars(item).values())
    return all(map(_is_fixed, item)) if isinstance(item, tuple) else not isinstance(item, Expr)
