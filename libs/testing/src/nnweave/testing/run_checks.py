"""The kit's tests of what a run may meet: observers, other runs, workers and forks."""

import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from nnweave.errors import Error
from nnweave.observer import IExecutionObserver, JobInfo, JobProfile, SubgraphRun
from nnweave.testing.rig import Rig
from nnweave.testing.samples import random_graph
from nnweave.testing.subject import BackendUnderTest

_THREADS, _RUNS_PER_THREAD = 4, 25
CLOCK_TOLERANCE_NS = 50_000_000
"""A device's clock is matched to the host's at some moment when either may have been preempted."""


class RunChecks(BackendUnderTest):
    def test_runs_from_several_threads(self, rig: Rig) -> None:
        """The core takes turns for a backend that does not claim `concurrent_runs`."""
        sample = self._ordinary(rig)
        feeds = sample.feeds * (_THREADS * _RUNS_PER_THREAD // len(sample.feeds))
        with rig.load(sample) as session, ThreadPoolExecutor(_THREADS) as pool:
            results = list(pool.map(lambda feed: session.run(*feed), feeds))
        for feed, found in zip(feeds, results, strict=True):
            rig.compare(sample, feed, found)

    def test_interleaved_runs(self, rig: Rig) -> None:
        """Before each job of a run, a whole other run uses its executables with other tensors."""
        sample = self._long(rig, 4)
        feeds = itertools.cycle(sample.feeds)

        def run(**options: Any) -> None:
            feed = next(feeds)
            rig.compare(sample, feed, session.run(*feed, **options))

        intruder = _BeforeEachJob(partial(run, observers=[]))
        with rig.load(sample, observers=[intruder], executor="linear") as session:
            for _ in range(3):
                run()

    def test_parallel_workers(self, rig: Rig) -> None:
        """The parallel executor calls the backend from threads of its own, several at once."""
        evaluate = rig.runtime.evaluate
        samples = [random_graph(0, dtype, evaluate, layers=16) for dtype in self._network_dtypes()]
        for sample in (self._long(rig, 16), *samples):
            rig.check(sample, executor="parallel", threads=_THREADS, **rig.keeping_islands)

    def test_profile(self, rig: Rig) -> None:
        """It gives the same results, and steps that lie within the run on the host's clock."""
        sample, recorder = self._long(rig, 4), _Recorder()
        with rig.load(sample, observers=[recorder]) as session:
            start = time.perf_counter_ns() - CLOCK_TOLERANCE_NS
            results = [session.run(*feed) for feed in sample.feeds]
            end = time.perf_counter_ns() + CLOCK_TOLERANCE_NS
            counters = {counter.name for counter in session.counters[rig.id]}
            jobs = [(job, [*p.steps], p) for job, p in recorder.jobs if job.backend == rig.id]
        for feed, found in zip(sample.feeds, results, strict=True):
            rig.compare(sample, feed, found)
        assert jobs, "no job ran on the backend"
        for job, steps, profile in jobs:
            spans = [(step.start_ns, step.duration_ns) for step in steps]
            for begin, duration in ((profile.start_ns, profile.duration_ns), *spans):
                is_inside = start <= begin <= begin + duration <= end
                assert is_inside, f"the times of {job} are not those of time.perf_counter_ns"
            for step in steps:
                assert set(step.origins) <= set(job.origins), f"{step.name} names other operators"
                assert step.counters.keys() <= counters, f"{step.name} has undeclared counters"

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_forked_child_never_hangs(self, rig: Rig) -> None:
        """Both its parent's session and one of its own give the right answer or an `Error`."""
        sample = self._ordinary(rig)
        feed = sample.feeds[0]

        def in_child() -> None:
            with suppress(Error):
                rig.compare(sample, feed, session.run(*feed))
            session.close()
            with suppress(Error):
                rig.check(sample)

        with rig.load(sample) as session:
            session.run(*feed)
            forking: Any = multiprocessing.get_context("fork")  # Windows's types lack it
            child = forking.Process(target=in_child)
            child.start()
            child.join(self.patience)
            outcome = child.exitcode
            child.kill()
            assert outcome == 0, "a forked child " + ("hung" if outcome is None else "failed")
            rig.compare(sample, feed, session.run(*feed))


class _BeforeEachJob(IExecutionObserver):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def job_begin(self, run: SubgraphRun, job: JobInfo) -> None:
        self._call()


class _Recorder(IExecutionObserver):
    def __init__(self) -> None:
        self.jobs: list[tuple[JobInfo, JobProfile]] = []

    def job_end(self, run: SubgraphRun, job: JobInfo, profile: JobProfile) -> None:
        self.jobs.append((job, profile))
