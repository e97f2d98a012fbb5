"""The register tile at the heart of every matrix product and dense convolution."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from nnweave.ir import Dim
from nnweave.ir.dims import ceil_div
from nnweave.ir.types import int64
from nnweave_cpu.dsl import Index, Pointer, Value, Variable, primitives
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.kernel import Writer

Sums: TypeAlias = list[list[Value]]

CHAINS = 8
"""Independent sums that keep two multiply-add units with a latency of four busy."""
MAX_UNROLL = 4


@dataclass(frozen=True)
class Reduction:
    """The loops of a sum, outermost first. One step takes `dot.group` activations."""

    dot: Dot
    loops: tuple[tuple[Dim, Dim], ...]
    """For each loop, its count and its stride in the activations."""
    weight_step: Dim
    """The distance in the weights from one step to the next."""


@dataclass(frozen=True)
class Prefetch:
    """Memory to ask for while a tile runs: `step` bytes further for each step of the sum."""

    start: Pointer
    step: int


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
    initial: Sequence[Value],
    unroll: int = MAX_UNROLL,
    prefetch: Prefetch | None = None,
    repeats: Repeats | None = None,
) -> Sums:
    """For each row of activations, its products with `len(counts)` vectors of weights."""
    (*outer, (steps, stride)), dot = reduction.loops, reduction.dot
    if dot.rows == 2:
        initial = [whole.shuffle(half * 2) for whole in initial for half in ([0, 1], [2, 3])]
        counts = [2] * len(initial)  # such weights are always packed, so whole vectors are there
    height = ceil_div(len(rows), dot.rows)
    slow = dot.accumulator.kind == "f" or not dot.temporaries
    wanted = max(CHAINS // (height * len(counts)), 1) if slow else 1
    limit = max(unroll, min(wanted, MAX_UNROLL))
    unroll = max(n for n in range(1, limit + 1) if steps % n == 0) if isinstance(steps, int) else 1
    partials = [
        [[k.variable(first.like(0) if part else first) for first in initial] for _ in range(height)]
        for part in range(min(wanted, unroll))
    ]
    with ExitStack() as loops:
        done: Index = 0
        offset: Index = 0
        for count, outer_stride in outer:
            index = loops.enter_context(k.loop(k.size(count)))
            done, offset = done * k.size(count) + index, offset + index * k.size(outer_stride)
        index = loops.enter_context(k.loop(k.size(steps), step=unroll))
        done, offset = done * k.size(steps) + index, offset + index * k.size(stride)
        if prefetch:
            for ahead in range(0, unroll * prefetch.step, 64):
                (prefetch.start + done * prefetch.step + ahead).prefetch()
        weights = k.advance(weights, done, reduction.weight_step)
        factors = _factors(k, reduction, [row + offset for row in rows], unroll)
        for step in range(unroll):
            at = k.advance(weights, step, reduction.weight_step)
            _accumulate(k, reduction, partials[step % len(partials)], factors, step, at, counts)
    if repeats:
        _repeat_steps(k, reduction, partials[0], rows, repeats, counts)
    sums = [
        [reduce(Value.__add__, (part[r][v].value for part in partials)) for v in range(len(counts))]
        for r in range(height)
    ]
    return _unpaired(sums)[: len(rows)] if dot.rows == 2 else sums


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
    extents, strides = (k.sizes(dims) for dims in zip(*reduction.loops, strict=True))
    done = k.variable(0)
    with k.loop_while(lambda: repeats.positions[done.value] >= 0):
        position = k.position(repeats.positions[done.value].astype(int64), extents)
        offset = sum(index * stride for index, stride in zip(position, strides, strict=True))
        factors = _factors(k, reduction, [row + offset for row in rows], 1)
        weights = k.advance(repeats.weights, done.value, reduction.weight_step)
        _accumulate(k, reduction, sums, factors, 0, weights, counts)
        done.value += 1


class _Factors:
    """One row's activations for some steps, each spread over a vector when it is asked for."""

    def __init__(self, k: Writer, reduction: Reduction, row: Pointer, steps: int) -> None:
        self._k, self._row, self._dot = k, row, reduction.dot
        self._lanes, self._stride = reduction.dot.lanes(k.isa), reduction.loops[-1][1]
        # A group of narrow numbers travels as one wide one.
        self._unit = self._dot.activation if self._dot.group == 1 else self._dot.accumulator
        together = k.isa.by_lane and steps > 1 and self._stride == self._dot.group
        self._loaded = row.view(self._unit).load(steps) if together else None

    def __getitem__(self, step: int) -> Value:
        if self._loaded is not None:
            spread = self._loaded.shuffle([step] * self._lanes)
        else:
            at = self._k.advance(self._row, step, self._stride)
            spread = at.view(self._unit).load().splat(self._lanes)
        return spread.view(self._dot.activation)


class _PairedFactors:
    """Two rows' activations, which share a vector at each step."""

    def __init__(self, k: Writer, reduction: Reduction, rows: Sequence[Pointer]) -> None:
        self._k, self._rows, self._reduction = k, rows, reduction

    def __getitem__(self, step: int) -> Value:
        k, (_, stride) = self._k, self._reduction.loops[-1]
        halves = [k.advance(row, step, stride).view(int64).load() for row in self._rows]
        return k.vector(halves, 2).view(self._reduction.dot.activation)


def _factors(
    k: Writer, reduction: Reduction, rows: Sequence[Pointer], steps: int
) -> Sequence[_Factors | _PairedFactors]:
    if reduction.dot.rows == 2:
        return [_PairedFactors(k, reduction, rows[r : r + 2]) for r in range(0, len(rows), 2)]
    return [_Factors(k, reduction, row, steps) for row in rows]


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

    def weight(v: int) -> Value:
        return (weights + v * width).load(width, counts[v] * dot.group).astype(dot.weight)

    def add(r: int, v: int, x: Value, w: Value) -> None:
        total = sums[r][v]
        if dot.rows == 2:
            total.value = primitives.matrix_dot(total.value, x, w)
        else:
            total.value = primitives.in_order(primitives.dot(total.value, x, w, dot.saturates))

    if len(counts) <= len(factors):
        held = [weight(v) for v in range(len(counts))]
        for r, row in enumerate(factors):
            x = row[step]
            for v, w in enumerate(held):
                add(r, v, x, w)
    else:
        held = [row[step] for row in factors]
        for v in range(len(counts)):
            w = weight(v)
            for r, x in enumerate(held):
                add(r, v, x, w)
