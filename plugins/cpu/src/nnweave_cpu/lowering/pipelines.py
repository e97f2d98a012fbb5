"""Finds runs of kernels whose results are too large to pass through memory, and joins them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from nnweave import ops
from nnweave.ir import Value
from nnweave.ir.dims import MAX_EXTENT, product
from nnweave.ir.types import float32
from nnweave_cpu.kernels.gemm import Gemm
from nnweave_cpu.kernels.kernel import Kernel
from nnweave_cpu.kernels.pipeline import BandPipeline, ImagePipeline, Link
from nnweave_cpu.kernels.window import Window
from nnweave_cpu.lowering.context import Context
from nnweave_cpu.lowering.estimates import FAR_BYTES
from nnweave_cpu.lowering.fusion import Group
from nnweave_cpu.lowering.linear_rules import is_depthwise
from nnweave_cpu.lowering.private_ops import SumPool2D
from nnweave_cpu.runtime.memory import CACHE_LINE, round_up
from nnweave_cpu.views import Encoding, Local, View

Lower: TypeAlias = Callable[[Group], Kernel]

MIN_WIDTH = 24
"""Shorter lines would waste a tile's rows."""
MAX_STAGES = 6
BAND_ROWS = 48


def chains(c: Context, groups: Sequence[Group]) -> Iterator[list[Group]]:
    """The groups in order: alone, or with those that they form a pipeline with."""
    start = 0
    while start < len(groups):
        ahead = groups[start : start + MAX_STAGES + 1]
        count = 3 if _is_attention(c, ahead[:3]) else _image_stages(c, ahead)
        yield list(ahead[:count])
        start += count


def lower_chain(c: Context, chain: list[Group], lower: Lower) -> Kernel:
    passed = [group.results[0] for group in chain[:-1]]
    join = _by_bands if isinstance(chain[0].head.op, ops.MatMul) else _by_lines
    return join(c, chain, passed, lower)


def _by_bands(c: Context, chain: list[Group], passed: list[Value], lower: Lower) -> Kernel:
    places = [_keep_local(c, n, value, Encoding(float32)) for n, value in enumerate(passed)]
    kernels = [lower(group) for group in chain]
    tile = math.lcm(*(gemm.tiling.heights[0] for gemm in kernels if isinstance(gemm, Gemm)))
    *_, rows, columns = passed[0].shape
    band = round_up(BAND_ROWS, tile)
    return BandPipeline(
        tuple(_with_chunk(kernel, band) for kernel in kernels),
        tuple(Link(place, columns * float32.itemsize, band) for place in places),
        rows,
        tuple(not isinstance(kernel, Gemm) for kernel in kernels),
    )


def _by_lines(c: Context, chain: list[Group], passed: list[Value], lower: Lower) -> Kernel:
    links = []
    for n, (value, reader) in enumerate(zip(passed, chain[1:], strict=True)):
        as_floats = value.quant and c.target.isa.roomy and is_depthwise(reader.head)
        encoding = Encoding(float32) if as_floats else c.placement.encoding(value)
        # A spare cache line keeps the rows out of each other's cache sets.
        row = product(value.shape[2:]) * encoding.dtype.itemsize + CACHE_LINE
        lines = 1 << (_reach(reader) - 1).bit_length()
        links.append(Link(_keep_local(c, n, value, encoding), row, lines))
    kernels = [_with_chunk(lower(group), MAX_EXTENT) for group in chain]
    for n, link in enumerate(links, 1):
        if isinstance(window := kernels[n], Window):
            line = link.line_bytes // window.image.dtype.itemsize
            image = replace(window.image, strides=(0, line, *window.image.strides[2:]))
            kernels[n] = replace(window, image=image, ring=link.lines)
    heights = tuple(group.head.output.shape[1] for group in chain)
    return ImagePipeline(tuple(kernels), tuple(links), heights)


def _keep_local(c: Context, number: int, value: Value, encoding: Encoding) -> Local:
    """Put a value in thread-local memory, where only its last two axes tell places apart."""
    place, strides = Local(number), (*[0] * (value.rank - 2), value.shape[-1], 1)
    c.placement.homes[value] = View(place, encoding, value.shape, strides)
    return place


def _with_chunk(kernel: Kernel, rows: int) -> Kernel:
    if not isinstance(kernel, Gemm):
        return kernel
    return replace(kernel, tiling=replace(kernel.tiling, chunk=rows, by_panel=False, prefetch=0))


def _feeds(c: Context, writer: Group, reader: Group) -> bool:
    """Whether all that one group makes is a large first operand of the other's head."""
    value, *others = writer.results
    return (
        not others
        and value.only_user is reader.head
        and value not in reader.head.inputs[1:]
        and value not in c.placement.homes
        and c.estimate(value.type.size) * c.placement.encoding(value).dtype.itemsize > FAR_BYTES
    )


def _is_attention(c: Context, groups: Sequence[Group]) -> bool:
    if [type(group.head.op) for group in groups] != [ops.MatMul, ops.Softmax, ops.MatMul]:
        return False
    first, _, last = (group.head.output for group in groups)
    return (
        first.dtype == last.dtype == float32
        and first.shape[:-1] == last.shape[:-1]
        and c.estimate(first.shape[-2]) > BAND_ROWS
        and all(_feeds(c, *pair) for pair in pairwise(groups))
    )


def _image_stages(c: Context, groups: Sequence[Group]) -> int:
    count = 1
    for writer, reader in pairwise(groups):
        by_lines = all(_works_by_line(c, group) for group in (writer, reader))
        if not (by_lines and _reach(reader) and _feeds(c, writer, reader)):
            break
        count += 1
        if count > MAX_STAGES or sum(map(_weight_bytes, groups[:count])) > FAR_BYTES:
            # It must be cut somewhere, so let the smallest tensor go through memory.
            sizes = {n: c.estimate(groups[n - 1].head.output.type.size) for n in range(1, count)}
            return min(reversed(sizes), key=sizes.__getitem__)
    return count


def _works_by_line(c: Context, group: Group) -> bool:
    node, op = group.head, group.head.op
    if isinstance(op, ops.Conv2D):
        if node.inputs[1].data is None or not (op.groups == 1 or is_depthwise(node)):
            return False
    elif not isinstance(op, ops.MaxPool2D | SumPool2D):
        return False
    return c.estimate(node.output.shape[2]) >= MIN_WIDTH and c.estimate(node.output.shape[1]) > 1


def _reach(group: Group) -> int:
    """How many rows of its input one row needs, or 0 if they cannot come from a ring."""
    node, op = group.head, group.head.op
    assert isinstance(op, ops.Windowed)
    window = (
        op.window
        if isinstance(op, ops.MaxPool2D | SumPool2D)
        else node.inputs[1].type.static_shape[1:3]
    )
    if isinstance(op, ops.Conv2D) and not is_depthwise(node):
        return int(window == op.strides == (1, 1))
    reach = (window[0] - 1) * op.dilations[0] + 1
    return reach if reach <= 8 else 0


def _weight_bytes(group: Group) -> int:
    return sum(value.data.nbytes for value in group.head.inputs if value.data is not None)
