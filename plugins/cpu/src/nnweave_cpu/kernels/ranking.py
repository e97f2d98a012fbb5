"""The best few elements of each line, found by integer keys that sort as the elements do."""

from collections.abc import Iterable

from nnweave.compiler.dsl import Index, Pointer, Register, Variable, may_hold, numeric
from nnweave.compiler.kernels import Line, LineKernel
from nnweave.ir import MAX_EXTENT, Dim, DType, float32, int32, int64, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives

_NO_KEY = -(2**31)
"""Less than the key of any element."""
_NAN_KEY = 0x7FC00000
_MIN_ROOM = 64


def has_keys(dtype: DType) -> bool:
    return dtype == float32 or (dtype.kind != "f" and dtype.itemsize < int32.itemsize)


def _require_short(k: Writer, extent: Index) -> None:
    """Positions are int32. Only a product of dimensions can be longer."""
    if may_hold(extent > MAX_EXTENT):
        k.fail_if(k.as_register(extent) > MAX_EXTENT)


def _keys(x: Register, largest: bool, nan_wins: bool) -> Register:
    """Greater for a better element, and equal for both zeros."""
    if x.dtype != float32:
        return x.astype(int32) if largest else -x.astype(int32)
    bits = ((x if largest else -x) + 0.0).view(int32)
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
    return x.k.select(x.is_nan(), x.k.constant(_NAN_KEY if nan_wins else -_NAN_KEY, int32), keys)


@dataclass(frozen=True)
class Insertion(LineKernel):
    """Each lane keeps its line's best `count` in order, in registers.

    The tensors are the source, perhaps the values, and the positions.
    """

    count: int
    largest: bool
    nan_wins: bool
    last: bool = False
    """Whether a tie goes to the later position."""

    @property
    def cycles(self) -> Dim:
        return product(self.space) * (4 + 2 * self.count) // self.lanes

    def emit_line(self, k: Writer, extent: Index, lines: list[Line]) -> None:
        source, *values, positions = lines
        _require_short(k, extent)
        empty = [(_NO_KEY, int32), (0, int32), *((0, line.dtype) for line in values)]
        ranks = [
            [k.variable(k.constant(*field, self.lanes)) for field in empty]
            for _ in range(self.count)
        ]
        with k.loop(extent) as index:
            x = source[index]
            key = _keys(x, self.largest, self.nan_wins)
            new = moving = [key, k.as_register(index).astype(int32), x][: len(empty)]
            for rank in ranks:
                old = [field.value for field in rank]
                wins = key >= old[0] if self.last else key > old[0]
                for field, above, stays in zip(rank, moving, old, strict=True):
                    field.value = k.select(wins, above, stays)
                moving = [k.select(wins, *pair) for pair in zip(old, new, strict=True)]
        for place, (_, position, *value) in enumerate(ranks):
            positions[place] = position.value.astype(int64)
            for line, field in zip(values, value, strict=True):
                line[place] = field.value


@dataclass(frozen=True)
class Shortlist(LineKernel):
    """Collects the elements that beat the `count`-th best so far, and sorts them when it is full.

    An entry is a key above an inverted position, so no two are equal and ties go to the earlier.
    """

    count: Dim
    largest: bool

    @property
    def cycles(self) -> Dim:
        return self.items * (self.space[-1] // 2 + 100 * self.count + 200)

    @property
    def local_bytes(self) -> Dim:
        return (4 * self.count + _MIN_ROOM) * int64.itemsize

    def emit_line(self, k: Writer, extent: Index, lines: list[Line]) -> None:
        source, values, positions = lines
        _require_short(k, extent)
        lanes, count, entries = k.isa.lanes, k.size(self.count), k.local.view(int64)
        room = _power_of_two(k, 2 * count, _MIN_ROOM)
        index, used = k.variable(0), k.variable(0)
        bar = k.variable(k.constant(_NO_KEY, int32))

        def collect(taken: Index) -> None:
            keys = _keys(source.vector(lanes, index.value, taken), self.largest, self.largest)
            passes = (keys > bar.value) & k.first_lanes(taken, lanes)
            with k.when(numeric.any_lane(passes)):
                places = k.lane_numbers(lanes) + index.value.astype(int32)
                high, low = (primitives.compress(x, passes).astype(int64) for x in (keys, places))
                (entries + used.value).store(high << 32 | low ^ 0x7FFFFFFF)
                used.value += numeric.across(passes.astype(int32), Register.__add__).astype(int64)
            index.value += taken

        with k.loop_while(lambda: (index.value < extent) & (count > 0)):
            with k.loop_while(
                lambda: (index.value + lanes <= extent) & (used.value + lanes <= room)
            ):
                collect(lanes)
            with k.when((index.value < extent) & (used.value + lanes <= room)):
                collect(extent - index.value)
            _sort(k, entries, used, lanes)
            used.value = count
            bar.value = (entries[count - 1] >> 32).astype(int32)
        with k.loop(count) as rank:
            position = ~entries[rank] & 0x7FFFFFFF
            positions[rank], values[rank] = position, source[position]


def _power_of_two(k: Writer, at_least: Index, start: int) -> Register:
    power = k.variable(start)
    with k.loop_while(lambda: power.value < at_least):
        power.value *= 2
    return power.value


def _sort(k: Writer, entries: Pointer, used: Variable, lanes: int) -> None:
    """Batcher's bitonic network, greatest first. It has no branch that depends on the entries."""
    size = _power_of_two(k, used.value, lanes)
    with k.loop(size, start=used.value) as spare:
        entries[spare] = -(2**63)

    def within_vectors(partners: Iterable[int]) -> None:
        with k.loop(size, step=lanes) as start:
            x = (entries + start).load(lanes)
            for flipped in partners:
                other = x.shuffle([lane ^ flipped for lane in range(lanes)])
                picks = [lane + lanes * (lane > lane ^ flipped) for lane in range(lanes)]
                x = k.maximum(x, other).shuffle(picks, k.minimum(x, other))
            (entries + start).store(x)

    def between_vectors(distance: Register, mirrored: bool) -> None:
        order = range(lanes)[:: -1 if mirrored else 1]
        with k.loop(size >> 1, step=lanes) as pair:
            start = (-distance & pair) + pair
            first = entries + start
            second = entries + (start ^ (2 * distance - lanes if mirrored else distance))
            a, b = first.load(lanes), second.load(lanes).shuffle(order)
            first.store(k.maximum(a, b))
            second.store(k.minimum(a, b).shuffle(order))

    def halvings(run: int) -> list[int]:
        return [run >> level for level in range(1, run.bit_length())]

    within_vectors(step for run in halvings(lanes)[::-1] for step in (2 * run - 1, *halvings(run)))
    run = k.variable(lanes)
    with k.loop_while(lambda: run.value < size):
        between_vectors(run.value, mirrored=True)
        distance = k.variable(run.value >> 1)
        with k.loop_while(lambda: distance.value >= lanes):
            between_vectors(distance.value, mirrored=False)
            distance.value >>= 1
        within_vectors(halvings(lanes))
        run.value *= 2
