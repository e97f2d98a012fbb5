"""Which float32 products may use `CrossedGemm`, and their balanced weights."""

import math
from typing import NamedTuple

import numpy as np

from nnweave.compiler import Walk
from nnweave.ir import Array, Node, ceil_div, float32, float64
from nnweave.passes import has_one_signed_channel, sum_meets_edge
from nnweave_cpu.isa import CROSSED_FLOATS
from nnweave_cpu.kernels.crossed_gemm import CrossedRounding
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.private_ops import WidenedConv
from nnweave_cpu.lowering.rounding import rounding_cycles
from nnweave_cpu.lowering.tiling import ProductSize

MIN_ROWS = 24
"""With fewer rows, fetching the weights takes as long as multiplying by them."""
MIN_GAIN = 1.08
RESCALING_CYCLES = 1.5
"""The cycles that scaling one vector of results back takes."""
FAINT = 2.0**-8
"""A weight is faint below this share of a typical one, as 1 in 300 normal weights is."""
MAX_FAINT_SHARE = 1 / 4
_TINY = 2.0**-40
"""The squares of smaller weights, as training leaves in dead channels, may underflow."""


def crossing_pays(c: CpuContext, node: Node, size: ProductSize, runs: int, run: int) -> bool:
    isa, rows = c.target.isa, size.lines * size.rows
    if not (isa.core.has_spare_adders and c.winograd) or node.inputs[0].dtype != float32:
        return False
    if run % 2 or rows < MIN_ROWS or isinstance(node.op, WidenedConv):
        return False
    vectors = size.rows * ceil_div(size.columns, isa.lanes)
    crossed = vectors * (runs * run * CROSSED_FLOATS.cycles + RESCALING_CYCLES)
    crossed += rounding_cycles(isa, size.rows, runs, run)
    return crossed * MIN_GAIN <= vectors * runs * run / 2 and not sum_meets_edge(node.output)


def needs_plain_sums(weights: Array) -> bool:
    """Whether a channel has one sign, or all are whole numbers or differences.

    A blur must keep its sign and an edge detector its zeros, which terms that cancel would spoil.
    """
    is_whole = all((row == np.rint(row)).all() for row in weights)
    is_difference = all(row.sum(dtype=float64) == 0 for row in weights)
    return is_whole or is_difference or has_one_signed_channel(weights)


class BalancedWeights(NamedTuple):
    """The weights are `levels * scales * factors`, as in `RoundedWeights`."""

    levels: Array
    """With a mean square near 1, for each channel and for each input."""
    scales: Array
    factors: Array

    @classmethod
    def of(cls, weights: Array) -> "BalancedWeights | None":
        """Balance along the last axis. `None` if rounding error could dwarf a result.

        That error follows all of a row's activations, so each channel must depend on all of them.
        """
        shape, weights = weights.shape, weights.reshape(-1, weights.shape[-1])
        if needs_plain_sums(weights):
            return None
        with np.errstate(all="ignore"):
            scales = _root_mean_squares(weights)
            levels = weights / np.where(scales, scales, 1)[:, np.newaxis]
            factors = _root_mean_squares(levels.T)
            # The products of activations that are all positive then cancel, rather than pile up.
            factors[::6] *= -1
            levels /= np.where(factors, factors, 1)
        if not np.isfinite(scales).all():
            return None
        is_faint = levels < FAINT  # a copy in floats would cost more in page faults
        is_faint &= levels > -FAINT
        used = levels.shape[1] - is_faint.sum(1, np.int32)[scales != 0]
        is_dense = (used >= (1 - MAX_FAINT_SHARE) * np.count_nonzero(factors)).all()
        return cls(levels.reshape(shape), scales.reshape(shape[:-1]), factors) if is_dense else None

    def row_rounding(self, c: CpuContext, loops: tuple[Walk, ...]) -> CrossedRounding:
        lanes, norm = c.target.isa.lanes, math.sqrt(len(self.factors))
        factors = c.constant(np.pad(self.factors, (0, lanes))).access
        return CrossedRounding(loops, factors, lanes, CROSSED_FLOATS, norm)


def _root_mean_squares(rows: Array) -> Array:
    sizes: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
    tiny = sizes < _TINY
    sizes[tiny] = np.abs(rows[tiny]).max(1)
    return sizes
