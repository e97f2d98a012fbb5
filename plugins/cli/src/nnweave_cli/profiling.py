"""Profiles a session, and describes the rows for people."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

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
    """With median times."""
    tracer: Tracer
    """Holds one run: the least disturbed of a few."""
    seconds: float
    """The median time of a whole run. The rows' times may overlap, and leave out the dispatch."""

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
    ticks = [perf_counter()]
    while ticks[-1] - ticks[0] < seconds or profiler.runs < MIN_RUNS:
        session.run(*arrays)
        ticks.append(perf_counter())
    session.remove_observer(profiler)
    _, tracer = min((_traced(session, arrays) for _ in range(MIN_RUNS)), key=lambda pair: pair[0])
    # One pause of the process would make any short kernel the slowest by its mean.
    rows = [replace(row, time_ns=row.spread_ns[1]) for row in profiler.rows()]
    whole = sum(row.time_ns for row in rows) or 1
    rows = [replace(row, share=row.time_ns / whole) for row in rows]
    return Profile(profiler, rows, tracer, float(np.median(np.diff(ticks))))


def _traced(session: nnweave.Session, arrays: Sequence[Array]) -> tuple[float, Tracer]:
    session.add_observer(tracer := Tracer())
    start = perf_counter()
    session.run(*arrays)
    elapsed = perf_counter() - start
    session.remove_observer(tracer)
    return elapsed, tracer


def number(origin: Origin) -> str:
    """An operator's place in the file, as `explain` shows it."""
    return "-" if origin.index < 0 else origin.address


def in_file_order(origins: Sequence[Origin]) -> list[Origin]:
    return sorted(origins, key=lambda origin: (origin.index < 0, origin.subgraph, origin.index))


def identify(row: ProfileRow) -> tuple[str, str, str]:
    """The numbers and kinds of the row's operators in the file, and the main one's name.

    The main kind is first, and those that are fused with it follow in the file's order.
    """
    origins = in_file_order(row.origins)
    if row.is_transfer:
        return "-", "transfer", row.name
    if not origins:
        return "-", row.name, ""
    main = row.origins[0]
    numbers = [number(origin) for origin in origins]
    kinds = list(dict.fromkeys(origin.kind for origin in (main, *origins)))
    span = f"{numbers[0]}..{numbers[-1]}" if len(numbers) > MAX_LISTED else ",".join(numbers)
    if len(kinds) > MAX_LISTED:
        kinds[MAX_LISTED:] = [f"{len(kinds) - MAX_LISTED} more"]
    return span, "+".join(kinds), main.name


def relative_spread(row: ProfileRow) -> float:
    """Half the distance from the 10th to the 90th percentile, over the time."""
    low, _, high = row.spread_ns
    return (high - low) / 2 / (row.time_ns or 1)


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
