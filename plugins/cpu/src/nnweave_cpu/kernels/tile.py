"""The register tile at the heart of every matrix product and dense convolution."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import TypeAlias

from nnweave.compiler import CACHE_LINE
from nnweave.compiler.dsl import Index, Pointer, Register, Variable, numeric
from nnweave.ir import ceil_div, float16, float32, int64
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.tile_step import Reduction, accumulate, doubled_half, factors_of
from nnweave_cpu.kernels.writer import Writer, lanes_in_use
from nnweave_cpu.llvm import primitives

Sums: TypeAlias = list[list[Register]]
"""A tile of results, by row and then by vector."""

CHAINS = 8
"""Independent sums that keep two multiply-add units with a latency of four busy."""
MAX_UNROLL = 4
LONG_STEP = 16
"""The multiplies in a step that hide a loop's overhead, so that it needs no unrolling."""
SHORT_RUN = 8
"""An inner loop of so few steps is unrolled all the same, as starting and ending it is slow."""
HALF_STEPS = 32
"""A float16 sum of so many products is off by about 1e-3 of its size."""


@dataclass(frozen=True)
class Prefetch:
    """Memory to ask for while a tile runs: `step` bytes further for each step of the sum."""

    start: Pointer
    step: int
    actual_step: Index | None = None
    """A shorter step to use in its place, which is known only at run time."""

    def ask(self, done: Index, steps: int) -> None:
        line = self.start + done * (self.step if self.actual_step is None else self.actual_step)
        for ahead in range(0, steps * self.step, CACHE_LINE):
            primitives.prefetch(line + ahead)


@dataclass(frozen=True)
class Repeats:
    """Steps to take again with more weights. `positions` ends in -1."""

    positions: Pointer
    weights: Pointer


def multiply(
    k: Writer,
    reduction: Reduction,
    rows: Sequence[Pointer],
    weights: Pointer,
    counts: Sequence[Index],
    initial: Sequence[Register],
    unroll: int = MAX_UNROLL,
    prefetch: Prefetch | None = None,
    repeats: Repeats | None = None,
) -> Sums:
    """For each row of activations, `initial` plus its products with some vectors of weights.

    `counts` has the lanes to load for each vector. `unroll` is the most steps to take in one turn
    of the loop, unless a small tile needs more to keep the core busy.
    """
    dot = reduction.dot
    if dot.crosses:
        return _multiply_crossed(k, reduction, rows, weights, initial, prefetch)
    if dot.weight == float16:
        return _multiply_halves(k, reduction, rows, weights, initial, prefetch)
    if dot.rows == 2:
        initial = _paired(initial)
        counts = [2] * len(initial)  # such weights are always packed, so whole vectors are there
    height, width = ceil_div(len(rows), dot.rows), len(counts)
    if reduction.shares_last:
        initial = [*initial[:-1], doubled_half(initial[-1], 0)]
    run = reduction.loops[-1].extent
    is_short = isinstance(run, int) and run <= SHORT_RUN
    if height * width >= LONG_STEP and not (k.isa.by_lane or is_short):
        unroll = 1
    unroll, copies = _unrolling(reduction, height * width, unroll)

    def start_tile(values: Sequence[Register]) -> list[list[Variable]]:
        return [[k.variable(value) for value in values] for _ in range(height)]

    zeros = [value.like(0) for value in initial]
    tiles = [start_tile(initial), *(start_tile(zeros) for _ in range(copies - 1))]
    with _each_turn(k, reduction, unroll) as (done, offset):
        if prefetch:
            prefetch.ask(done, unroll)
        weights = k.advance(weights, done, reduction.weight_step)
        factors = factors_of(k, reduction, [row + offset for row in rows], unroll)
        for step in range(unroll):
            step_weights = k.advance(weights, step, reduction.weight_step)
            accumulate(k, reduction, tiles[step % copies], factors, step, step_weights, counts)
    if repeats:
        _repeat_steps(k, reduction, tiles[0], rows, repeats, counts)

    def total(row: int, vector: int) -> Register:
        return reduce(Register.__add__, (tile[row][vector].value for tile in tiles))

    sums = [[total(r, v) for v in range(width)] for r in range(height)]
    if reduction.shares_last:
        sums = [
            [*row[:-1], doubled_half(sums[min(r | 1, height - 1)][-1], r % 2)]
            for r, row in enumerate(sums)
        ]
    return _unpaired(sums)[: len(rows)] if dot.rows == 2 else sums


