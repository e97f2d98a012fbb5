"""Kernels in which several threads, the sharers, fold one line or one set of axes together."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nnweave.compiler import Access, Walk
from nnweave.compiler.dsl import Index, Register, mathlib, numeric
from nnweave.compiler.kernels import Fold, Folder, FusedExpression, Line, Reader, Scope, Statistic
from nnweave.ir import Dim, Shape, ceil_div, float32, int64, product
from nnweave_opencl.kernels.writer import GpuKernel, Writer

UNROLL = 8
RUN = 32
"""A float32 sum starts afresh after so many terms, or each would round against a large total."""


def fold_share(
    k: Writer,
    fold: Fold,
    count: Index,
    read: Callable[[Index], Register],
    sharer: Index,
    sharers: int,
    lanes: int = 1,
) -> Register:
    """Fold every `sharers`-th of `count` vectors, from the one numbered `sharer`."""

    def run(first: Index, length: Index) -> Register:
        part = k.variable(fold.identity(k, lanes))
        if isinstance(length, int) and length <= UNROLL * sharers:
            loop = k.shared_loop(length, sharer, sharers, UNROLL)
        else:
            loop = k.loop(length, start=sharer, step=sharers, unroll=UNROLL)
        with loop as index:
            part.value = fold.combine(part.value, read(first + index))
        return part.value

    span = RUN * sharers
    if (fold.kind, fold.dtype) != ("sum", float32) or (isinstance(count, int) and count <= span):
        return run(0, count)
    # What each addition of a run loses is kept, so the total is right however many there are.
    total, lost = (k.variable(fold.identity(k, lanes)) for _ in range(2))
    with k.loop(count, step=span) as first:
        old, new = total.value, run(first, k.minimum(count - first, span))
        total.value = both = old + new
        taken = both - old
        lost.value += (old - (both - taken)) + (new - taken)
    return total.value + k.select(lost.value.is_nan(), 0, lost.value)


@dataclass(frozen=True)
class Reduce(GpuKernel):
    """`space` is that of the result; `loops` go over what is folded."""

    space: Shape
    source: Access
    loops: tuple[Walk, ...]
    fold: Fold
    epilogue: FusedExpression
    results: int
    """The results of each work-group."""
    sharers: int
    parts: int = 1
    """The work-groups that share a result. Each has its own place on the epilogue's first axis."""

    @property
    def items(self) -> Dim:
        groups = self.parts * ceil_div(product(self.space), self.results)
        return groups * self.results * self.sharers

    @property
    def flops(self) -> Dim:
        return product(self.space) * product(extent for extent, _ in self.loops)

    def emit(self, k: Writer) -> None:
        fold, sizes = self.fold, k.sizes(self.space)
        results = k.volume(self.space)
        grid = [self.parts, ceil_div(results, self.results)]
        part, group = k.work_group(grid, self.results * self.sharers)
        # Neighbouring threads read neighbouring numbers.
        if self.loops[-1].stride == 1:
            result, sharer = k.position(k.thread, [self.results, self.sharers])
            apart = 1
        else:
            sharer, result = k.position(k.thread, [self.sharers, self.results])
            apart = self.results
        result += group * self.results
        position = k.position(k.minimum(result, results - 1), sizes)
        start = k.start(self.source, position)
        count = k.volume([extent for extent, _ in self.loops])

        def read(index: Index) -> Register:
            return fold.read(k.walk(start, index, self.loops), 1, 1)

        first, step = part * self.sharers + sharer, self.parts * self.sharers
        share = fold_share(k, fold, count, read, first, step)
        total = k.combined(share, fold.combine, self.sharers, apart)
        with k.when((result < results) & (sharer < 1)):
            Scope(k, self.epilogue, 1 + len(sizes), 1).at_leading([part, *position]).finish(total)


@dataclass(frozen=True)
class LineKernel(GpuKernel):
    """Lines run along the last axis. Each has a work-group of sharers, or one thread."""

    space: Shape
    sharers: int

    @property
    def items(self) -> Dim:
        return product(self.space[:-1]) * self.sharers

    def emit(self, k: Writer) -> None:
        *outer, size = k.sizes(self.space)
        if self.sharers > 1:
            position = k.work_group(outer, self.sharers)
            self.emit_line(k, position, size, k.thread)
        else:
            with k.each_item(outer) as position:
                self.emit_line(k, position, size, 0)

    @abstractmethod
    def emit_line(self, k: Writer, position: list[Index], size: Index, sharer: Index) -> None: ...

    def _fold(
        self, k: Writer, size: Index, sharer: Index, lanes: int, fold: Fold, read: Reader
    ) -> Register:
        def vector(index: Index) -> Register:
            return read(index * lanes, lanes)

        share = fold_share(k, fold, size // lanes, vector, sharer, self.sharers, lanes)
        total = k.combined(numeric.across(share, fold.combine), fold.combine, self.sharers)
        return total.splat(lanes)


@dataclass(frozen=True)
class Softmax(Statistic):
    """It computes each power twice, which costs a GPU less than keeping them."""

    beta: float

    def prepare(self, k: Writer, size: Index, read: Reader, fold: Folder, stride: int) -> Reader:
        top = fold(Fold("max", float32, skip_nan=True), read)

        def power(index: Index, count: Index) -> Register:
            return mathlib.softmax_weight(read(index, count) - top, self.beta)

        scale = 1.0 / fold(Fold("sum", float32), power)
        return lambda index, count: power(index, count) * scale


@dataclass(frozen=True)
class Rows(LineKernel):
    """Softmax or normalisation."""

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

    def emit_line(self, k: Writer, position: list[Index], size: Index, sharer: Index) -> None:
        lanes = self.lanes
        read = partial(Line(k, self.source, position).vector, lanes)
        fold = partial(self._fold, k, size, sharer, lanes)
        result = self.statistic.prepare(k, size, read, fold, stride=1)
        scope = Scope(k, self.epilogue, len(self.space), lanes).at_leading(position)
        with k.shared_loop(size // lanes, sharer, self.sharers) as vector:
            scope.at(len(position), vector * lanes).finish(result(vector * lanes, lanes))


@dataclass(frozen=True)
class ArgExtreme(LineKernel):
    """One pass finds the extreme, and a second its place."""

    tensors: tuple[Access, ...]
    largest: bool
    last: bool

    def emit_line(self, k: Writer, position: list[Index], size: Index, sharer: Index) -> None:
        source, target = (Line(k, access, position) for access in self.tensors)
        fold = partial(self._fold, k, size, sharer, 1)
        extreme = fold(Fold("max" if self.largest else "min", source.dtype), lambda n, _: source[n])
        among = Fold("max" if self.last else "min", k.index_dtype)

        def place_if_extreme(index: Index, _: Index) -> Register:
            value = source[index]
            holds = value.equals(extreme) | value.is_nan()  # with a NaN, that is the extreme
            return k.select(holds, index, among.identity(k, 1))

        found = fold(among, place_if_extreme)
        with k.when(sharer < 1):
            target[0] = found.astype(int64)
