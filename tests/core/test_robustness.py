"""Limits, endless loops, threads, forks and long life."""

import _thread
import gc
import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.errors import ExecutionError, LimitError
from tests.core.fuzz import DIGITS, IMAGES
from tests.core.test_executors import PATIENCE
from tests.core.test_placement import EXPECTED, X, diamond
from tests.core.test_session import accumulate
from tests.core.test_shapes import EXECUTORS, doubling, negate, ones
from tests.support.corpus import REPOSITORY
from tests.support.mocks import Device, Mock, Model, load, runtime


@pytest.mark.parametrize(
    ("model", "limits", "limit"),
    [
        (Model(lambda b, x: compose.expand(b, x, (10**6, 10**6)), x=(1,)), {}, "tensor_bytes"),
        (Model(negate, x=("n", 2**63 - 1)), {}, "tensor_bytes"),
        (Model(negate, x=(1,) * 17), {}, "rank"),
        (Model(diamond, x=(3,)), {"nodes": 3}, "nodes"),
        (Model(doubling, x=(3,)), {"depth": 0}, "depth"),
        (Model(diamond, x=(1000,)), {"memory_bytes": 10_000}, "memory_bytes"),
    ],
)
def test_a_model_past_a_limit_is_refused_at_load(model, limits, limit):
    with pytest.raises(LimitError, match=f'limits={{"{limit}"'):
        load(model, limits=limits)


def test_a_huge_input_is_refused_before_it_is_copied():
    with pytest.raises(LimitError, match='"image" needs tensor_bytes'):
        nnweave.load(DIGITS).run(np.broadcast_to(IMAGES[:1], (10**12, 16, 16, 1)))


