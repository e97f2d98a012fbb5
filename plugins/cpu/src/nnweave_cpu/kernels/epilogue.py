"""Running an epilogue on a register tile, whose rows and vectors are the last two axes."""

from collections.abc import Sequence

from nnweave.compiler.dsl import Index
from nnweave.compiler.kernels import FusedExpression, Scope
from nnweave_cpu.kernels.tile import Sums
from nnweave_cpu.kernels.writer import Writer

MAX_UNROLLED_COST = 16


def is_long(expression: FusedExpression) -> bool:
    """Whether to loop over a tile's rows rather than write the expression out for each."""
    return expression.cost > MAX_UNROLLED_COST


def finish_tile(k: Writer, corner: Scope, sums: Sums, counts: Sequence[Index]) -> None:
    """`counts` are the lanes in use, for each vector of a row."""
    if is_long(corner.expression):
        finish_rows(k, corner, sums, counts, len(sums))
        return
    lanes = sums[0][0].lanes
    for v, count in enumerate(counts):
        columns = corner.at(corner.last_axis, v * lanes, count)
        for r, row in enumerate(sums):
            columns.at(corner.last_axis - 1, r).finish(row[v])


def finish_rows(k: Writer, corner: Scope, sums: Sums, counts: Sequence[Index], rows: Index) -> None:
    """Finish the tile's first `rows`, in a loop over a copy on the stack."""
    lanes = sums[0][0].lanes
    width, together = len(counts) * lanes, corner.lanes // lanes
    spilled = k.stack_array(sums[0][0].dtype, len(sums) * width)
    for r, row in enumerate(sums):
        for v, total in enumerate(row):
            (spilled + (r * width + v * lanes)).store(total)
    with k.loop(rows) as index:
        line = corner.at(corner.last_axis - 1, index)
        for v in range(0, len(counts), together):
            taken = counts[v : v + together]
            totals = (spilled + index * width + v * lanes).load(corner.lanes, len(taken) * lanes)
            line.at(corner.last_axis, v * lanes, sum(taken)).finish(totals)
