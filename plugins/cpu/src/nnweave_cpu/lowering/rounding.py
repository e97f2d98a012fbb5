"""For `precision="fast"`: which float products may run in 16 bits, and their rounded weights."""

import math
from typing import NamedTuple

import numpy as np

from nnweave.compiler import Walk
from nnweave.compiler.lowering import real_weights
from nnweave.ir import Array, Node, ceil_div, float16, float32, int16
from nnweave.passes import sum_meets_edge
from nnweave_cpu.isa import CROSSED_PAIRS, HALVES, Dot, Isa
from nnweave_cpu.kernels.crossed_gemm import CrossedRounding
from nnweave_cpu.kernels.rounding import RowRounding, norm_limit
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.estimates import fetch_cycles
from nnweave_cpu.lowering.private_ops import WidenedConv
from nnweave_cpu.lowering.tiling import ProductSize

MAX_DEPTH = 1 << 14
"""A sum of n products is off by about 1e-5 * sqrt(n) of its size."""
MIN_GAIN = 1.1
"""The least estimated speed-up worth rounding for. Less is within the cost model's error."""
RESCALING_CYCLES = 1.25
"""The cycles that scaling one vector of results back takes."""
MIN_CROSSED_ROWS = 12
"""With fewer rows, fetching the weights is the limit."""
MAX_CROSSED_WEIGHT = 2**13
"""The largest int16 weight of a crossed product. Activations get the rest of the range."""
HALF_NORM = 240.0
"""The norm of rows and channels in float16. Its square, with rounding, is still finite."""
MAX_ZEROS = 0.25
SAMPLED_CHANNELS = 64


def pair_dot(c: CpuContext) -> Dot | None:
    """The product of int16 pairs, if floats may use it and it has an instruction."""
    dot = c.target.isa.dots[-1]
    is_native = dot.group == 2 and c.target.architecture in ("x86_64", "wasm32")
    return dot if c.precision == "fast" and is_native else None


def rounding_dot(c: CpuContext, node: Node) -> Dot | None:
    """`pair_dot`, or else the product of float16s, if this layer may use it."""
    x, w, _ = node.inputs
    has_halves = c.precision == "fast" and "fullfp16" in c.target.features
    if not (dot := HALVES if has_halves else pair_dot(c)) or x.dtype != float32 or w.data is None:
        return None
    if isinstance(node.op, WidenedConv) or not 0 < math.prod(w.data.shape[1:]) <= MAX_DEPTH:
        return None
    if sum_meets_edge(node.output) or _picks_inputs(real_weights(w, SAMPLED_CHANNELS)):
        return None
    return dot if np.isfinite(w.data).all() else None


def crossed_if_faster(dot: Dot, isa: Isa, size: ProductSize, runs: int, run: int) -> Dot:
    """`dot`, or its form that gives a part of the work to the core's spare adders."""
    if dot.weight != int16 or dot.temporaries or not isa.core.has_spare_adders or run % dot.group:
        return dot
    steps = runs * run / dot.group
    saved = ceil_div(size.columns, isa.lanes) * steps * (dot.cycles - CROSSED_PAIRS.cycles)
    spent = 1.5 * steps / isa.lanes + 5  # on the row's own term
    return (
        CROSSED_PAIRS if saved > 2 * spent and size.lines * size.rows >= MIN_CROSSED_ROWS else dot
    )


def _picks_inputs(weights: Array) -> bool:
    """Whether channels ignore many of the inputs that others use, as in a selection or a one-hot.

    An outlier in a row would then coarsen results that do not depend on it.
    """
    is_used = weights.reshape(len(weights), -1) != 0
    alive = is_used.any(1).sum() * is_used.any(0).sum()
    return bool(is_used.sum() <= (1 - MAX_ZEROS) * alive)


