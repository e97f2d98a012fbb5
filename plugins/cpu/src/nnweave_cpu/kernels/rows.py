"""Softmax and normalisation: float32 kernels that pass over a line a few times while it is hot."""

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Register, mathlib
from nnweave.compiler.kernels import Fold, Folder, FusedExpression, Kernel, Reader, Scope, Statistic
from nnweave.ir import Dim, Shape, ceil_div, float32, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.reduce import LineFold
from nnweave_cpu.kernels.writer import Writer


@dataclass(frozen=True)
class Softmax(Statistic):
    beta: float

    def prepare(self, k: Writer, size: Index, read: Reader, fold: Folder, stride: int) -> Reader:
        # A NaN still reaches every result, through the sum.
        top = fold(Fold("max", float32, skip_nan=True), read)
        powers = k.local.view(float32)

        def exponentiate(index: Index, count: Index) -> Register:
            distance = read(index, count) - top
            power = mathlib.exp_of_negative(distance if self.beta == 1 else distance * self.beta)
            (powers + index * stride).store(power)
            return power

        scale = 1.0 / fold(Fold("sum", float32), exponentiate)
        return lambda index, _: (powers + index * stride).load(top.lanes) * scale


@dataclass(frozen=True)
class LogSoftmax(Statistic):
    """The peak's own 1 is kept out of the sum, so that a result near 0 has its digits."""

    def prepare(self, k: Writer, size: Index, read: Reader, fold: Folder, stride: int) -> Reader:
        top = fold(Fold("max", float32, skip_nan=True), read)

        def below_peak(index: Index, count: Index) -> Register:
            distance = read(index, count) - top
            return k.select(distance.equals(0), 0, mathlib.exp_of_negative(distance))

        def at_peak(index: Index, count: Index) -> Register:
            return k.select(read(index, count).equals(top), top.like(1), 0)

        others, peaks = (fold(Fold("sum", float32), each) for each in (below_peak, at_peak))
        excess = others + (peaks - 1)
        is_one_line = stride == 1  # so that all lanes are alike
        logarithm = mathlib.log1p(excess[0] if is_one_line else excess).splat(top.lanes)
        return lambda index, count: read(index, count) - top - logarithm


@dataclass(frozen=True)
class LineStatistic(Kernel):
    space: Shape
    source: Access
    statistic: Statistic
    lanes: int
    epilogue: FusedExpression

    @property
    def name(self) -> str:
        return type(self.statistic).__name__.lower()

    @property
    def flops(self) -> Dim:
        return 5 * product(self.space)

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (8 + self.epilogue.cost) // 8 + self.items * 40


@dataclass(frozen=True)
class AlongRows(LineStatistic):
    """Lines and lanes both run along the last axis. An item is one line."""

    @property
    def items(self) -> Dim:
        return product(self.space[:-1])

    @property
    def local_bytes(self) -> Dim:
        kept = isinstance(self.statistic, Softmax)
        return (self.space[-1] + self.lanes) * float32.itemsize if kept else 0

    def emit(self, k: Writer) -> None:
        *outer, size = k.sizes(self.space)
        root = Scope(k, self.epilogue, len(self.space), self.lanes)
        step = k.size(self.source.strides[-1])

        def fold(kind: Fold, read: Reader) -> Register:
            vectors = self.space[-1] // self.lanes
            folded = LineFold(k, kind.for_steps(vectors), self.lanes, partials=1)
            folded.take(size, read)
            return folded.total().splat(self.lanes)

        with k.each_item(outer) as position:
            row, scope = k.start(self.source, position), root.at_leading(position)

            def read(index: Index, count: Index) -> Register:
                return (row + index * step).load(self.lanes, count, step)

            result = self.statistic.prepare(k, size, read, fold, stride=1)
            for index, count in k.strips(size, self.lanes):
                scope.at(len(outer), index, count).finish(result(index, count))


@dataclass(frozen=True)
class DownColumns(LineStatistic):
    """Lines run along the last axis but one, and each lane has its own. An item is one vector."""

    @property
    def items(self) -> Dim:
        return product(self.space[:-2]) * ceil_div(self.space[-1], self.lanes)

    @property
    def local_bytes(self) -> Dim:
        kept = isinstance(self.statistic, Softmax)
        return self.space[-2] * self.lanes * float32.itemsize if kept else 0

    def emit(self, k: Writer) -> None:
        *outer, _, columns = k.sizes(self.space)
        root = Scope(k, self.epilogue, len(self.space), self.lanes)
        with k.each_item([*outer, ceil_div(columns, self.lanes)]) as (*position, block):
            left = block * self.lanes
            right = k.minimum(left + self.lanes, columns)
            for column, count in k.strips(right, self.lanes, start=left, extent=columns):
                scope = root.at_leading(position).at(len(outer) + 1, column, count)
                self._emit_lines(k, scope, [*position, 0, column], count)

    def _emit_lines(self, k: Writer, scope: Scope, corner: list[Index], count: Index) -> None:
        top, size = k.start(self.source, corner), k.size(self.space[-2])
        down, across = self.source.strides[-2:]

        def read(index: Index, used: Index) -> Register:
            return k.advance(top, index, down).load(self.lanes, used, k.size(across))

        def fold(kind: Fold, reader: Reader) -> Register:
            total = k.variable(kind.for_steps(self.space[-2]).identity(k, self.lanes))
            with k.loop(size) as index:
                total.value = kind.combine(total.value, reader(index, count))
            return total.value.astype(kind.dtype)

        result = self.statistic.prepare(k, size, read, fold, stride=self.lanes)
        with k.loop(size) as index:
            scope.at(len(corner) - 2, index).finish(result(index, count))
