"""Finds runs of kernels whose results are too large to pass through memory, and joins them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from nnweave import ops
from nnweave.compiler import CACHE_LINE, Access, Encoding, Local, View
from nnweave.compiler.kernels import Kernel
from nnweave.compiler.lowering import Context, Group
from nnweave.compiler.rules import SumPool2D, is_depthwise
from nnweave.ir import MAX_EXTENT, Value, float32, product
from nnweave_cpu.isa import Isa
from nnweave_cpu.kernels.gemm import Gemm
from nnweave_cpu.kernels.pipeline import ImagePipeline, Link
from nnweave_cpu.kernels.window import Window
from nnweave_cpu.lowering.gathered_sums import is_gathered_sum, lower_gathered_sum

MIN_WIDTH = 24
"""Shorter lines would waste a tile's rows."""
MAX_STAGES = 6
MAX_REACH = 8
"""The most rows that a ring holds."""

BAND = 2
"""Rows that a window computes together. More need rings that crowd the cache."""


def chains(c: Context, isa: Isa, groups: Sequence[Group]) -> Iterator[list[Group]]:
    """The groups in order: alone, or with those that they form a pipeline with."""
    start = 0
    while start < len(groups):
        ahead = groups[start : start + MAX_STAGES + 1]
        chain = ahead[: 2 if is_gathered_sum(ahead) else _count_image_stages(c, isa, ahead)]
        yield list(chain)
        start += len(chain)


def _stage(c: Context, group: Group) -> Kernel:
    kernel = c.operators.lower(c, group)
    assert kernel
    return kernel


def lower_chain(c: Context, chain: list[Group], isa: Isa) -> Kernel:
    """One kernel for several groups. In a pipeline, each becomes a stage."""
    if is_gathered_sum(chain):
        return lower_gathered_sum(c, chain, isa)
    bands = tuple(map(_band, chain, [*chain[1:], None]))
    links = [_ring(c, isa, chain, bands, number) for number in range(len(chain) - 1)]
    lowered = [_by_lines(_stage(c, group)) for group in chain]
    stages = tuple(map(_on_rings, lowered, [None, *links], [*links, None]))
    heights = tuple(group.head.output.shape[1] for group in chain)
    return ImagePipeline(stages, tuple(links), heights, bands)


def _band(group: Group, reader: Group | None) -> int:
    """Several rows together, for a window that reads its pixels again in the next row."""
    op = group.head.op_as(ops.Windowed)
    is_window = not isinstance(op, ops.Conv2D) or is_depthwise(group.head)
    fits = 1 < _reach(group) <= MAX_REACH + 1 - BAND and not (reader and _reach(reader) > 1)
    return BAND if is_window and op.strides[0] == 1 and fits else 1


def _ring(c: Context, isa: Isa, chain: list[Group], bands: Sequence[int], number: int) -> Link:
    """Room for the latest rows of one stage's result: a power of two of them."""
    writer, reader = chain[number : number + 2]
    (value,) = writer.results
    as_floats = value.quant and isa.roomy and is_depthwise(reader.head)
    encoding = Encoding(float32) if as_floats else c.buffers.encoding(value)
    # A spare cache line keeps the rows out of each other's cache sets.
    line_bytes = product(value.shape[2:]) * encoding.dtype.itemsize + CACHE_LINE
    in_use = max(bands[number], bands[number + 1] - 1 + _reach(reader))
    lines = 1 << (in_use - 1).bit_length()
    return Link(_keep_local(c, number, value, encoding), line_bytes, lines)


def _on_rings(stage: Kernel, source: Link | None, target: Link | None) -> Kernel:
    """Only a window goes from row to row by itself. Others are given each row's place."""
    if not isinstance(stage, Window):
        return stage

    def by_rows(access: Access, link: Link) -> Access:
        row_stride = link.line_bytes // access.dtype.itemsize
        return access.with_strides((0, row_stride, *access.strides[2:]))

    if source:
        stage = replace(stage, image=by_rows(stage.image, source), ring=source.lines)
    if target:
        accesses = (step.access for step in stage.epilogue.steps if step.access)
        moved = (by_rows(x, target) if x.address == target.place else x for x in accesses)
        stage = replace(stage, epilogue=stage.epilogue.with_strides([x.strides for x in moved]))
    return stage


def _keep_local(c: Context, number: int, value: Value, encoding: Encoding) -> Local:
    """Put a value in thread-local memory, where only its last two axes tell places apart."""
    place = Local(number)
    strides = (*[0] * (value.rank - 2), value.shape[-1], 1)
    c.buffers.homes[value] = View(place, encoding, value.shape, strides)
    return place


def _by_lines(kernel: Kernel) -> Kernel:
    """Make a product's items whole lines, which a pipeline can ask for one by one."""
    if not isinstance(kernel, Gemm):
        return kernel
    tiling = replace(kernel.tiling, chunk=MAX_EXTENT, by_panel=False, prefetch=0)
    return replace(kernel, tiling=tiling)


def _feeds(c: Context, isa: Isa, writer: Group, reader: Group) -> bool:
    """Whether all that one group makes is a large first operand of the other's head."""
    value, *others = writer.results
    return (
        not others
        and value.only_user is reader.head
        and value not in reader.head.inputs[1:]
        and value not in c.buffers.homes
        and c.estimate(value.type.size) * c.buffers.encoding(value).dtype.itemsize
        > isa.core.far_bytes
    )


def _count_image_stages(c: Context, isa: Isa, groups: Sequence[Group]) -> int:
    """How many of the first groups can pass rows of an image on to each other."""
    count = 1
    for writer, reader in pairwise(groups):
        by_lines = _works_by_line(c, writer) and _works_by_line(c, reader)
        if not (by_lines and _reach(reader) and _feeds(c, isa, writer, reader)):
            break
        count += 1
        if count > MAX_STAGES or sum(map(_weight_bytes, groups[:count])) > isa.core.far_bytes:
            # It must be cut somewhere, so let the last of the smallest tensors go through memory.
            cuts = range(count - 1, 0, -1)
            return min(cuts, key=lambda cut: c.estimate(groups[cut - 1].head.output.type.size))
    return count


def _works_by_line(c: Context, group: Group) -> bool:
    node, op = group.head, group.head.op
    if isinstance(op, ops.Conv2D):
        if node.inputs[1].data is None or not (op.groups == 1 or is_depthwise(node)):
            return False
    elif not isinstance(op, ops.MaxPool2D | SumPool2D):
        return False
    _, height, width, _ = node.output.shape
    return c.estimate(width) >= MIN_WIDTH and c.estimate(height) > 1


def _reach(group: Group) -> int:
    """How many rows of its input one row needs, or 0 if they cannot come from a ring."""
    node, op = group.head, group.head.op_as(ops.Windowed)
    if isinstance(op, ops.MaxPool2D | SumPool2D):
        height, _ = op.window
    else:
        _, height, width, _ = node.inputs[1].type.static_shape
        if not is_depthwise(node):
            return 1 if (height, width) == op.strides == (1, 1) else 0
    reach = (height - 1) * op.dilations[0] + 1
    return reach if reach <= MAX_REACH else 0


def _weight_bytes(group: Group) -> int:
    return sum(value.data.nbytes for value in group.head.inputs if value.data is not None)
