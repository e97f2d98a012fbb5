"""Lays weights out in the order in which a tile reads them."""

import numpy as np

from nnweave.compiler.lowering import exact_dtype
from nnweave.ir import Array, DType, ceil_div, float16, float32, int8, int16, int32
from nnweave_cpu.isa import Dot, Target

FEW_ROWS = 8
"""With up to so many rows, fetching weights costs more than widening them."""
PAIR_LIMIT = 128
"""Two weights of one sign up to this total cannot saturate int16, whatever the bytes are."""


def tiled(values: Array, panel: int, group: int) -> Array:
    """From `[groups, columns, runs, run]` to `[groups, panels, runs, steps, panel, group]`."""
    groups, columns, runs, run = values.shape
    if columns % panel or run % group:
        values = np.pad(values, ((0, 0), (0, -columns % panel), (0, 0), (0, -run % group)))
    panels, steps = ceil_div(columns, panel), ceil_div(run, group)
    values = values.reshape(groups, panels, panel, runs, steps, group)
    if group == 1:
        return values.transpose(0, 1, 3, 4, 2, 5)
    # NumPy moves a group many times faster as one element.
    whole = np.ascontiguousarray(values).view(f"V{group * values.itemsize}")
    return whole.transpose(0, 1, 3, 4, 2, 5).copy().view(values.dtype)


def storage_dtype(values: Array, dot: Dot, rows: int, target: Target) -> DType:
    """The narrowest type that holds the weights exactly, if fetching them is the limit."""
    if rows > FEW_ROWS or dot.weight.itemsize == 1:
        return dot.weight
    takes_halves = target.converts_halves and dot.weight == float32
    narrow = (int8, float16) if takes_halves else (int8,)
    return found if (found := exact_dtype(values, narrow)) in narrow else dot.weight


def within_reach(weights: Array, dot: Dot) -> Array:
    """As much of each weight as a dot product of bytes takes exactly. The last axis is a group."""
    if weights.dtype == int8 and not dot.saturates:
        return weights
    part: Array = np.clip(weights.astype(int16, order="C"), -128, 127)
    if dot.saturates:
        first, second = part[..., 0::2], part[..., 1::2]
        low, high = -PAIR_LIMIT - np.minimum(first, 0), PAIR_LIMIT - np.maximum(first, 0)
        np.clip(second, low, high, out=second)
    return part


def split_excess(weights: Array, dot: Dot) -> tuple[Array, Array, Array]:
    """Split `tiled` weights into what a dot product of bytes takes, and extra steps for the rest.

    Also gives the extra steps' weights, `[groups, panels, extra, panel, group]`, and which steps
    they repeat, `[groups, panels, extra]` as positions in `[runs, steps]`, ending in -1s.
    """
    main = within_reach(weights, dot)
    groups, panels, _, _, *step_shape = weights.shape
    rest = (weights - main).reshape(groups * panels, -1, *step_shape)
    panel, position, parts = _extra_steps(rest, dot)

    counts = np.bincount(panel, minlength=groups * panels).reshape(groups, panels)
    is_used = np.arange(counts.max()) < counts[..., np.newaxis]
    by_panel = np.argsort(panel, kind="stable")
    extra = np.zeros((*is_used.shape, *step_shape), int8)
    extra[is_used] = parts[by_panel]
    positions = np.full(is_used.shape, -1, int32)
    positions[is_used] = position[by_panel]
    return main, extra, positions


def _extra_steps(rest: Array, dot: Dot) -> tuple[Array, Array, Array]:
    """The panel, position and weights of steps that add up to `rest`, `[panels, steps, ...]`."""
    panel, position = np.nonzero(rest.any((2, 3)))
    rest = rest[panel, position]
    rounds = []
    while True:
        part = within_reach(rest, dot)
        rounds.append((panel, position, part))
        rest = rest - part
        is_left = rest.any((1, 2))
        if not is_left.any():
            break
        panel, position, rest = panel[is_left], position[is_left], rest[is_left]
    panels, positions, parts = map(np.concatenate, zip(*rounds, strict=True))
    return panels, positions, parts
