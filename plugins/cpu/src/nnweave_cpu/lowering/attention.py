"""Lowers attention: one kernel for few queries, and one for many."""

from dataclasses import replace
from functools import partial

from nnweave.compiler import Encoding, View, fresh_view, round_up
from nnweave.compiler.kernels import Number
from nnweave.compiler.lowering import (
    Group,
    attention_operands,
)
from nnweave.compiler.rules import FusedAttention
from nnweave.ir import Dim, Shape, Value, ceil_div, float32, if_negative, maximum, minimum, product
from nnweave_cpu.isa import CROSSED_FLOATS, CROSSED_PAIRS, Dot, Isa
from nnweave_cpu.kernels.attention import MIN_PART, Attend
from nnweave_cpu.kernels.attention_blocks import FLOATS, Tiling
from nnweave_cpu.kernels.attention_rows import MergeParts, Operands, Split, Tally
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.rounding import pair_dot

# Rows of an item, and keys of a block. Tuned on Zen 5 with heads of 32 to 128.
MIN_BAND, MAX_BAND = 48, 384
MIN_BLOCK, MAX_BLOCK = 64, 256
STREAMED_BYTES = 8 << 10
"""The bytes of keys in a block that is read in place. Larger blocks stream slower on Zen 5."""
FEW_ROWS = 12
"""The number of rows from which packing the keys pays."""
MIN_ROUNDED = 64
"""The rows and keys from which int16 pays for heads of this width. Narrower ones need more."""
MIN_CROSSED = 128
"""The rows and keys from which crossing pays, for heads at least `MIN_ROUNDED` wide."""
ROUNDED_WIDTHS = range(16, 257, 2)
WANTED_ITEMS = 16
"""For few rows, the keys are divided until there are this many, for the threads to share."""


