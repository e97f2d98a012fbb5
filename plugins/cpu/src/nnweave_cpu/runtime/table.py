"""A schedule as the int64 words that native code walks: a header, then rows."""

from array import array
from collections.abc import Sequence

from nnweave.compiler import BoundLaunch, BoundLoop, LaunchSchedule, round_up
from nnweave.ir import ceil_div
from nnweave.platform import allowed_cpus
from nnweave_cpu.runtime.layouts import CHECKPOINT_CYCLES, MAX_THREADS, Header, LoopEnd, Row
from nnweave_cpu.runtime.library import Library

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


class CallTable:
    """The encoded schedule. It keeps alive all that its words point to."""

    def __init__(self, schedule: LaunchSchedule, library: Library, threads: int) -> None:
        self.schedule, self.library = schedule, library
        self.calls: list[BoundLaunch] = []
        self.repeats: list[int] = []
        """How often each of the calls runs."""
        self.cycles = 0
        cpus = min(allowed_cpus(), MAX_THREADS)
        self._threads = min(threads, cpus)
        self._most_shares = 1
        words = [0] * len(Header)
        self._encode(schedule.steps, 1, words)
        arena, local = round_up(schedule.arena_bytes), round_up(schedule.local_bytes)
        self.scratch_bytes = arena + self._most_shares * local
        words[Header.END] = len(words)
        words[Header.CYCLES] = min(self.cycles, 2**62)
        words[Header.THREADS] = self._most_shares
        words[Header.WORKERS] = cpus - 1
        words[Header.ARENA_BYTES] = arena
        words[Header.LOCAL_BYTES] = local
        words[Header.CONSTANTS] = schedule.constants.ctypes.data
        words[Header.TABLES] = schedule.tables.ctypes.data
        if self._most_shares > 1 and self.cycles < _CYCLES_SURE_TO_GAIN:
            words[Header.TRIAL_RUNS] = max(_TRIAL_RUNS, _TRIAL_CYCLES // self.cycles)
        self._words = array("q", words)
        self.address = self._words.buffer_info()[0]

    def _encode(
        self, steps: Sequence[BoundLaunch | BoundLoop], repeats: int, words: list[int]
    ) -> None:
        """Append a `Row` for each call that has work, and a `LoopEnd` after each loop's rows."""
        row_words, address = len(Row), self.library.address
        for step in steps:
            start = len(words)
            if isinstance(step, BoundLoop):
                self._encode(step.body, repeats * max(step.count, 0), words)
                if len(words) > start:
                    words += (0, len(words) + len(LoopEnd), start, step.count, step.counter)
                continue
            if repeats and step.items > 0:
                following = start + row_words + len(step.parameters)
                cycles = step.cycles + _CYCLES_PER_CALL
                stretch = self._stretch(step.items, cycles)
                words += (address(step.kernel), following, len(self.calls), step.items, *stretch)
                words += self._split(*stretch) if self._threads > 1 else (1, 1)
                words += step.parameters
                self.cycles += repeats * cycles
            self.calls.append(step)
            self.repeats.append(repeats)

    def _stretch(self, items: int, cycles: int) -> tuple[int, int]:
        """The items of a call that run without a chance to stop, and their cycles."""
        if cycles <= CHECKPOINT_CYCLES:
            return items, cycles
        each = ceil_div(items * CHECKPOINT_CYCLES, cycles)
        return min(each * self._threads, items), CHECKPOINT_CYCLES

    def _split(self, items: int, cycles: int) -> tuple[int, int]:
        """The number of shares, and of chunks in each."""
        shares = min(self._threads, items, cycles // _CYCLES_PER_SHARE)
        if shares < 2:
            return 1, 1
        self._most_shares = max(self._most_shares, shares)
        chunks = min(items, cycles // _CYCLES_PER_CHUNK) // shares
        return shares, min(max(chunks, 1), _MAX_CHUNKS)
