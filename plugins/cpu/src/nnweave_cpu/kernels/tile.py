"""The register tile at the heart of every matrix product and dense convolution."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import TypeAlias

from nnweave.compiler import CACHE_LINE, Walk
from nnweave.compiler.dsl import Index, Pointer, Register, Variable, numeric
from nnweave.ir import Dim, ceil_div, int32, int64, product
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives

Sums: TypeAlias = list[list[Register]]
"""A tile of results, by row and then by vector."""

CHAINS = 8
"""Independent sums that keep two multiply-add units with a latency of four busy."""
MAX_UNROLL = 4
LONG_STEP = 16
"""So many multiplies hide a loop's own instructions, and unrolling only makes more to compile."""
SHORT_RUN = 8
"""An inner loop of so few steps is unrolled all the same, as starting and ending it is slow."""
_GAP_BITS = -(2**31)


@dataclass(frozen=True)
class Reduction:
    """The loops of a sum, outermost first. One step takes `dot.group` activations."""

    dot: Dot
    loops: tuple[Walk, ...]
    """Over the activations."""
    weight_step: Dim
    """The distance in the weights from one step to the next."""
    skips_gaps: bool = False
    """Whether a weight of -0.0 adds nothing even for an activation that is not finite."""
    shares_last: bool = False
    """Whether each odd row's last vector also has the sums of the row before, in its low half."""

    @property
    def steps(self) -> Dim:
        return product(loop.extent for loop in self.loops)


@dataclass(frozen=True)
class Prefetch:
    """Memory to ask for while a tile runs: `step` bytes further for each step of the sum."""

    start: Pointer
    step: int

    def ask(self, done: Index, steps: int) -> None:
        for ahead in range(0, steps * self.step, CACHE_LINE):
            primitives.prefetch(self.start + done * self.step + ahead)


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
    if dot.rows == 2:
        initial = _paired(initial)
        counts = [2] * len(initial)  # such weights are always packed, so whole vectors are there
    height, width = ceil_div(len(rows), dot.rows), len(counts)
    if reduction.shares_last:
        initial = [*initial[:-1], _twice(initial[-1], 0)]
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
        factors = _factors(k, reduction, [row + offset for row in rows], unroll)
        for step in range(unroll):
            step_weights = k.advance(weights, step, reduction.weight_step)
            _accumulate(k, reduction, tiles[step % copies], factors, step, step_weights, counts)
    if repeats:
        _repeat_steps(k, reduction, tiles[0], rows, repeats, counts)

    def total(row: int, vector: int) -> Register:
        return reduce(Register.__add__, (tile[row][vector].value for tile in tiles))

    sums = [[total(r, v) for v in range(width)] for r in range(height)]
    if reduction.shares_last:
        sums = [
            [*row[:-1], _twice(sums[min(r | 1, height - 1)][-1], r % 2)]
            for r, row in enumerate(sums)
        ]
    return _unpaired(sums)[: len(rows)] if dot.rows == 2 else sums


def _twice(x: Register, half: int) -> Register:
    size = x.lanes // 2
    return x.shuffle([*range(half * size, (half + 1) * size)] * 2)


def _blended(low: Register, high: Register) -> Register:
    half = low.lanes // 2
    return low.shuffle([*range(half), *range(3 * half, 4 * half)], high)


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
        factors = _factors(k, reduction, [row + offset for row in rows], steps=1)
        weights = k.advance(repeats.weights, done.value, reduction.weight_step)
        _accumulate(k, reduction, sums, factors, step=0, weights=weights, counts=counts)
        done.value += 1


class _Factors:
    """One row's activations for some steps, each spread over a vector when it is asked for."""

    def __init__(self, k: Writer, reduction: Reduction, row: Pointer, steps: int) -> None:
        self._k, self._row, self._dot = k, row, reduction.dot
        self._lanes, self._stride = reduction.dot.lanes(k.isa), reduction.loops[-1].stride
        # A group of narrow numbers travels as one wide one.
        self._unit = self._dot.activation if self._dot.group == 1 else self._dot.accumulator
        together = k.isa.by_lane and steps > 1 and self._stride == self._dot.group
        self._loaded = row.view(self._unit).load(steps) if together else None

    def __getitem__(self, step: int) -> Register:
        if self._loaded is not None:
            spread = self._loaded.shuffle([step] * self._lanes)
        else:
            at = self._k.advance(self._row, step, self._stride)
            spread = at.view(self._unit).load().splat(self._lanes)
        return spread.view(self._dot.activation)