def lower_attention(c: CpuContext, group: Group) -> None:
    op, of = group.head.op_as(FusedAttention), _operands(c, group)
    # Without earlier keys, few queries are too little work for a kernel of their own.
    has_few = of.keys != of.queries or isinstance(of.keys, int)
    most_queries = max(FEW_ROWS // c.estimate(of.share), 1)
    is_few = if_negative(most_queries - of.queries, 0, 1) if has_few else 0
    if is_few != 0:
        _launch_for_few_rows(c, of, is_few)
    if is_few != 1:
        tiling = _packed_tiling(c, of, *_scaled_dots(c, of))
        by_query = any(strides[-2] != 0 for strides in of.scores.strides)
        skips_masked = op.is_monotone and by_query and c.estimate(of.keys) >= MAX_BLOCK // 2
        tally, bands = _tally(of, tiling), _count_bands(c, of, tiling)
        c.launch(Attend(of, tiling, tally, bands, None, skips_masked, 1 - is_few))


def _operands(c: CpuContext, group: Group) -> Operands:
    op = group.head.op_as(FusedAttention)
    return Operands(
        **vars(attention_operands(c, group, partial(_by_lines, c))),
        scale=Number(op.scale, float32),
        beta=op.beta,
        before=op.before,
        after=op.after,
        if_undefined=op.if_undefined,
    )


def _by_lines(c: CpuContext, x: Value, shape: Shape) -> View:
    """A view whose matrices are dense along one of their axes."""
    view = c.view_of(x)
    if 1 not in (*view.strides[-2:], x.shape[-1]):
        view = c.dense_copy(x, view, view.encoding)
    view = view.broadcast(shape)
    down, across = view.strides[-2:]
    if x.shape[-1] == 1:
        across = 1
    elif x.shape[-2] == 1 and across != 1:
        down = 1
    return replace(view, strides=(*view.strides[:-2], down, across))


def _tally(of: Operands, tiling: Tiling) -> Tally:
    return Tally(round_up(of.value_width, tiling.value_panel), tiling.lanes)


def _scaled_dots(c: CpuContext, of: Operands) -> tuple[Dot | None, Dot | None]:
    """`Tiling.pairs` and `Tiling.scoring`, where scaling the operands pays."""
    widths = of.width, of.value_width
    if not all(isinstance(n, int) and n in ROUNDED_WIDTHS for n in widths):
        return None, None
    reuse = min(map(c.estimate, (of.rows, of.keys)))
    pays = reuse >= MIN_ROUNDED and reuse * c.estimate(sum(widths)) >= 2 * MIN_ROUNDED**2
    pairs = pair_dot(c) if pays else None
    crosses = c.target.isa.core.has_spare_adders and reuse >= MIN_CROSSED
    if not crosses or c.estimate(of.width) < MIN_ROUNDED:
        return pairs, pairs
    if pairs:
        return pairs, pairs if pairs.temporaries else CROSSED_PAIRS
    return None, CROSSED_FLOATS if c.winograd else None


def _packed_tiling(
    c: CpuContext, of: Operands, pairs: Dot | None = None, scoring: Dot | None = None
) -> Tiling:
    isa, crosses = c.target.isa, scoring is not None and scoring.crosses
    widest = 4 if isa.registers >= 32 and not crosses else 2
    value_vectors = _least_padded(ceil_div(c.estimate(of.value_width), isa.lanes), widest)
    key_vectors = widest if c.estimate(of.keys) > 8 * isa.lanes else 2
    height = _tallest(isa, max(key_vectors, value_vectors), 8, scoring or FLOATS)
    # The band's queries and tallies, and the packed block, should each stay in the second cache.
    lines = isa.core.far_bytes // (c.estimate(of.width + of.value_width) * float32.itemsize)
    band = max(min(lines, MAX_BAND), MIN_BLOCK) // height * height
    block = max(min(lines, MAX_BLOCK) // MIN_BLOCK, 1) * MIN_BLOCK
    return Tiling(isa.lanes, height, key_vectors, value_vectors, band, block, True, pairs, scoring)


def _count_bands(c: CpuContext, of: Operands, tiling: Tiling) -> Dim:
    """Each band packs all blocks anew if there are several, so have only what the threads need."""
    wanted = ceil_div(WANTED_ITEMS // 2, c.estimate(product(of.matrices)))
    return maximum(ceil_div(of.rows, tiling.band), minimum(of.rows // MIN_BAND, wanted))


def _least_padded(vectors: int, widest: int) -> int:
    """The width of the tiles that cover so many vectors fastest. Narrow ones load more."""
    return min(range(1, widest + 1), key=lambda width: ceil_div(vectors, width) * (width + 0.5))


def _tallest(isa: Isa, vectors: int, most: int, dot: Dot = FLOATS) -> int:
    return max(height for height in range(1, most + 1) if isa.fits(dot, height, vectors))


def _launch_for_few_rows(c: CpuContext, of: Operands, is_chosen: Dim) -> None:
    isa, tiling = c.target.isa, _packed_tiling(c, of)
    rows = of.rows if isinstance(of.rows, int) else c.estimate(of.share)
    height = max(ceil_div(rows, ceil_div(max(rows, 1), _tallest(isa, 4, 4))), 1)
    tiling = replace(tiling, height=height, band=round_up(max(rows, FEW_ROWS), height))
    is_dense = of.key.strides[-1] == of.value.strides[-1] == 1
    if is_dense and isinstance(of.width, int) and isinstance(of.value_width, int):
        vectors = min(ceil_div(of.value_width, isa.lanes), 4)
        is_small = of.width * of.key.dtype.itemsize * MIN_BLOCK <= STREAMED_BYTES
        block = MIN_BLOCK if is_small else MIN_BLOCK // 2
        keys = min(isa.lanes, 4)
        tiling = replace(tiling, key_vectors=keys, value_vectors=vectors, block=block, packs=False)
    tally, split = _tally(of, tiling), None
    most = ceil_div(WANTED_ITEMS, c.estimate(product(of.matrices)))
    if (parts := minimum(maximum(of.keys // MIN_PART, 1), most)) != 1:
        room = round_up(is_chosen * of.rows, height)
        shape = (*of.matrices, parts, room, tally.width + tally.extra)
        split = Split(parts, fresh_view(Encoding(float32), shape).access)
    c.launch(Attend(of, tiling, tally, ceil_div(of.rows, tiling.band), split, False, is_chosen))
    if split:
        c.launch(MergeParts(of, tally, split, is_chosen))
