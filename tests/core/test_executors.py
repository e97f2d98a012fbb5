"""Executors, and the observers that watch them."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.errors import ConfigError, ExecutionError
from nnweave.execution import IExecutor
from nnweave.testing import random_graph
from nnweave_builtin.observers import Profiler, Tracer
from tests.core.test_placement import EXPECTED, X, diamond
from tests.core.test_shapes import EXECUTORS, doubling, ones
from tests.support.mocks import ABLE, Device, Mock, Model, load, named, runtime

PATIENCE = 20
"""Seconds to wait for another thread; it is reached only if the test is failing."""


class Shuffling(IExecutor):
    """Runs any ready job, so it reaches every order in which parallel jobs could complete."""

    concurrent = True
    rng = random.Random(0)

    def execute(self, schedule, run_job):
        waiting, ready = schedule.needs.copy(), [job for _, job in schedule.roots]
        while ready:
            run_job(job := ready.pop(self.rng.randrange(len(ready))))
            for successor in schedule.successors[job]:
                waiting[successor] -= 1
                ready += [successor] * (not waiting[successor])


def tangle(seed):
    def model(b, x):
        rng, values = random.Random(seed), [x]
        for index in range(30):
            op = rng.choice([ops.Sin(), ops.Tanh(), ops.Add(), ops.Sub(), ops.Maximum()])
            operands = rng.choices(values[-8:], k=1 if isinstance(op, ops.Sin | ops.Tanh) else 2)
            values.append(named(b, index, f"n{index}", op, *operands))
        return values[-4:]

    return Model(model, x=(2, 3))


def scattered(seed, executor, model, count):
    rng = random.Random(seed)
    backends = Mock("a", fuse=True), Device("b"), Device("c", shares=True, fuse=seed % 2)
    placement = {index: rng.choice(["a", "b", "c", "builtin"]) for index in range(count)}
    rt = runtime(*backends, executors={"shuffling": Shuffling})
    return rt.load(model, executor=executor, placement=placement)


@pytest.mark.parametrize("executor", [*EXECUTORS, "shuffling"])
def test_placement_and_order_never_change_the_result(executor):
    for seed in range(25):
        expected = load(tangle(seed), planner="bump").run(X)
        session = scattered(seed, executor, tangle(seed), 30)
        for _ in range(3):
            np.testing.assert_equal(session.run(X), expected)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_integer_networks_keep_their_bits_wherever_they_run(executor):
    for seed in range(4):
        sample = random_graph(seed, "int8", runtime().evaluate, symbolic=seed % 2)
        model = nnweave.GraphModel(sample.graph)
        reference, session = load(model), scattered(seed, executor, model, len(sample.graph.nodes))
        for feed in sample.feeds:
            np.testing.assert_equal(session.run(*feed), reference.run(*feed))


def meeting(kinds):
    barrier = threading.Barrier(2, timeout=PATIENCE)
    return lambda node: barrier.wait() if isinstance(node.op, kinds) else None


def test_branches_overlap_across_backends_and_within_a_concurrent_one():
    meet = meeting(ops.Tanh | ops.Cos)
    pair = Mock("a", ops.Cos, fuse=True, before=meet), Mock("b", fuse=True, before=meet)
    for backends in (pair, [Mock("one", before=meet)]):
        session = load(Model(diamond, x=(2, 3)), *backends, executor="parallel")
        assert np.allclose(session.run(X)["y0"], EXPECTED)


def test_a_backend_without_concurrent_runs_does_one_job_at_a_time():
    busy = threading.Lock()

    def exclusive(node):
        assert busy.acquire(blocking=False)
        time.sleep(0.001)
        busy.release()

    backend = Mock("a", before=exclusive, capabilities=replace(ABLE, concurrent_runs=False))
    session = load(Model(diamond, x=(2, 3)), backend, executor="parallel")
    with ThreadPoolExecutor(4) as pool:
        assert all(np.allclose(y["y0"], EXPECTED) for y in pool.map(session.run, [X] * 12))


def test_workers_last_from_run_to_run_and_end_with_the_session():
    workers = set()
    backend = Mock("a", before=lambda node: workers.add(threading.current_thread()))
    with load(Model(diamond, x=(2, 3)), backend, executor="parallel", threads=2) as session:
        for _ in range(20):
            session.run(X)
    assert len(workers) <= 2
    for worker in workers:
        worker.join(PATIENCE)
        assert not worker.is_alive()


@pytest.mark.parametrize(("ranks", "first"), [({}, "Cos"), ({"short": 1}, "Tanh")])
def test_the_critical_path_goes_first_unless_the_caller_says_otherwise(ranks, first):
    def model(b, x):
        short, long = named(b, 0, "short", ops.Tanh(), x), named(b, 1, "long", ops.Cos(), x)
        return short, named(b, 2, "longer", ops.Sin(), long)

    order = []
    backend = Mock("a", before=lambda node: order.append(node.op.kind))
    load(Model(model, x=(2, 3)), backend, executor="dataflow", ranks=ranks).run(X)
    assert order[0] == first


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_failing_job_cancels_its_run_and_the_next_run_works(executor):
    faults, ran = [OSError("the cable is loose")], []

    def flaky(node):
        ran.append(node.op.kind)
        if isinstance(node.op, ops.Cos) and faults:
            raise faults.pop()

    session = load(Model(diamond, x=(2, 3)), Mock("npu", before=flaky), executor=executor)
    with pytest.raises(ExecutionError, match=r'node 2 \(COS "right"\) on npu: OSError: the cable'):
        session.run(X)
    assert "Add" not in ran
    assert np.allclose(session.run(X)["y0"], EXPECTED)


def test_a_plugins_own_error_keeps_its_kind():
    class DeviceLost(nnweave.Error):
        def __init__(self, device, cause):
            super().__init__(f"device {device} {cause}")
            self.device = device

    def lose(node):
        raise DeviceLost(3, "hung")

    with pytest.raises(DeviceLost, match=r'"stem"\) on npu: device 3 hung') as caught:
        load(Model(diamond, x=(2, 3)), Mock("npu", before=lose)).run(X)
    assert caught.value.device == 3


class Log(nnweave.IExecutionObserver):
    def __init__(self):
        self.events = []

    def subgraph_begin(self, run):
        self.events.append("(")

    def subgraph_end(self, run, failed):
        self.events.append("failed)" if failed else ")")

    def job_begin(self, run, job):
        self.events.append(job.work[0].kind)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_observers_see_bodies_within_their_jobs(executor):
    session = load(Model(doubling, x=("n",)), executor=executor, observers=[log := Log()])
    session.run(ones(3))
    marks = [event for event in log.events if event in ("(", ")", "While", "Concat")]
    assert " ".join(marks) == "( While ( Concat ) ( Concat ) )"


def test_observers_are_switched_per_run_by_type():
    session = load(Model(diamond, x=(2, 3)), observers=["profiling"])
    session.add_observer(log := Log())
    for kinds in (None, [Log], []):
        session.run(X, observers=kinds)
    assert (session.observers[0].runs, log.events.count("(")) == (1, 2)
    with pytest.raises(ConfigError, match="Tracer"):
        session.run(X, observers=[Tracer])


class Greatest(nnweave.IExecutionObserver):
    def __init__(self, *names):
        self.names, self.seen = names, []

    def probe(self, b, value, label):
        return [compose.reduce(b, ops.ReduceMax, value, None)] if label.name in self.names else []

    def probed(self, run, seen):
        self.seen += [(label.name, arrays[0].item()) for label, arrays in seen]


def test_probes_see_inside_a_fused_partition():
    backend, observer = Mock("fused", fuse=True), Greatest("x", "stem")
    session = load(Model(diamond, x=(2, 3)), backend)
    session.add_observer(observer)
    assert np.allclose(session.run(X)["y0"], EXPECTED)
    assert observer.seen == [("x", 4), ("stem", np.sin(X).max())]
    assert len(backend.parts) == 2, "one part without the probes, and one with"


def test_probes_report_each_execution_of_a_body():
    def model(b, x):
        def body(s, carried, rows):
            return [named(s, 0, "sum", ops.Add(), carried[0], rows[0])], []

        return compose.scan(b, body, [b.constant(0, np.float32)], [x])[0]

    load(Model(model, x=(3,)), observers=[observer := Greatest("sum")]).run([1.0, 2, 4])
    assert observer.seen == [("sum", 1), ("sum", 3), ("sum", 7)]


def test_a_trace_has_a_lane_for_each_thread(tmp_path):
    session = load(
        Model(diamond, x=(2, 3)), Device("npu", ops.Cos), executor="parallel", observers=["tracing"]
    )
    session.run(X)
    session.observers[0].save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    whole, *jobs = (event for event in events if event["ph"] == "X")
    assert sorted(job["cat"] for job in jobs) == ["job"] * 4 + ["transfer"] * 2
    assert all(job["args"]["backend"] in lanes[job["tid"]] for job in jobs)
    assert all(0 <= job["ts"] <= job["ts"] + job["dur"] <= whole["dur"] for job in jobs)


def test_a_profile_counts_work_for_one_run():
    def model(b, x):
        return named(b, 0, "dense", ops.FullyConnected(), x, b.constant(X), b.constant(X[:, 0]))

    session = load(Model(model, x=("n", 3)), observers=[profiler := Profiler(window=2)])
    for _ in range(5):
        session.run(ones(4, 3))
    (row,) = profiler.rows()
    assert (row.origins[0].name, row.backend, row.calls, row.share) == ("dense", "builtin", 1, 1)
    assert (row.flops, row.bytes) == (2 * 4 * 2 * 3, 4 * (12 + 6 + 2 + 8))


def test_a_profile_does_not_count_a_body_twice():
    slow = Mock("slow", ops.Concat, before=lambda node: time.sleep(0.002))
    session = load(Model(doubling, x=("n",)), slow, observers=["tracing", "profiling"])
    session.run(ones(3))
    tracer, profiler = session.observers
    assert [row.calls for row in profiler.rows() if row.name == "Concat"] == [2]
    assert sum(row.time_ns for row in profiler.rows()) <= tracer.spans()[0].duration_ns