class _PairedFactors:
    """Two rows' activations, which share a vector at each step."""

    def __init__(self, k: Writer, reduction: Reduction, rows: Sequence[Pointer]) -> None:
        self._k, self._rows, self._dot = k, rows, reduction.dot
        self._stride = reduction.loops[-1].stride

    def __getitem__(self, step: int) -> Register:
        k = self._k
        halves = [k.advance(row, step, self._stride).view(int64).load() for row in self._rows]
        return k.vector(halves, lanes=2).view(self._dot.activation)


def _factors(
    k: Writer, reduction: Reduction, rows: Sequence[Pointer], steps: int
) -> Sequence[_Factors | _PairedFactors]:
    if reduction.dot.rows == 2:
        return [_PairedFactors(k, reduction, rows[r : r + 2]) for r in range(0, len(rows), 2)]
    return [_Factors(k, reduction, row, steps) for row in rows]


def _multiply_crossed(
    k: Writer,
    reduction: Reduction,
    rows: Sequence[Pointer],
    weights: Pointer,
    initial: Sequence[Register],
    prefetch: Prefetch | None,
) -> Sums:
    """A turn takes a step from each third of the sum, and the first two share a multiply.

    That also adds the product of their activations, and that of their weights.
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
        factors = _factors(k, reduction, [row + turn * dot.group for row in rows], steps=1)
        held = [
            [(at(first, step) + v * width).load(width) for step in (0, third)]
            for v in range(len(initial))
        ]
        for row, totals in zip(factors, sums, strict=True):
            a, b = row[0], row[third]
            for total, (u, v) in zip(totals, held, strict=True):
                x, y = a + v, b + u
                total.value = primitives.in_order(primitives.dot(total.value, x, y, False), x, y)
        _accumulate(k, reduction, sums, factors, 2 * third, at(first, 2 * third), counts)
    if steps % 3:
        with k.loop(steps, start=3 * third) as step:
            factors = _factors(k, reduction, [row + step * dot.group for row in rows], steps=1)
            _accumulate(k, reduction, sums, factors, 0, at(weights, step), counts)
    return [[total.value for total in row] for row in sums]


def _accumulate(
    k: Writer,
    reduction: Reduction,
    sums: list[list[Variable]],
    factors: Sequence[_Factors | _PairedFactors],
    step: int,
    weights: Pointer,
    counts: Sequence[Index],
) -> None:
    """One step. The shorter side of the tile stays in registers while the longer streams by."""
    dot = reduction.dot
    width = dot.lanes(k.isa) * dot.group // dot.rows

    def weight(v: int) -> Register:
        return (weights + v * width).load(width, counts[v] * dot.group).astype(dot.weight)

    def add(r: int, v: int, x: Register, w: Register) -> None:
        total = sums[r][v]
        if reduction.skips_gaps:
            x = k.select(w.view(int32).equals(_GAP_BITS), 0, x)
        if dot.rows == 2:
            total.value = primitives.matrix_dot(total.value, x, w)
        else:
            total.value = primitives.in_order(primitives.dot(total.value, x, w, dot.saturates))

    if len(counts) <= len(factors) or reduction.shares_last:
        held = [weight(v) for v in range(len(counts))]
        shared = _twice(held.pop(), 0) if reduction.shares_last else None
        waiting = None
        for r, row in enumerate(factors):
            x = row[step]
            for v, w in enumerate(held):
                add(r, v, x, w)
            if shared is not None and (r % 2 or r == len(factors) - 1):
                add(r, -1, x if waiting is None else _blended(waiting, x), shared)
            waiting = None if r % 2 else x
    else:
        held = [row[step] for row in factors]
        for v in range(len(counts)):
            w = weight(v)
            for r, x in enumerate(held):
                add(r, v, x, w)
