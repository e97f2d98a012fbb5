"""One step of a register tile's sum: it spreads each row's activations, and multiplies."""

from collections.abc import Sequence
from typing import TypeAlias

from nnweave.compiler import Walk
from nnweave.compiler.dsl import Index, Pointer, Register, Variable
from nnweave.ir import Dim, int32, int64, product
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives

_GAP_BITS = -(2**31)


@dataclass(frozen=True)
class Reduction:
    """The loops of a sum, outermost first. One step takes `dot.group` activations."""

    dot: Dot
    loops: tuple[Walk, ...]
    """The loops over the activations."""
    weight_step: Dim
    """The distance in the weights from one step to the next."""
    skips_gaps: bool = False
    """Whether a weight of -0.0 adds nothing even for an activation that is not finite."""
    shares_last: bool = False
    """Whether each odd row's last vector also has the sums of the row before, in its low half."""

    @property
    def steps(self) -> Dim:
        return product(loop.extent for loop in self.loops)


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


Factors: TypeAlias = _Factors | _PairedFactors


def factors_of(
    k: Writer, reduction: Reduction, rows: Sequence[Pointer], steps: int
) -> Sequence[Factors]:
    if reduction.dot.rows == 2:
        return [_PairedFactors(k, reduction, rows[r : r + 2]) for r in range(0, len(rows), 2)]
    return [_Factors(k, reduction, row, steps) for row in rows]


def accumulate(
    k: Writer,
    reduction: Reduction,
    sums: list[list[Variable]],
    factors: Sequence[Factors],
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
        shared = doubled_half(held.pop(), 0) if reduction.shares_last else None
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


def doubled_half(x: Register, half: int) -> Register:
    size = x.lanes // 2
    return x.shuffle([*range(half * size, (half + 1) * size)] * 2)


def _blended(low: Register, high: Register) -> Register:
    half = low.lanes // 2
    return low.shuffle([*range(half), *range(3 * half, 4 * half)], high)
