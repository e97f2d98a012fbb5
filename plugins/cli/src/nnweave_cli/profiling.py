"""Profiles a session, and describes the rows for people."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import nnweave
from nnweave.ir import Array, Origin
from nnweave_builtin.observers import Profiler, ProfileRow, Tracer
from nnweave_cli.console import duration

__all__ = ["measure", "number"]

MIN_RUNS = 3
MAX_LISTED = 3


@dataclass(frozen=True)
class Lane:
    name: str
    busy_ns: int
    share: float


@dataclass(frozen=True)
class Profile:
    profiler: Profiler
    rows: list[ProfileRow]
    tracer: Tracer
    """Holds one run: the least disturbed of a few."""
    seconds: float
    """The mean time of a whole run. The rows' times may overlap, and leave out the dispatch."""

    def summary(self) -> str:
        shares: defaultdict[str, float] = defaultdict(float)
        for row in self.rows:
            shares["transfers" if row.is_transfer else row.backend or "core"] += row.share
        listed = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        in_rows = duration(sum(row.time_ns for row in self.rows) / 1e9)
        return (
            f"{duration(self.seconds)} a run, over {self.profiler.runs:,} runs. "
            f"The kernels sum to {in_rows}: {listed or 'there are none'}."
        )

    def device_lanes(self) -> list[Lane]:
        """How busy each device was in the traced run. Threads are the lanes that hold jobs."""
        spans = self.tracer.spans()
        threads = {span.lane for span in spans if span.category != "step"}
        busy: Counter[str] = Counter()
        for span in spans:
            if span.lane not in threads:
                busy[span.lane] += span.duration_ns
        whole = max(span.start_ns + span.duration_ns for span in spans) - spans[0].start_ns
        return [Lane(name, time, time / whole) for name, time in sorted(busy.items())]


def measure(session: nnweave.Session, arrays: Sequence[Array], seconds: float = 0.5) -> Profile:
    session.add_observer(profiler := Profiler())
    session.run(*arrays)
    profiler.clear()
    start = perf_counter()
    while (elapsed := perf_counter() - start) < seconds or profiler.runs < MIN_RUNS:
        session.run(*arrays)
    session.remove_observer(profiler)
    _, tracer = min((_traced(session, arrays) for _ in range(MIN_RUNS)), key=lambda pair: pair[0])
    return Profile(profiler, profiler.rows(), tracer, elapsed / profiler.runs)


def _traced(session: nnweave.Session, arrays: Sequence[Array]) -> tuple[float, Tracer]:
    session.add_observer(tracer := Tracer())
    start = perf_counter()
    session.run(*arrays)
    elapsed = perf_counter() - start
    session.remove_observer(tracer)
    return elapsed, tracer


def number(origin: Origin) -> str:
    """An operator's place in the file, as `explain` shows it."""
    if origin.index < 0:
        return "-"
    return f"{origin.subgraph}:{origin.index}" if origin.subgraph else str(origin.index)


def in_file_order(origins: Sequence[Origin]) -> list[Origin]:
    return sorted(origins, key=lambda origin: (origin.index < 0, origin.subgraph, origin.index))


def identify(row: ProfileRow) -> tuple[str, str, str]:
    """The numbers and kinds of the row's operators in the file, and the first one's name."""
    origins = in_file_order(row.origins)
    if row.is_transfer:
        return "-", "transfer", row.name
    if not origins:
        return "-", row.name, ""
    numbers = [number(origin) for origin in origins]
    kinds = list(dict.fromkeys(origin.kind for origin in origins))
    span = f"{numbers[0]}..{numbers[-1]}" if len(numbers) > MAX_LISTED else ",".join(numbers)
    if len(kinds) > MAX_LISTED:
        kinds[MAX_LISTED:] = [f"{len(kinds) - MAX_LISTED} more"]
    return span, "+".join(kinds), origins[0].name


def counter_columns(session: nnweave.Session, rows: Sequence[ProfileRow]) -> dict[str, str]:
    """The title of each counter that a backend reported, by its name."""
    units = {c.name: c.unit for counters in session.counters.values() for c in counters}
    names = dict.fromkeys(name for row in rows for name in row.counters)
    return {
        name: f"{name} ({unit})" if (unit := units.get(name)) and unit not in name else name
        for name in names
    }


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