def rounding_cycles(isa: Isa, rows: int, runs: int, run: int) -> float:
    """The cycles that rounding these rows together takes."""
    by_run = ceil_div(run, isa.lanes) * 2.25 + (3 if run % (isa.lanes // 2) else 1)
    return rows * (runs * by_run + 1) + ceil_div(rows, isa.lanes) * 30


def product_cycles(isa: Isa, dot: Dot, size: ProductSize, runs: int, run: int) -> float:
    """The cycles of a product: in float32, or in 16 bits with its rounding and rescaling."""
    steps = runs * ceil_div(run, dot.group)
    vectors = size.lines * size.rows * ceil_div(size.columns, isa.lanes)
    fetching = fetch_cycles(isa, size.columns * runs * run * dot.weight.itemsize)
    cycles = max(vectors * steps * dot.cycles, fetching)
    if dot.rounds:
        cycles += vectors * RESCALING_CYCLES + size.lines * rounding_cycles(
            isa, size.rows, runs, run
        )
    return cycles


class RoundedWeights(NamedTuple):
    """The weights are `levels * scales * factors`."""

    levels: Array
    scales: Array
    """One for each sum, so without the last axis of the weights."""
    factors: Array
    """For each input. The activations take these, so that a large one with small weights, such as
    a feature in other units, does not drown the rest of its row."""
    dot: Dot

    @classmethod
    def of(cls, weights: Array, dot: Dot) -> "RoundedWeights":
        """The last axis is the one that is summed."""
        depth = weights.shape[-1]
        rows = weights.reshape(-1, depth).astype(float32)
        # Dead channels have tiny weights, whose own scales would lead to slow subnormal numbers.
        largest = np.abs(rows).max(1, keepdims=True)
        scales = _divide(rows, np.maximum(largest, largest.max() * 2.0**-60))
        typical = np.sqrt(np.einsum("ij,ij->j", rows, rows) / len(rows))
        factors = _divide(rows, np.maximum(typical, 2.0**-30) * rows.any(0))
        limit, most = 2**16 - 32 - math.sqrt(depth), 2**15 - 2  # less what rounding may add
        if dot.weight == float16:
            limit = HALF_NORM
        elif dot.crosses:
            most = MAX_CROSSED_WEIGHT
        steps = np.maximum(
            np.sqrt(np.einsum("ij,ij->i", rows, rows)) / limit, np.abs(rows).max(1) / most
        )
        scales *= _divide(rows, np.maximum(steps, 2.0**-16)[:, np.newaxis])
        levels = (rows if dot.weight == float16 else np.rint(rows)).astype(dot.weight)
        # A weight of 0 would turn an infinity into NaN.
        is_lost, least = levels == 0, 2.0**-24 if dot.weight == float16 else 1
        levels[is_lost] = np.sign(rows[is_lost]) * least
        return cls(levels.reshape(weights.shape), scales.reshape(weights.shape[:-1]), factors, dot)

    def row_rounding(self, c: CpuContext, loops: tuple[Walk, ...]) -> RowRounding:
        """How to round the activations, which `loops` visit."""
        lanes, run = c.target.isa.lanes, c.estimate(loops[-1].extent)
        factors = np.pad(self.factors.reshape(-1, run), ((0, 0), (0, run % 2)))
        access = c.constant(np.pad(factors.ravel(), (0, lanes))).access
        norm = HALF_NORM if self.dot.weight == float16 else norm_limit(factors.size)
        if self.dot.crosses:
            return CrossedRounding(loops, access, lanes, self.dot, norm - MAX_CROSSED_WEIGHT)
        return RowRounding(loops, access, lanes, self.dot, norm)


def crossed(levels: Array, dot: Dot) -> tuple[Array, Array]:
    """The last axis in the order of `crossed_place`, and minus the products that cross along it."""
    third = levels.shape[-1] // dot.group // 3 * dot.group
    steps = levels
    if dot.group > 1:  # NumPy moves a group many times faster as one element
        steps = np.ascontiguousarray(levels).view(f"V{dot.group * levels.itemsize}")
    turns = steps[..., : 3 * third // dot.group]
    parts = [turns[..., n::3] for n in range(3)] + [steps[..., turns.shape[-1] :]]
    moved = np.concatenate(parts, -1).view(levels.dtype)
    first, second = moved[..., :third], moved[..., third : 2 * third]
    return moved, np.asarray(-np.einsum("...i,...i->...", first, second, dtype=dot.accumulator))


def _divide(values: Array, divisors: Array) -> Array:
    """Divide in place, except by zeros. Gives the divisors."""
    values /= np.where(divisors == 0, 1, divisors)
    return divisors