def without_gaps(
    k: Writer,
    sums: Sums,
    reduction: Reduction,
    rows: Sequence[Pointer],
    weights: Pointer,
    initial: Sequence[Register],
) -> Sums:
    """`sums` from `multiply`, with each NaN computed again, since a gap may have caused it."""
    kept = [[k.variable(total) for total in row] for row in sums]
    with k.when(numeric.any_lane(reduce(Register.__add__, chain(*sums)).is_nan())):
        counts, careful = [value.lanes for value in initial], replace(reduction, skips_gaps=True)
        again = multiply(k, careful, rows, weights, counts, initial, unroll=1)
        for total, other in zip(chain(*kept), chain(*again), strict=True):
            total.value = k.select(total.value.is_nan(), other, total.value)
    return [[total.value for total in row] for row in kept]


def _unrolling(reduction: Reduction, registers: int, most: int) -> tuple[int, int]:
    """The steps in one turn of the loop, and the copies of the tile that they take turns on.

    A tile of few registers would wait for each multiply-add to end before it starts the next.
    """
    dot, steps = reduction.dot, reduction.loops[-1].extent
    if not isinstance(steps, int):
        return 1, 1
    waits_for_product = dot.accumulator.kind == "f" or not dot.temporaries
    copies = max(CHAINS // registers, 1) if waits_for_product else 1
    most = max(most, min(copies, MAX_UNROLL))
    unroll = max(n for n in range(1, most + 1) if steps % n == 0)
    return unroll, min(copies, unroll)


@contextmanager
def _each_turn(k: Writer, reduction: Reduction, unroll: int) -> Iterator[tuple[Index, Index]]:
    """The sum's nested loops. Gives the steps done so far, and the offset in the activations."""
    done: Index = 0
    offset: Index = 0
    with ExitStack() as loops:
        for depth, loop in enumerate(reduction.loops, 1):
            step = unroll if depth == len(reduction.loops) else 1
            index = loops.enter_context(k.loop(k.size(loop.extent), step=step))
            done = done * k.size(loop.extent) + index
            offset += index * k.size(loop.stride)
        yield done, offset


def _paired(row: Sequence[Register]) -> list[Register]:
    """Each vector of four as two 2 x 2 matrices, whose rows are alike."""
    return [vector.shuffle(picks) for vector in row for picks in ([0, 1, 0, 1], [2, 3, 2, 3])]


def _unpaired(matrices: Sums) -> Sums:
    """Each two 2 x 2 matrices, side by side, as two rows of four."""
    return [
        [left.shuffle(row, right) for left, right in zip(pair[::2], pair[1::2], strict=True)]
        for pair in matrices
        for row in ([0, 1, 4, 5], [2, 3, 6, 7])
    ]


def _repeat_steps(
    k: Writer,
    reduction: Reduction,
    sums: list[list[Variable]],
    rows: Sequence[Pointer],
    repeats: Repeats,
    counts: Sequence[Index],
) -> None:
    extents = [k.size(loop.extent) for loop in reduction.loops]
    strides = [k.size(loop.stride) for loop in reduction.loops]
    done = k.variable(0)
    with k.loop_while(lambda: repeats.positions[done.value] >= 0):
        position = k.position(repeats.positions[done.value].astype(int64), extents)
        offset = sum(index * stride for index, stride in zip(position, strides, strict=True))
        factors = factors_of(k, reduction, [row + offset for row in rows], steps=1)
        weights = k.advance(repeats.weights, done.value, reduction.weight_step)
        accumulate(k, reduction, sums, factors, step=0, weights=weights, counts=counts)
        done.value += 1


def crossed_place(step: Register, steps: int) -> Register:
    """Where a step's weights lie: all turns' first steps, then second, third, and the rest."""
    turns = steps // 3
    return step.k.select(step < 3 * turns, step % 3 * turns + step // 3, step)


def _multiply_crossed(
    k: Writer,
    reduction: Reduction,
    rows: Sequence[Pointer],
    weights: Pointer,
    initial: Sequence[Register],
    prefetch: Prefetch | None,
) -> Sums:
    """A turn takes three steps, and the first two share a multiply.

    That also adds the product of their activations, and that of their weights. The weights lie as
    `crossed_place` says, since the core fetches three streams faster than one.
    """
    dot, steps, lanes = reduction.dot, reduction.steps, initial[0].lanes
    assert isinstance(steps, int)
    third, width, counts = steps // 3, lanes * dot.group, [lanes] * len(initial)
    sums = [[k.variable(value) for value in initial] for _ in rows]

    def at(first: Pointer, step: Index) -> Pointer:
        return k.advance(first, step, reduction.weight_step)

    with k.loop(third) as turn:
        if prefetch:
            prefetch.ask(3 * turn, 3)
        first = at(weights, turn)
        factors = factors_of(k, reduction, [row + turn * (3 * dot.group) for row in rows], steps=1)
        held = [
            [(at(first, step) + v * width).load(width) for step in (0, third)]
            for v in range(len(initial))
        ]
        for row, totals in zip(factors, sums, strict=True):
            a, b = row[0], row[1]
            for total, (u, v) in zip(totals, held, strict=True):
                x, y = a + v, b + u
                total.value = primitives.in_order(primitives.dot(total.value, x, y, False), x, y)
        accumulate(k, reduction, sums, factors, 2, at(first, 2 * third), counts)
    if steps % 3:
        with k.loop(steps, start=3 * third) as step:
            factors = factors_of(k, reduction, [row + step * dot.group for row in rows], steps=1)
            accumulate(k, reduction, sums, factors, 0, at(weights, step), counts)
    return [[total.value for total in row] for row in sums]


def _multiply_halves(
    k: Writer,
    reduction: Reduction,
    rows: Sequence[Pointer],
    weights: Pointer,
    initial: Sequence[Register],
    prefetch: Prefetch | None,
) -> Sums:
    """A float16 sum loses digits with each term, so it soon joins one in float32, on the stack."""
    lanes = initial[0].lanes
    width, counts = len(initial) * lanes, lanes_in_use(len(initial) * lanes, 2 * lanes)
    totals = k.stack_array(float32, len(rows) * width)
    places = [[totals + (r * width + n) for n in range(0, width, lanes)] for r in range(len(rows))]
    for row in places:
        for place, value in zip(row, initial, strict=True):
            place.store(value)
    for start, run in k.strips(k.size(reduction.steps), HALF_STEPS):
        sums = [[k.variable(k.constant(0, float16, 2 * lanes)) for _ in counts] for _ in rows]
        for offset, steps in k.strips(run, MAX_UNROLL):
            assert isinstance(steps, int)
            done = start + offset
            if prefetch:
                prefetch.ask(done, steps)
            first = k.advance(weights, done, reduction.weight_step)
            factors = [(row + done).load(steps) for row in rows]
            for step in range(steps):
                line = k.advance(first, step, reduction.weight_step)
                for v, count in enumerate(counts):
                    w = (line + v * 2 * lanes).load(2 * lanes, count)
                    for x, partial in zip(factors, sums, strict=True):
                        spread = x.shuffle([step] * (2 * lanes))
                        partial[v].value = numeric.muladd(w, spread, partial[v].value)
        for row, partial in zip(places, sums, strict=True):
            for v, place in enumerate(row):
                half = partial[v // 2].value.shuffle(range(v % 2 * lanes, (v % 2 + 1) * lanes))
                place.store(place.load(lanes) + half.astype(float32))
    return [[place.load(lanes) for place in row] for row in places]
