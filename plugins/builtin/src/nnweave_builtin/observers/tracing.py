"""A timeline of runs, as a Chrome trace that Perfetto opens."""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nnweave.files import write_atomically
from nnweave.observer import IExecutionObserver, JobInfo, JobProfile, SubgraphRun


@dataclass(frozen=True)
class Span:
    name: str
    category: str
    """One of "subgraph", "job", "transfer" and "step"."""
    lane: str
    """A thread or a device."""
    start_ns: int
    duration_ns: int
    details: Mapping[str, Any] = field(default_factory=dict)


class Tracer(IExecutionObserver):
    """Keeps the latest `capacity` jobs and subgraph executions."""

    def __init__(self, capacity: int = 100_000) -> None:
        self._started: dict[SubgraphRun, int] = {}
        self._subgraphs: deque[tuple[str, SubgraphRun, int, int, bool]] = deque(maxlen=capacity)
        self._jobs: deque[tuple[str, JobInfo, JobProfile]] = deque(maxlen=capacity)

    def subgraph_begin(self, run: SubgraphRun) -> None:
        self._started[run] = time.perf_counter_ns()

    def subgraph_end(self, run: SubgraphRun, failed: bool) -> None:
        start = self._started.pop(run)
        self._subgraphs.append((_thread(), run, start, time.perf_counter_ns() - start, failed))

    def job_end(self, run: SubgraphRun, job: JobInfo, profile: JobProfile) -> None:
        self._jobs.append((_thread(), job, profile))

    def clear(self) -> None:
        self._subgraphs.clear()
        self._jobs.clear()

    def spans(self) -> list[Span]:
        """In order of their start, each before those that it contains."""
        return sorted(self._spans(), key=lambda span: (span.start_ns, -span.duration_ns))

    def chrome_trace(self) -> dict[str, Any]:
        spans = self.spans()
        lanes = {lane: n for n, lane in enumerate(dict.fromkeys(span.lane for span in spans), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": lane}}
            for lane, number in lanes.items()
        ]
        events += [
            {
                "ph": "X",
                "name": span.name,
                "cat": span.category,
                "pid": 1,
                "tid": lanes[span.lane],
                "ts": (span.start_ns - spans[0].start_ns) / 1000,
                "dur": span.duration_ns / 1000,
                "args": dict(span.details),
            }
            for span in spans
        ]
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, json.dumps(self.chrome_trace(), default=float).encode())

    def _spans(self) -> Iterator[Span]:
        for thread, run, start, duration, failed in self._subgraphs.copy():
            name = (run.name or "body") if run.parent else run.model
            yield Span(name, "subgraph", thread, start, duration, {"failed": failed})
        for thread, job, profile in self._jobs.copy():
            category = "transfer" if job.is_transfer else "job"
            details = {"backend": job.backend}
            where = profile.lane or thread
            yield Span(job.name, category, where, profile.start_ns, profile.duration_ns, details)
            for step in profile.steps:
                inside = {**details, "operators": [*map(str, step.origins)], **step.counters}
                lane = step.lane or thread
                yield Span(step.name, "step", lane, step.start_ns, step.duration_ns, inside)


def _thread() -> str:
    return threading.current_thread().name
