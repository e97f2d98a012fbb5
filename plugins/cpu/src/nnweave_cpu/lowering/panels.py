"""Lowers products and look-ups whose weights stay packed."""

from nnweave.compiler import Access, Encoding, fresh_view, merge_leading_axes, round_up
from nnweave.compiler.kernels import Kernel, PanelLayout
from nnweave.compiler.lowering import Group, lower_look_up, place_panels
from nnweave.composites import PackedFullyConnected, PackedGather
from nnweave.ir import Dim, Value, ceil_div, float32, product, uint8
from nnweave_cpu.isa import Dot, Isa
from nnweave_cpu.kernels.panel_operand import OperandLayout, PrepareOperand
from nnweave_cpu.kernels.panel_product import PanelProduct
from nnweave_cpu.kernels.panel_tile import zero_of_codes
from nnweave_cpu.lowering.context import CpuContext

VECTORS = 2
"""The width of a panel, in vectors."""
CHUNK_BYTES = 512 << 10
"""The activations that all panels multiply in turn. They stay in the second-level cache."""
MIN_CHUNK_TILES = 8
_SPARE_REGISTERS = 4
_MAX_HEIGHT = 12
_MIN_HEIGHT = 4
"""A lower tile would wait for its own sums, which costs more than to keep totals on the stack."""


def lower_packed_gather(c: CpuContext, group: Group) -> Kernel:
    """A table that no product reads keeps each row together."""
    op, lanes = group.head.op_as(PackedGather), c.target.isa.lanes
    width = VECTORS * lanes if op.is_tied else 1
    return lower_look_up(c, group, width, c.target.converts_halves, lanes)


def lower_packed_product(c: CpuContext, group: Group) -> PanelProduct:
    node, isa = group.head, c.target.isa
    assert isinstance(node.op, PackedFullyConnected)
    weights, layout, _, depth = place_panels(c, node, VECTORS * isa.lanes)
    may_round = node.op.weights.int8_activations and not layout.floats
    dot = next((dot for dot in isa.dots if dot.group == 4 and may_round), None)
    operand = _operand_layout(layout, dot)
    tallest = _tallest(isa, dot)
    epilogue = c.epilogue(group, Encoding(float32))
    space, strides = merge_leading_axes(node.output.shape, epilogue.strides)
    return PanelProduct(
        space=space,
        activations=_prepared(c, node.inputs[0], depth, operand, tallest),
        operand=operand,
        weights=weights,
        layout=layout,
        dot=dot,
        heights=_heights(product(space[:-1]), tallest),
        chunk=tallest * max(CHUNK_BYTES // (tallest * operand.row_bytes), MIN_CHUNK_TILES),
        epilogue=epilogue.with_strides(strides),
    )


def _tallest(isa: Isa, dot: Dot | None) -> int:
    """Beside the totals, registers hold the weights, what unpacks them, and any integer sums."""
    in_floats = min((isa.registers - _SPARE_REGISTERS) // VECTORS, _MAX_HEIGHT)
    return max(in_floats // 2, _MIN_HEIGHT) if dot else in_floats


def _heights(rows: Dim, tallest: int) -> tuple[int, ...]:
    if isinstance(rows, int):
        heights = {min(rows, tallest), rows % tallest} - {0}
    else:
        heights = {1, *(ceil_div(thirds * tallest, 3) for thirds in (1, 2, 3))}
    return tuple(sorted(heights))


def _operand_layout(layout: PanelLayout, dot: Dot | None) -> OperandLayout:
    runs = layout.depth // layout.run
    if dot is None:
        return OperandLayout(runs, layout.run, is_rounded=False)
    if layout.zeros or layout.offsets:
        return OperandLayout(runs, layout.run, is_rounded=True)
    zero = zero_of_codes(layout, dot)
    return OperandLayout(runs, layout.run, is_rounded=True, zero=zero)


def _prepared(c: CpuContext, x: Value, depth: int, operand: OperandLayout, tallest: int) -> Access:
    if (x, operand) not in c.operands:
        rows = round_up(product(x.shape[:-1]), tallest)
        target = fresh_view(Encoding(uint8), (rows, operand.row_bytes)).access
        source = c.view_of(x)
        space, (strides,) = merge_leading_axes((*x.shape[:-1], depth), [source.strides])
        c.launch(PrepareOperand(space, source.access.with_strides(strides), target, operand))
        c.operands[x, operand] = target
    return c.operands[x, operand]
