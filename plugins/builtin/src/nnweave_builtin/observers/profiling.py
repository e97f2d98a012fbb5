"""Where a model's time goes, by the operators of its file."""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnweave.backend import StepProfile
from nnweave.files import write_atomically
from nnweave.ir import Bindings, Origin, TensorType
from nnweave.observer import IExecutionObserver, JobInfo, JobProfile, SubgraphRun, Work
from nnweave.timings import Timings


@dataclass(frozen=True)
class ProfileRow:
    """A kernel, job or transfer. Figures are for one run of the model, and are means."""

    name: str
    origins: tuple[Origin, ...]
    """The operators of the file that it computes; if several are fused, the main one is first."""
    backend: str
    is_transfer: bool
    calls: float
    time_ns: float
    """For control flow, without the time of its bodies."""
    share: float
    flops: float
    bytes: float
    counters: Mapping[str, float]
    spread_ns: tuple[float, ...] = (0.0, 0.0, 0.0)
    """The 10th, 50th and 90th percentiles of the time."""
    inputs: tuple[str, ...] = ()
    """The types and shapes that its main operator takes, such as "int8[1, 7, 7, 96]"."""
    outputs: tuple[str, ...] = ()

    @property
    def gflops(self) -> float:
        return self.flops / self.time_ns if self.time_ns else 0.0


@dataclass
class _History:
    """The latest executions of a job, and how many there have been."""

    latest: deque[tuple[JobProfile, int]]
    """Each with the nanoseconds that it spent in bodies."""
    calls: int = 0


@dataclass
class _Totals:
    """A step's figures for one run of the model."""

    calls: float = 0.0
    time_ns: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    counters: dict[str, float] = field(default_factory=dict)

    def add(self, step: StepProfile, weight: float) -> None:
        self.calls += weight
        self.time_ns += weight * step.duration_ns
        self.flops += weight * step.flops
        self.bytes += weight * step.bytes
        for name, value in step.counters.items():
            self.counters[name] = self.counters.get(name, 0.0) + weight * value


