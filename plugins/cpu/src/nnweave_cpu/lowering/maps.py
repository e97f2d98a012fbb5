"""Lowers a formula by itself: chooses the axis that its lanes run along, and its kernel."""

from dataclasses import replace

from nnweave.ir import Shape
from nnweave.ir.dims import ceil_div, product
from nnweave_cpu.isa import Isa
from nnweave_cpu.kernels.formula import Formula, Load, Result, Save, Step
from nnweave_cpu.kernels.kernel import Kernel
from nnweave_cpu.kernels.map import Map
from nnweave_cpu.kernels.transpose import Transpose
from nnweave_cpu.lowering.estimates import Estimate
from nnweave_cpu.views import merge_axes, moved_last

LONG_FORMULA = 20
"""From here, two vectors at a time hide each other's delay."""
ITEM_ELEMENTS = 2048
"""Enough work to hide the divisions that turn an item's number into a position."""
MIN_TRANSPOSED = 2048
"""Fewer elements are not worth the longer code."""


def lower_formula(space: Shape, formula: Formula, isa: Isa, estimate: Estimate) -> Kernel:
    space, strides = merge_axes(space, formula.strides, keep_one=True)
    formula = formula.with_strides(strides)
    return _transpose(space, formula, isa, estimate) or _map(space, formula, isa, estimate)


def _map(space: Shape, formula: Formula, isa: Isa, estimate: Estimate) -> Map:
    widest = max(step.dtype.itemsize for step in formula.steps)
    lanes = max(isa.lanes * 4 // widest, isa.lanes)

    def cost_per_element(axis: int) -> float:
        scattered = sum(tensor[axis] not in (0, 1) for tensor in formula.strides)
        return scattered + (formula.cost + 2) / min(lanes, estimate(space[axis]))

    along = min(reversed(range(len(space))), key=cost_per_element)
    space, formula = moved_last(space, along), formula.rearranged(lambda s: moved_last(s, along))
    lanes *= 2 if formula.cost > LONG_FORMULA else 1
    while isinstance(space[-1], int) and lanes >= 2 * space[-1]:
        lanes //= 2
    chunk = ITEM_ELEMENTS if len(space) == 1 else ceil_div(ITEM_ELEMENTS, estimate(space[-1]))
    return Map(space, formula, lanes, chunk)


def _transpose(space: Shape, formula: Formula, isa: Isa, estimate: Estimate) -> Transpose | None:
    """If a tensor that is read is dense along another axis than the first that is written."""
    written = next(s.access for s in formula.steps if isinstance(s.action, Save) and s.access)
    if 1 not in written.strides or estimate(product(space)) < MIN_TRANSPOSED:
        return None
    columns = written.strides.index(1)
    crossing = (
        (n, step.access)
        for n, step in enumerate(formula.steps)
        if step.action == Load() and step.access
        if 1 in step.access.strides and step.access.strides[columns] not in (0, 1)
    )
    n, source = next(crossing, (0, None))
    if source is None:
        return None
    rows = source.strides.index(1)
    if 2 * min(estimate(space[rows]), estimate(space[columns])) <= isa.lanes:
        return None
    order = [*(axis for axis in range(len(space)) if axis not in (rows, columns)), rows, columns]

    def arrange(dims: Shape) -> Shape:
        return tuple(dims[axis] for axis in order)

    rest = Formula((*formula.steps[:n], Step(Result(), source.dtype), *formula.steps[n + 1 :]))
    source = replace(source, strides=arrange(source.strides))
    return Transpose(arrange(space), source, isa.lanes, rest.rearranged(arrange))
