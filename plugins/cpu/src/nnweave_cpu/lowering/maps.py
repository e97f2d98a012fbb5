"""Lowers an expression by itself: chooses the axis that its lanes run along, and its kernel."""

from functools import partial

from nnweave.compiler import Access, merge_axes, moved_last, permuted
from nnweave.compiler.kernels import ExpressionStep, FusedExpression, Kernel, Load, Result, Save
from nnweave.compiler.lowering import Estimate
from nnweave.ir import Shape, ceil_div, product
from nnweave_cpu.isa import Isa, fitted_lanes
from nnweave_cpu.kernels.interleave import MAX_CHANNELS, Interleave
from nnweave_cpu.kernels.map import Map
from nnweave_cpu.kernels.transpose import Transpose

LONG_EXPRESSION = 20
"""The cost from which an expression takes two vectors at a time, to hide latency."""
ITEM_ELEMENTS = 2048
"""Enough work to hide the divisions that turn an item's number into a position."""
MIN_TRANSPOSED = 2048
"""Fewer elements are not worth the longer code."""


def lower_expression(
    space: Shape, expression: FusedExpression, isa: Isa, estimate: Estimate
) -> Kernel:
    space, strides = merge_axes(space, expression.strides, keep_one=True)
    expression = expression.with_strides(strides)
    shuffling = _interleave(space, expression, isa, estimate) or _transpose(
        space, expression, isa, estimate
    )
    return shuffling or _map(space, expression, isa, estimate)


def _map(space: Shape, expression: FusedExpression, isa: Isa, estimate: Estimate) -> Map:
    widest = max(step.dtype.itemsize for step in expression.steps)
    lanes = max(isa.vector_bytes // widest, isa.lanes)

    def cost_per_element(axis: int) -> float:
        scattered = sum(strides[axis] not in (0, 1) for strides in expression.strides)
        return scattered + (expression.cost + 2) / min(lanes, estimate(space[axis]))

    arrange = partial(moved_last, axis=min(reversed(range(len(space))), key=cost_per_element))
    space, expression = arrange(space), expression.rearranged(arrange)
    if expression.cost > LONG_EXPRESSION:
        lanes *= 2
    lanes = fitted_lanes(lanes, space[-1])
    chunk = ITEM_ELEMENTS if len(space) == 1 else ceil_div(ITEM_ELEMENTS, estimate(space[-1]))
    return Map(space, expression, lanes, chunk)


def _interleave(
    space: Shape, expression: FusedExpression, isa: Isa, estimate: Estimate
) -> Interleave | None:
    """For an expression that reads planes, and writes pixels of a few 32-bit channels."""
    *steps, save = expression.steps
    target, rest = save.access, FusedExpression(tuple(steps))
    if not target or 1 not in target.strides or any(isinstance(s.action, Save) for s in steps):
        return None
    across = target.strides.index(1)
    channels = space[across]
    if not (
        isinstance(channels, int) and 1 < channels <= MAX_CHANNELS and channels in target.strides
    ):
        return None
    along = target.strides.index(channels)
    reads_planes = all(strides[along] in (0, 1) for strides in rest.strides)
    is_large = estimate(product(space)) >= MIN_TRANSPOSED and estimate(space[along]) >= isa.lanes
    if not (reads_planes and is_large and target.dtype.itemsize == 4):
        return None
    leading = [axis for axis in range(len(space)) if axis not in (across, along)]
    arrange = partial(permuted, order=[*leading, across, along])
    target = target.with_strides(arrange(target.strides))
    return Interleave(arrange(space), rest.rearranged(arrange), target, isa.lanes)


def _transpose(
    space: Shape, expression: FusedExpression, isa: Isa, estimate: Estimate
) -> Transpose | None:
    """For an expression that reads a tensor along one axis and writes its result along another."""
    first_save = next(step for step in expression.steps if isinstance(step.action, Save))
    assert first_save.access
    if 1 not in first_save.access.strides or estimate(product(space)) < MIN_TRANSPOSED:
        return None
    columns = first_save.access.strides.index(1)
    crossing = _first_load_across(expression, columns)
    if crossing is None:
        return None
    number, source = crossing
    rows = source.strides.index(1)
    if min(estimate(space[rows]), estimate(space[columns])) <= isa.lanes // 2:
        return None  # most of each square would be empty

    leading = [axis for axis in range(len(space)) if axis not in (rows, columns)]
    arrange = partial(permuted, order=[*leading, rows, columns])
    steps = list(expression.steps)
    steps[number] = ExpressionStep(Result(), source.dtype)  # the kernel loads it
    rest = FusedExpression(tuple(steps)).rearranged(arrange)
    return Transpose(arrange(space), source.with_strides(arrange(source.strides)), isa.lanes, rest)


def _first_load_across(expression: FusedExpression, axis: int) -> tuple[int, Access] | None:
    """A plain load that is scattered along `axis` and dense along another, with its number."""
    for number, step in enumerate(expression.steps):
        if step.action == Load() and step.access:
            strides = step.access.strides
            if 1 in strides and strides[axis] not in (0, 1):
                return number, step.access
    return None