class Profiler(IExecutionObserver):
    """During a run it only keeps each job's latest `window` profiles; `rows` does the sums."""

    def __init__(self, window: int = 256) -> None:
        self.runs = 0
        self._histories: defaultdict[JobInfo, _History] = defaultdict(
            lambda: _History(deque(maxlen=window))
        )
        self._in_bodies: dict[SubgraphRun, int] = {}
        """The nanoseconds that each execution's present job has spent in bodies."""

    def subgraph_begin(self, run: SubgraphRun) -> None:
        if run.parent:
            so_far = self._in_bodies.get(run.parent, 0)
            self._in_bodies[run.parent] = so_far - time.perf_counter_ns()  # the end is added later

    def subgraph_end(self, run: SubgraphRun, failed: bool) -> None:
        if run.parent:
            self._in_bodies[run.parent] += time.perf_counter_ns()
        else:
            self.runs += 1
        if failed:
            self._in_bodies.pop(run, None)

    def job_end(self, run: SubgraphRun, job: JobInfo, profile: JobProfile) -> None:
        history = self._histories[job]
        history.latest.append((profile, self._in_bodies.pop(run, 0) if job.has_subgraphs else 0))
        history.calls += 1

    def clear(self) -> None:
        """Forget all runs so far, such as those that warmed up."""
        self.runs = 0
        self._histories.clear()

    def rows(self) -> list[ProfileRow]:
        """In the order in which they first ran."""
        rows = [
            row
            for job, history in list(self._histories.items())
            for row in _rows_of(job, history.latest.copy(), history.calls / max(self.runs, 1))
        ]
        whole = sum(row.time_ns for row in rows) or 1
        return [replace(row, share=row.time_ns / whole) for row in rows]

    def save_timings(self, path: str | os.PathLike[str]) -> None:
        """Add each node's median time to the profiles that the cost scheduler reads."""
        timings = Timings.read(Path(path))
        samples: defaultdict[tuple[str, str, int], list[float]] = defaultdict(list)
        for job, history in list(self._histories.items()):
            for profile, _ in history.latest.copy():
                for work, amount, duration in _apportion(job, profile):
                    samples[job.backend, work.key, amount].append(duration)
        for key, durations in samples.items():
            timings.record(*key, sorted(durations)[len(durations) // 2])
        Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, timings.to_bytes())


def _rows_of(
    job: JobInfo, executions: Sequence[tuple[JobProfile, int]], calls: float
) -> Iterator[ProfileRow]:
    """Without their shares. `calls` is how often the job runs in one run of the model."""
    totals: defaultdict[tuple[str, tuple[Origin, ...]], _Totals] = defaultdict(_Totals)
    times: defaultdict[tuple[str, tuple[Origin, ...]], Counter[int]] = defaultdict(Counter)
    for number, (profile, in_bodies) in enumerate(executions):
        for step in _steps(job, profile, in_bodies):
            totals[step.name, step.origins].add(step, calls / len(executions))
            times[step.name, step.origins][number] += step.duration_ns
    by_origin = _by_origin(job)
    for (name, origins), total in totals.items():
        sizes = executions[-1][0].sizes
        nodes = job.work if job.is_transfer else (w for o in origins for w in by_origin[o])
        main = max(nodes, key=lambda work: work.flops(sizes), default=Work("", (), (), ()))
        leader = next((origin for origin in main.origins if origin in origins), None)
        ordered = sorted(times[name, origins].values())
        tenth = len(ordered) // 10
        yield ProfileRow(
            name,
            tuple(sorted(origins, key=lambda origin: origin != leader)),
            job.backend,
            job.is_transfer,
            share=0.0,
            spread_ns=tuple(calls * ordered[n] for n in (tenth, len(ordered) // 2, -1 - tenth)),
            inputs=tuple(_described(type_, sizes) for type_ in main.inputs),
            outputs=tuple(_described(type_, sizes) for type_ in main.outputs),
            **vars(total),
        )


def _by_origin(job: JobInfo) -> defaultdict[Origin, list[Work]]:
    by_origin: defaultdict[Origin, list[Work]] = defaultdict(list)
    for work in job.work:
        for origin in work.origins:
            by_origin[origin].append(work)
    return by_origin


def _described(type_: TensorType, sizes: Bindings) -> str:
    """A size that only the job itself finds out is a question mark."""
    known = sizes.values.keys()
    shape = (sizes(d) if isinstance(d, int) or d.symbols <= known else "?" for d in type_.shape)
    return f"{type_.element}[{', '.join(map(str, shape))}]"


def _steps(job: JobInfo, profile: JobProfile, in_bodies: int) -> Sequence[StepProfile]:
    """The backend's own steps, or else the whole job as one."""
    if steps := list(iter(profile.steps)):
        return steps
    name = job.name if job.is_transfer else " + ".join(Counter(work.kind for work in job.work))
    counted = () if job.has_subgraphs else job.work
    flops = sum(work.flops(profile.sizes) for work in counted)
    moved = sum(work.bytes(profile.sizes) for work in counted)
    duration = profile.duration_ns - in_bodies
    return [StepProfile(name, job.origins, profile.start_ns, duration, flops, moved)]


def _apportion(job: JobInfo, profile: JobProfile) -> Iterator[tuple[Work, int, float]]:
    """Share each step's time among its nodes by their amounts, and scale all to the job's time."""
    amounts = {work: work.amount(profile.sizes) for work in job.work}
    by_origin = _by_origin(job)
    times = dict.fromkeys(job.work, 0.0)
    for step in _steps(job, profile, in_bodies=0):
        nodes = {work for origin in step.origins for work in by_origin[origin]} or set(job.work)
        whole = sum(amounts[work] + 1 for work in nodes)
        for work in nodes:
            times[work] += step.duration_ns * (amounts[work] + 1) / whole
    scale = profile.duration_ns / (sum(times.values()) or 1)
    return ((work, amounts[work], times[work] * scale) for work in job.work)
