"""Matrix products and dense convolutions, in any type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Truth, Variable, numeric
from nnweave.compiler.kernels import FusedExpression, Scope
from nnweave.ir import Dim, DType, Shape, ceil_div, if_negative, product
from nnweave_opencl.families import Tile
from nnweave_opencl.kernels.operands import PACK, Operand
from nnweave_opencl.kernels.writer import GpuKernel, Writer

DIRECT_UNROLL = 4


class Side(NamedTuple):
    """An operand, and the lines of it that one work-group takes."""

    operand: Operand
    batch: Index
    first: Index
    lines: int
    last: Index
    """The operand's last line, which stands in for those past it."""


@dataclass(frozen=True)
class Product(GpuKernel):
    """A work-group computes one tile. Its slices each sum a share of the depth."""

    batches: Shape
    rows: Shape
    columns: Dim
    """These three are the axes of the epilogue."""
    depth: Dim
    left: Operand
    right: Operand
    bias: Access | None
    dtype: DType
    epilogue: FusedExpression
    tile: Tile
    lanes: int
    """The lanes of the epilogue, if the tile has a vector for each thread."""
    row_range: tuple[int, int | None] = (0, None)
    """With fewer or more rows it has no items, and a kernel with another tile has them."""

    @property
    def items(self) -> Dim:
        tile, rows, (least, most) = self.tile, product(self.rows), self.row_range
        tiles = ceil_div(rows, tile.height) * ceil_div(self.columns, tile.width)
        items = product(self.batches) * tiles * tile.threads
        items = items if most is None else if_negative(most - rows, 0, items)
        return if_negative(rows - least, 0, items)

    @property
    def flops(self) -> Dim:
        return 2 * product((*self.batches, *self.rows, self.columns, self.depth))

    def emit(self, k: Writer) -> None:
        tile = self.tile
        batches, rows = k.volume(self.batches), k.volume(self.rows)
        columns = k.size(self.columns)
        grid = [batches, ceil_div(rows, tile.height), ceil_div(columns, tile.width)]
        batch, down, across = k.work_group(grid, tile.threads)
        sides = (
            Side(self.left, batch, down * tile.height, tile.height, rows - 1),
            Side(self.right, batch, across * tile.width, tile.width, columns - 1),
        )
        part, y, x = k.position(k.thread, [tile.slices, tile.down, tile.across])
        # Neighbouring threads have neighbouring lines, so their loads coalesce or share no bank.
        lines = (
            [y + n * tile.down for n in range(tile.rows)],
            [x + n * tile.across for n in range(tile.columns)],
        )
        sums = [[k.variable(k.constant(0, self.dtype)) for _ in lines[1]] for _ in lines[0]]
        shared = k.local_array(self.dtype, tile.local_numbers)
        steps = ceil_div(k.size(self.depth), PACK)
        if tile.steps:
            self._sum_in_stages(k, sides, lines, part, steps, sums, shared)
        else:
            self._sum_directly(k, sides, lines, part, steps, sums)
        mine = shared + (part * tile.height + y) * tile.pitch + x
        for r, row in enumerate(sums):
            for c, total in enumerate(row):
                mine[r * tile.down * tile.pitch + c * tile.across] = total.value
        k.barrier()
        self._finish(k, sides, shared)

    def _sum_directly(
        self,
        k: Writer,
        sides: Sequence[Side],
        lines: Sequence[Sequence[Index]],
        part: Index,
        steps: Index,
        sums: list[list[Variable]],
    ) -> None:
        """Each thread loads its own operands, and the cache does the sharing."""
        fetches = [
            [s.operand.line(k, s.batch, k.minimum(s.first + line, s.last)) for line in mine]
            for s, mine in zip(sides, lines, strict=True)
        ]
        burst = self.right.burst
        stride = burst * self.tile.slices

        def add(step: Index, is_valid: Truth, within: int | None = None) -> None:
            left, right = (
                [side.operand.decode(fetch(step, is_valid, within), self.dtype) for fetch in mine]
                for side, mine in zip(sides, fetches, strict=True)
            )
            _accumulate(sums, left, right)

        with k.loop(steps, step=stride, unroll=max(DIRECT_UNROLL // burst, 1)) as first:
            step = first + part * burst
            if burst == 1:  # without a branch, the loads of several turns can start together
                add(step, _is_before(step, steps, stride))
            else:
                with k.when(_is_before(step, steps, stride)):
                    for within in range(burst):
                        add(step, _is_before(step + within, steps, burst), within)

    def _sum_in_stages(
        self,
        k: Writer,
        sides: Sequence[Side],
        lines: Sequence[Sequence[Index]],
        part: Index,
        steps: Index,
        sums: list[list[Variable]],
        shared: Pointer,
    ) -> None:
        """Operands pass through local memory, and the next stage loads while this one is summed."""
        tile = self.tile
        starts = shared, shared + tile.stage * (tile.height + 1) * PACK
        stages = [_Stage(k, *pair, tile, steps) for pair in zip(sides, starts, strict=True)]
        with k.loop(steps, step=tile.stage) as first:
            for stage in stages:
                stage.publish(self.dtype)
            k.barrier()
            for stage in stages:
                stage.fetch(first + tile.stage)
            with k.loop(tile.steps, unroll=tile.steps) as turn:
                left, right = (
                    [stage.pack(part * tile.steps + turn, line).load(PACK) for line in mine]
                    for stage, mine in zip(stages, lines, strict=True)
                )
                _accumulate(sums, left, right)
            k.barrier()

    def _finish(self, k: Writer, sides: Sequence[Side], shared: Pointer) -> None:
        """Add the slices' sums. The threads now lie along the rows, so their stores coalesce."""
        tile, (left, right) = self.tile, sides
        lanes = self.lanes if tile.height * tile.width >= self.lanes * tile.threads else 1
        root = Scope(k, self.epilogue, len(self.batches) + len(self.rows) + 1, lanes)
        root = root.at_leading(k.position(left.batch, k.sizes(self.batches)))
        with k.shared_loop(tile.height * tile.width // lanes, k.thread, tile.threads) as index:
            y, x = k.position(index, [tile.height, tile.width // lanes])
            row, column = left.first + y, right.first + x * lanes
            with k.when((row <= left.last) & (column <= right.last)):
                first = shared + y * tile.pitch + x * lanes
                total = first.load(lanes)
                for part in range(1, tile.slices):
                    total += (first + part * tile.height * tile.pitch).load(lanes)
                if self.bias:
                    total += k.start(self.bias, [left.batch, column]).load(lanes)
                scope, position = root, [*k.position(row, k.sizes(self.rows)), column]
                for axis, coordinate in enumerate(position, len(self.batches)):
                    scope = scope.at(axis, coordinate)
                scope.finish(total)


class _Stage:
    """Some steps of one operand's lines, on their way through registers into local memory."""

    def __init__(self, k: Writer, side: Side, start: Pointer, tile: Tile, steps: Index) -> None:
        self._k, self._side, self._start, self._steps = k, side, start, steps
        packs = side.lines * tile.stage
        self._shares = []
        for first in range(0, packs, tile.threads):
            index = first + k.thread
            if side.operand.has_dense_lines:
                line, step = k.divmod(index, tile.stage)
            else:
                step, line = k.divmod(index, side.lines)
            exists = first + tile.threads <= packs or index < packs
            fetch = side.operand.line(k, side.batch, k.minimum(side.first + line, side.last))
            held = k.variable(fetch(step, (step < steps) & exists))
            self._shares.append((fetch, line, step, exists, held))

    def pack(self, step: Index, line: Index) -> Pointer:
        """A spare pack after each step's lines keeps the steps of one line in different banks."""
        return self._start + step * ((self._side.lines + 1) * PACK) + line * PACK

    def fetch(self, first: Index) -> None:
        for fetch, _, step, exists, held in self._shares:
            held.value = fetch(first + step, (first + step < self._steps) & exists)

    def publish(self, dtype: DType) -> None:
        for _, line, step, exists, held in self._shares:
            with self._k.when(exists):
                self.pack(step, line).store(self._side.operand.decode(held.value, dtype))


def _accumulate(sums: list[list[Variable]], left: list[Register], right: list[Register]) -> None:
    totals = [[total.value for total in row] for row in sums]
    for n in range(PACK):
        totals = [
            [numeric.muladd(a[n], b[n], total) for b, total in zip(right, row, strict=True)]
            for a, row in zip(left, totals, strict=True)
        ]
    for variables, row in zip(sums, totals, strict=True):
        for variable, total in zip(variables, row, strict=True):
            variable.value = total


def _is_before(step: Index, steps: Index, stride: int) -> Truth:
    return stride == 1 or (isinstance(steps, int) and steps % stride == 0) or step < steps
