"""The table of calls that native code walks, as a size program that writes it for any sizes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from nnweave.backend import Limits
from nnweave.compiler import (
    OVERREAD,
    Launch,
    LaunchList,
    LaunchLoop,
    Size,
    SizeFunction,
    SizeProgram,
    SizeProgramBuilder,
    SymbolicSchedule,
    Term,
    round_up,
)
from nnweave.ir import Array, Dim, TensorType, ceil_div, int64
from nnweave.lazy import dataclass
from nnweave.memory import Planner
from nnweave_cpu.runtime.layouts import CHECKPOINT_CYCLES, RAMP_TYPES, Header, LoopEnd, Row

_ASSUMED_TURNS = 4096
"""Of a loop with a flag. It may never end, so its run must count as long and give up the GIL."""
_CYCLES_PER_CALL = 20
_CYCLES_PER_SHARE = 3_000
"""The least work that pays for handing it to another thread."""
_CYCLES_PER_CHUNK = 6_000
"""The least work that is worth stealing."""
_MAX_CHUNKS = 32
_CYCLES_SURE_TO_GAIN = 3_000_000
"""A longer run is always shared."""
_TRIAL_RUNS, _TRIAL_CYCLES = 8, 1_500_000
"""The shortest trial that lets a worker wake and the caches settle."""


@dataclass(frozen=True)
class TableProgram:
    """A table has a `Header`, a `Row` for each call, the `Ramp`s, the offsets of the size tables,
    the dynamic dimensions, and each tensor's bytes and shape. The size tables follow these words.

    The program's inputs are the symbols of kernels, the weights, and the `Header` fields `THREADS`
    (the most to use), `WORKERS` and `CONSTANTS`.
    """

    sizes: SizeProgram
    sources: Array
    """The register of each word."""
    calls: int
    offsets_place: int
    """Of the size tables' offsets. The dynamic dimensions follow them, sorted by name."""
    tensor_places: Sequence[int]
    arena_offsets: Array
    """The registers of the offsets in the arena, for reports."""

    def requiring(self, margins: Iterable[Dim]) -> Self:
        """The program that also refuses sizes for which one of these is negative."""
        b, sources = SizeProgramBuilder(self.sizes), self.sources.copy()
        least = b.minimum(Term(b, int(sources[Header.MARGIN])), *map(b, margins))
        (sources[Header.MARGIN],) = b.registers([least])
        return replace(self, sizes=b.finish(), sources=sources)


def has_native_ramps(function: SizeFunction) -> bool:
    return bool(function.ramps) and function.type.dtype in RAMP_TYPES


def compile_table(
    program: LaunchList, planner: Planner, limits: Limits, broadcasts: Iterable[TensorType]
) -> TableProgram:
    b = SizeProgramBuilder()
    schedule = program.symbolic_schedule(b, planner)
    rows = _Rows(b, schedule)
    rows.add(program.steps, 1)
    words, cycles, shares = rows.words, rows.total_cycles(), b.maximum(1, *rows.shares)
    header: dict[Header, Size] = {Header.END: len(words)}

    native = {buffer: f for buffer, f in program.tables.items() if has_native_ramps(f)}
    for buffer, function in native.items():
        words += _ramps(b, function, schedule.offsets[buffer])
    header[Header.RAMPS_END] = offsets_place = len(words)
    words += (schedule.offsets[buffer] for buffer in program.tables)

    tensors = (*program.inputs, *program.outputs)
    records = [[b(type_.nbytes), *map(b, type_.shape)] for type_ in tensors]
    margins = [b(function.margin) for function in native.values()]
    margins += (limits.tensor_bytes - _nominal_bytes(b, x) for x in (*tensors, *broadcasts))
    for function in program.tables.values():
        for dim in function.sizes:  # Python needs them all
            b(dim)
    words += b.symbols()
    tensor_places = []
    for record in records:
        tensor_places.append(len(words))
        words += record

    arena, local = round_up(schedule.arena_bytes), round_up(schedule.local_bytes)
    scratch, start = arena + shares * local, round_up(len(words) * int64.itemsize)
    memory = sum((b(y.nbytes) for y in program.outputs), scratch + schedule.table_bytes)
    trial_runs = b.maximum(_TRIAL_RUNS, b.divide(_TRIAL_CYCLES, cycles))
    header |= {
        Header.CYCLES: b.minimum(cycles, 2**62),
        Header.THREADS: shares,
        Header.WORKERS: b.input(Header.WORKERS),
        Header.ARENA_BYTES: arena,
        Header.LOCAL_BYTES: local,
        Header.SCRATCH_BYTES: scratch,
        Header.CONSTANTS: b.input(Header.CONSTANTS),
        Header.TABLES: start,
        Header.BYTES: start + schedule.table_bytes + OVERREAD,
        Header.MARGIN: b.minimum(limits.memory_bytes - memory, *margins),
        Header.TRIAL_RUNS: b.if_less(
            1, shares, b.if_less(cycles, _CYCLES_SURE_TO_GAIN, trial_runs, 0), 0
        ),
    }
    words[: len(Header)] = (header.get(field, 0) for field in Header)
    sources, calls = b.registers(words), len(schedule.rows)
    offsets = b.registers(schedule.offsets[buffer] for buffer in program.arena_buffers)
    return TableProgram(b.finish(), sources, calls, offsets_place, tensor_places, offsets)