def endless(b, x, stacks=False):
    def body(s, carried):
        turned = s.add(ops.Sin(), carried[0])
        return compose.apply(s, ops.Less(), turned, 2), [turned], [turned] * stacks

    carried, stacked = compose.while_(b, compose.apply(b, ops.Less(), x, 2), body, [x])
    return *carried, *stacked, b.add(ops.Cos(), x)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_timeout_or_ctrl_c_stops_an_endless_loop(executor):
    interrupts = []
    backend = Mock("a", ops.Sin, before=lambda node: interrupts and interrupts.pop()())
    session = load(Model(endless, x=()), backend, executor=executor)
    with pytest.raises(ExecutionError, match=r"timeout of 0\.02 s"):
        session.run(0.0, timeout=0.02)
    interrupts.append(_thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        session.run(0.0)
    assert session.run(3.0)["y0"] == 3


def test_a_loop_cannot_stack_rows_without_end():
    session = load(Model(lambda b, x: endless(b, x, True), x=()), limits={"tensor_bytes": 10_000})
    with pytest.raises(LimitError, match="what the loop has stacked"):
        session.run(0.0)


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("backend", [Mock("a", fuse=True), Device("a", ops.Cos)])
def test_many_threads_with_mixed_shapes_are_all_right(executor, backend, hasty_threads):
    session = load(Model(diamond, x=(2, 3)), backend, executor=executor)

    def check(turn):
        x = np.full((turn // 3 % 7, 3), turn, np.float32)
        return np.allclose(session.run(x)["y0"], np.tanh(np.sin(x)) + np.cos(np.sin(x)), atol=1e-6)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(400)))


@pytest.mark.parametrize("backend", ["builtin", "cpu"])
def test_runs_with_state_never_interleave(backend, hasty_threads):
    """On `cpu` an array takes the native call and a list the ordinary one."""
    session = nnweave.load(Model(accumulate, x=(3,)), backends=[backend])
    with ThreadPoolExecutor(8) as pool:
        totals = [-y["y0"][0] for y in pool.map(session.run, [ones(3), [1.0] * 3] * 500)]
    assert sorted(totals) == list(range(1, 1001))


class Gate:
    """Holds up the first node that comes, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, node):
        if not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(PATIENCE)


@pytest.mark.parametrize("backend_type", [Device, Mock])
def test_closing_waits_with_unloading_until_a_run_has_ended(backend_type):
    backend = backend_type("a", fuse=True, before=(gate := Gate()))
    session = load(Model(diamond, x=(2, 3)), backend)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(session.run, X)
        assert gate.reached.wait(PATIENCE)
        session.close()
        assert "before_unload" not in backend.log
        gate.opened.set()
    assert np.allclose(future.result()["y0"], EXPECTED)
    assert "after_unload" in backend.log


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("executor", ["linear", "parallel"])
def test_a_child_forked_during_a_run_with_state_runs_and_exits(executor):
    def model(b, x):
        return accumulate(b, x), diamond(b, x)

    def in_child():
        assert session.run(ones(3))["y0"][0] == -1
        assert session.run_async(ones(3)).result()["y0"][0] == -2
        session.close()

    session = load(Model(model, x=(3,)), Mock("a", before=(gate := Gate())), executor=executor)
    future = session.run_async(ones(3))
    assert gate.reached.wait(PATIENCE)
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(PATIENCE)
    gate.opened.set()
    assert (child.exitcode, future.result()["y0"][0]) == (0, -1)


def test_exiting_with_live_sessions_is_clean():
    script = (
        "import threading; from tests.core.test_placement import *\n"
        "s = load(Model(diamond, x=(2, 3)), Device('d', ops.Cos), executor='parallel')\n"
        "s.run_async(X).result()\n"
        "def spin():\n    while True: s.run(X)\nthreading.Thread(target=spin, daemon=True).start()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, b"")


def growth(action, warm_up, turns):
    """The bytes that stay allocated after more turns, once caches have filled."""
    tracemalloc.start()
    marks = []
    for batch in (range(warm_up), range(warm_up, warm_up + turns)):
        for turn in batch:
            action(turn)
        gc.collect(), gc.collect()  # without the GIL, some objects are freed only in the second
        marks.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return marks[1] - marks[0]


def test_memory_is_flat_over_distinct_shapes():
    session = load(Model(diamond, x=("n",)))
    # A plan takes over 2 kB, so keeping all would add a megabyte.
    assert growth(lambda turn: session.run(ones(2000 - turn)), 300, 500) < 100_000


def test_memory_is_flat_over_loads():
    rt = runtime()
    # A session takes over 20 kB, so keeping all would add two megabytes.
    assert growth(lambda _: rt.load(Model(diamond, x=(2, 3))).run(X), 10, 100) < 50_000


def test_the_work_of_loading_is_linear():
    def calls(length):
        def chain(b, x):
            for _ in range(length):
                x = b.add(ops.Add(), b.add(ops.Sin(), x), b.add(ops.Cos(), x))
            return x

        rt, count = runtime(Mock("a", ops.Cos, fuse=True)), iter(range(10**9))
        sys.setprofile(lambda *_: next(count))
        rt.load(Model(chain, x=(4,)), executor="parallel")
        sys.setprofile(None)
        return next(count)

    calls(1)
    assert calls(300) < 11 * calls(30)


@pytest.mark.parametrize("threads", [1, 64])
def test_eight_threads_with_mixed_shapes_are_right_on_the_default_backends(threads, hasty_threads):
    session = nnweave.load(DIGITS, threads=threads)
    expected = session.run(IMAGES[:40])["digit"]

    def check(turn):
        batch = slice(turn % 30, turn % 30 + 1 + turn // 50 % 9)
        # Tiles for other batch sizes may sum in another order.
        return np.allclose(session.run(IMAGES[batch])["digit"], expected[batch], atol=1e-6)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(1000)))


def test_closing_frees_the_generated_code():
    def executable_bytes():
        rows = map(str.split, Path("/proc/self/maps").read_text().splitlines())
        spans = (row[0].split("-") for row in rows if "x" in row[1])
        return sum(int(stop, 16) - int(start, 16) for start, stop in spans)

    nnweave.load(DIGITS).run(IMAGES[:1])
    gc.collect()
    before, sessions = executable_bytes(), [nnweave.load(DIGITS) for _ in range(5)]
    for session in sessions:
        session.run(IMAGES[:1])
    assert executable_bytes() > before
    for session in sessions:
        session.close()
    assert executable_bytes() == before
