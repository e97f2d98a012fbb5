"""Sums, products and extremes over any axes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import reduce

from nnweave.compiler import Access, Walk
from nnweave.compiler.dsl import Index, Pointer, Register, may_hold, numeric
from nnweave.compiler.kernels import Fold, FusedExpression, Kernel, Scope
from nnweave.ir import Dim, Shape, ceil_div, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer, lanes_in_use

PARTIALS = 4
"""Independent partial results, which hide the latency of combining."""


class LineFold:
    """Folds vectors from along lines into one number."""

    def __init__(self, k: Writer, fold: Fold, lanes: int, partials: int = PARTIALS) -> None:
        self._k, self._fold, self._lanes = k, fold, lanes
        self._partials = [k.variable(fold.identity(k, lanes)) for _ in range(partials)]

    def take(self, extent: Index, read: Callable[[Index, Index], Register]) -> None:
        """Add a line, whose vectors `read(index, count)` gives."""
        k, lanes, combine = self._k, self._lanes, self._fold.combine
        width = lanes * len(self._partials)
        bulk = extent - extent % width if width > lanes else 0
        if may_hold(bulk > 0):
            with k.loop(bulk, step=width) as start:
                for n, partial in enumerate(self._partials):
                    partial.value = combine(partial.value, read(start + n * lanes, lanes))
        first = self._partials[0]
        for index, count in k.strips(extent, lanes, start=bulk):
            value = self._fold.neutral_past(k, read(index, count), count)
            first.value = combine(first.value, value)

    def total(self) -> Register:
        combine = self._fold.combine
        merged = reduce(combine, (part.value for part in self._partials))
        return numeric.across(merged, combine).astype(self._fold.dtype)


@contextmanager
def _nested(k: Writer, start: Pointer, loops: Iterable[Sequence[Index]]) -> Iterator[Pointer]:
    """A loop for each count and stride."""
    with ExitStack() as stack:
        for count, stride in loops:
            start += stack.enter_context(k.loop(count)) * stride
        yield start


@dataclass(frozen=True)
class Reduce(Kernel):
    """`space` is that of the result; `loops` go over what is folded."""

    space: Shape
    source: Access
    loops: tuple[Walk, ...]
    fold: Fold
    lanes: int
    epilogue: FusedExpression

    @property
    def flops(self) -> Dim:
        return product(self.space) * product(count for count, _ in self.loops)

    @property
    def cycles(self) -> Dim:
        return self.flops // self.lanes + self.items * 10

    def _outer_loops(self, k: Writer, start: Pointer) -> AbstractContextManager[Pointer]:
        return _nested(k, start, [k.sizes(loop) for loop in self.loops[:-1]])


@dataclass(frozen=True)
class ReduceLines(Reduce):
    """Lanes run along the innermost folded axis. An item is one result."""

    @property
    def items(self) -> Dim:
        return product(self.space)

    def emit(self, k: Writer) -> None:
        root = Scope(k, self.epilogue, len(self.space), 1)
        extent, stride = k.sizes(self.loops[-1])
        with k.each_item(k.sizes(self.space)) as position:
            folded = LineFold(k, self.fold, self.lanes)
            with self._outer_loops(k, k.start(self.source, position)) as line:
                folded.take(
                    extent, lambda i, n: self.fold.read(line + i * stride, self.lanes, n, stride)
                )
            root.at_leading(position).finish(folded.total())


@dataclass(frozen=True)
class ReduceColumns(Reduce):
    """Lanes run along the result's last axis. An item is `vectors` vectors of it."""

    vectors: int

    @property
    def items(self) -> Dim:
        return product(self.space[:-1]) * ceil_div(self.space[-1], self.lanes * self.vectors)

    def emit(self, k: Writer) -> None:
        *outer, columns = k.sizes(self.space)
        lanes, width = self.lanes, self.lanes * self.vectors
        root = Scope(k, self.epilogue, len(self.space), lanes)
        with k.each_item([*outer, ceil_div(columns, width)]) as (*position, block):
            scope, left = root.at_leading(position), block * width
            right = k.minimum(left + width, columns)
            for column, count in k.strips(right, width, start=left, extent=columns):
                if isinstance(count, int):
                    counts = lanes_in_use(count, lanes)
                else:
                    assert self.vectors == 1
                    counts = [count]
                totals = self._fold_columns(k, k.start(self.source, [*position, column]), counts)
                for v, total in enumerate(totals):
                    scope.at(len(outer), column + v * lanes, counts[v]).finish(total)

    def _fold_columns(self, k: Writer, start: Pointer, counts: list[Index]) -> list[Register]:
        fold, lanes, step = self.fold, self.lanes, self.source.strides[-1]
        depth = max(PARTIALS // len(counts), 1)
        partials = [[k.variable(fold.identity(k, lanes)) for _ in counts] for _ in range(depth)]
        extent, stride = self.loops[-1]

        def take(row: Pointer, part: int) -> None:
            for v, (total, count) in enumerate(zip(partials[part], counts, strict=True)):
                value = fold.read(k.advance(row, v * lanes, step), lanes, count, k.size(step))
                total.value = fold.combine(total.value, value)

        with self._outer_loops(k, start) as top:
            for first, count in k.strips(k.size(extent), depth):
                corner = k.advance(top, first, stride)
                if isinstance(count, int):
                    for part in range(count):
                        take(k.advance(corner, part, stride), part)
                else:
                    with k.loop(count) as row:
                        take(k.advance(corner, row, stride), 0)
        return [
            reduce(fold.combine, (total.value for total in column)).astype(fold.dtype)
            for column in zip(*partials, strict=True)
        ]


@dataclass(frozen=True)
class ReduceParts(Kernel):
    """Folds each of `parts` stretches of the first loop, in several ways at once.

    An item is one stretch for one result. A target's first axis counts the stretches.
    """

    space: Shape
    source: Access
    loops: tuple[Walk, ...]
    folds: tuple[Fold, ...]
    targets: tuple[Access, ...]
    parts: int
    lanes: int

    @property
    def items(self) -> Dim:
        return product(self.space) * self.parts

    @property
    def cycles(self) -> Dim:
        return (
            product(self.space) * product(n for n, _ in self.loops) * len(self.folds) // self.lanes
        )

    def emit(self, k: Writer) -> None:
        loops, lanes = [k.sizes(loop) for loop in self.loops], self.lanes
        (extent, stride), unit = loops[0], lanes if len(loops) == 1 else 1
        stretch = ceil_div(extent, self.parts * unit) * unit
        with k.each_item([*k.sizes(self.space), self.parts]) as (*position, part):
            first = k.minimum(part * stretch, extent)
            *outer, (length, step) = [k.minimum(stretch, extent - first), stride], *loops[1:]
            totals = [k.variable(fold.identity(k, lanes)) for fold in self.folds]
            with _nested(k, k.start(self.source, position) + first * stride, outer) as line:
                for index, count in k.strips(length, lanes):
                    x = (line + index * step).load(lanes, count, step)
                    for fold, total in zip(self.folds, totals, strict=True):
                        total.value = fold.combine(total.value, fold.neutral_past(k, x, count))
            for fold, total, target in zip(self.folds, totals, self.targets, strict=True):
                result = numeric.across(total.value, fold.combine).astype(fold.dtype)
                k.start(target, [part, *position]).store(result)


@dataclass(frozen=True)
class ReduceExpression(Kernel):
    """Folds an expression as it is computed. Lanes run along the last axis of the result's `space`.

    The axes of `terms` are those before it, the `folded` ones, and that last. An item is a line.
    """

    space: Shape
    folded: Shape
    terms: FusedExpression
    fold: Fold
    lanes: int
    epilogue: FusedExpression

    @property
    def items(self) -> Dim:
        return product(self.space[:-1])

    @property
    def flops(self) -> Dim:
        return product(self.space) * product(self.folded)

    @property
    def cycles(self) -> Dim:
        return self.flops * self.terms.cost // 32 + self.items * 20

    def emit(self, k: Writer) -> None:
        *outer, columns = k.sizes(self.space)
        terms = Scope(k, self.terms, len(self.space) + len(self.folded), self.lanes)
        results = Scope(k, self.epilogue, len(self.space), self.lanes)
        with k.each_item(outer) as position:
            line, finished = terms.at_leading(position), results.at_leading(position)
            for column, count in k.strips(columns, self.lanes):
                total = k.variable(self.fold.identity(k, self.lanes))
                scope = line.at(line.last_axis, column, count)
                with ExitStack() as loops:
                    for axis, extent in enumerate(k.sizes(self.folded), len(outer)):
                        scope = scope.at(axis, loops.enter_context(k.loop(extent)))
                    total.value = self.fold.combine(total.value, scope.compute(total.value))
                finished.at(len(outer), column, count).finish(total.value.astype(self.fold.dtype))
