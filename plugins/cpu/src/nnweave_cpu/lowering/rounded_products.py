"""Lowers a float product with constant weights to a kernel that scales its rows, if faster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from nnweave import ops
from nnweave.compiler import Access, Encoding, Local, Walk, fresh_view, round_up
from nnweave.compiler.kernels import FusedExpression
from nnweave.compiler.lowering import TYPICAL_EXTENT
from nnweave.ir import Array, Node, Shape, float32
from nnweave_cpu.isa import CROSSED_FLOATS, Dot
from nnweave_cpu.kernels.crossed_gemm import CrossedGemm
from nnweave_cpu.kernels.rounded_gemm import OWN_ROWS, OWN_SCALES, RoundedGemm
from nnweave_cpu.kernels.rounding import RoundRows, RowRounding
from nnweave_cpu.kernels.tile_step import Reduction
from nnweave_cpu.lowering.arithmetic import choose_dot
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.crossing import BalancedWeights, crossing_pays
from nnweave_cpu.lowering.packing import tiled
from nnweave_cpu.lowering.rounding import (
    MIN_GAIN,
    RoundedWeights,
    crossed,
    crossed_if_faster,
    product_cycles,
    rounding_dot,
)
from nnweave_cpu.lowering.tiling import MIN_ITEMS, ProductSize, choose_tiling

OWN_TILES = 8
"""So many tiles hide fetching the weights again, and their rows need not pass through memory."""
MIN_CROSSED_SHARE = 1 / 100
"""Of a graph's work. Crossing saves about a tenth of a layer's time, and doubles its code."""


def lower_rounded(
    c: CpuContext,
    node: Node,
    space: Shape,
    floats: Access,
    loops: tuple[Walk, ...],
    weights: Array,
    epilogue: FusedExpression,
) -> RoundedGemm | None:
    """`space` is `[..., rows, columns]`, and `weights` are `[groups, columns, runs, run]`."""
    isa, bias = c.target.isa, node.inputs[2].data
    groups, columns, runs, run = weights.shape
    size = ProductSize.of(space, runs * run, c.estimate)
    one_layout = has_one_layout(c, node, weights.nbytes)
    typical = replace(size, lines=1, rows=TYPICAL_EXTENT) if one_layout else size
    is_minor = not one_layout and c.is_minor(2 * weights.size * size.lines * size.rows)
    if groups > 1 or loops[-1].stride != 1 or is_minor:
        return None
    is_worth_code = one_layout or c.share_of_work(node) >= MIN_CROSSED_SHARE
    if (dot := rounding_dot(c, node)) and _rounding_pays(c, node, dot, typical, runs, run):
        dot = crossed_if_faster(dot, isa, typical, runs, run)
    elif is_worth_code and crossing_pays(c, node, typical, runs, run):
        dot = CROSSED_FLOATS
    else:
        return None
    if not (scaled := scaled_weights(weights.reshape(columns, -1), dot)):
        return None

    steps, itemsize = runs * round_up(run, 2) // dot.group, dot.weight.itemsize
    tiling = choose_tiling(isa, dot, replace(size, steps=steps), itemsize, one_layout)
    rounding, same = scaled.row_rounding(c, loops), (0,) * (len(space) - 2)
    chunk = OWN_TILES * tiling.heights[0]
    if tiling.by_panel and size.has_fixed_rows and size.rows >= MIN_ITEMS * chunk:
        tiling = replace(tiling, by_panel=False, chunk=chunk)
    if tiling.by_panel and not isinstance(floats.address, Local):
        rows, row_scales = _round_first(c, space[:-1], floats, rounding)
    else:
        tiling = replace(tiling, by_panel=False)
        rows = Access(OWN_ROWS, rounding.dtype, (*same, rounding.room, 0))
        row_scales = Access(OWN_SCALES, float32, (*same, 1))

    def by_column(array: Array, stride: int) -> Access:
        return c.constant(array).access.with_strides((*same, 0, stride))

    assert bias is not None
    padding = (0, -columns % isa.lanes)
    levels = scaled.levels
    kernel: Callable[..., RoundedGemm] = RoundedGemm
    if dot.crosses:
        levels, corrections = crossed(levels, dot)
        kernel = partial(CrossedGemm, corrections=by_column(np.pad(corrections, padding), 1))
    levels = levels.reshape(weights.shape)
    if run % 2:  # as the rounded rows are
        levels = np.pad(levels, ((0, 0), (0, 0), (0, 0), (0, 1)))
    levels = tiled(levels, tiling.panel, dot.group)
    return kernel(
        space=space,
        activations=rows,
        weights=by_column(levels, rounding.depth),
        bias=by_column(np.pad(bias, padding), 1),
        reduction=Reduction(dot, (Walk(steps, dot.group),), tiling.panel * dot.group),
        tiling=tiling,
        epilogue=epilogue,
        packed=True,
        floats=floats,
        rounding=rounding,
        row_scales=row_scales,
        column_scales=by_column(np.pad(scaled.scales, padding), 1),
    )


def has_one_layout(c: CpuContext, node: Node, weight_bytes: int) -> bool:
    """Whether all specializations share the packed weights, so that rows must not shape them."""
    store = c.assets.store
    return isinstance(node.op, ops.FullyConnected) and bool(store and store.shares(weight_bytes))


def scaled_weights(weights: Array, dot: Dot) -> RoundedWeights | BalancedWeights | None:
    """The last axis is the one that is summed."""
    return RoundedWeights.of(weights, dot) if dot.rounds else BalancedWeights.of(weights)


def _rounding_pays(
    c: CpuContext, node: Node, dot: Dot, size: ProductSize, runs: int, run: int
) -> bool:
    isa = c.target.isa
    in_floats = product_cycles(isa, choose_dot(node, isa), size, runs, run)
    return product_cycles(isa, dot, size, runs, run) * MIN_GAIN <= in_floats


def _round_first(
    c: CpuContext, space: Shape, floats: Access, rounding: RowRounding
) -> tuple[Access, Access]:
    """Launch a kernel that rounds rows which many items will read. Gives them and their scales."""
    rows = fresh_view(Encoding(rounding.dtype), (*space, rounding.room)).access
    scales = fresh_view(
        Encoding(float32), (*space[:-1], round_up(space[-1], rounding.lanes))
    ).access
    c.launch(RoundRows(space, floats, rows, scales, rounding))
    return rows, scales