def _nominal_bytes(b: SizeProgramBuilder, type_: TensorType) -> Size:
    """As limits count them: a size of 0 counts as 1."""
    return math.prod((b.maximum(b(dim), 1) for dim in type_.shape), start=type_.dtype.itemsize)


def _ramps(b: SizeProgramBuilder, function: SizeFunction, offset: Size) -> Iterator[Size]:
    dtype = function.type.dtype
    for start, step, count, repeats in function.ramps:
        yield from (offset, RAMP_TYPES.index(dtype), b(start), step, b(count), repeats)
        offset += b(count) * dtype.itemsize


class _Rows:
    """The words of a table up to the end of its rows."""

    def __init__(self, b: SizeProgramBuilder, schedule: SymbolicSchedule) -> None:
        self._b, self._numbers, self._offsets = b, enumerate(schedule.rows), schedule.offsets
        self._threads = b.input(Header.THREADS)
        self._splits: dict[tuple[Size, Size], tuple[Size, ...]] = {}
        self._cycles: Counter[Size] = Counter()
        self.words: list[Size] = [0] * len(Header)
        self.shares: list[Size] = []

    def add(self, steps: Sequence[Launch | LaunchLoop], repeats: Size) -> list[Size]:
        """Append a `Row` for each call and a `LoopEnd` after each loop's, and give their items."""
        b, words, all_items = self._b, self.words, []
        for step in steps:
            start = len(words)
            if isinstance(step, LaunchLoop):
                count = b.maximum(b(step.count), 0)
                inner = self.add(step.body, repeats * (_ASSUMED_TURNS if step.flag else count))
                # A loop without work would never come to a checkpoint.
                count = b.if_less(0, b.maximum(0, *inner), count, 0)
                if len(words) > start:
                    flag = self._offsets[step.flag] if step.flag else -1
                    words += (0, len(words) + len(LoopEnd), start, count, step.counter, flag)
                all_items += inner
                continue
            index, (items, cycles, *parameters) = next(self._numbers)
            if (items := b.if_less(0, repeats, b.maximum(items, 0), 0)) != 0:
                cycles += _CYCLES_PER_CALL
                following = start + len(Row) + len(parameters)
                words += (b.input(step.kernel), following, index, items)
                words += (*self._split(items, cycles), *parameters)
                self._cycles[b.if_less(0, items, repeats * cycles, 0)] += 1
                all_items.append(items)
        return all_items

    def total_cycles(self) -> Size:
        total: Size = 0
        for cycles, calls in self._cycles.items():
            total = self._b.multiply_add(cycles, calls, total)
        return total

    def _split(self, items: Size, cycles: Size) -> tuple[Size, ...]:
        """The fields of a `Row` from `STRETCH` to `CHUNKS`."""
        b, key = self._b, (items, cycles)
        if key not in self._splits:
            each = ceil_div(items, b.maximum(ceil_div(cycles, CHECKPOINT_CYCLES), 1))
            items = items if each == items else b.minimum(each * self._threads, items)
            cycles = b.minimum(cycles, CHECKPOINT_CYCLES)
            most = b.minimum(items, cycles // _CYCLES_PER_SHARE)
            shares: Size = 1
            chunks: Size = 1
            if isinstance(most, Term) or most > 1:
                shares = b.maximum(b.minimum(most, self._threads), 1)
                chunks = b.minimum(items, cycles // _CYCLES_PER_CHUNK) // shares
                chunks = b.minimum(b.maximum(chunks, 1), _MAX_CHUNKS)
            self._splits[key] = items, cycles, shares, chunks
            self.shares.append(shares)
        return self._splits[key]
