"""Ctrl-C, forks, closing and exiting at awkward moments, on the default backends."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.backend import checkpoint
from nnweave.concurrency import fork_safe_lock
from nnweave.errors import ExecutionError
from tests.core.fuzz import DIGITS, IMAGES
from tests.core.test_executors import PATIENCE
from tests.core.test_robustness import Gate, endless
from tests.core.test_shapes import negate, ones
from tests.support.mocks import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def custom(b, function, x):
    return b.add(ops.Custom("Python", lambda a: [function(a)], results=(x.type,)), x)


def two_counters(b, x):
    totals = [b.add(ops.Add(), b.state(name, np.zeros(3, np.float32)), x) for name in "ab"]
    for name, total in zip("ab", totals, strict=True):
        b.update_state(name, total)
    return [b.add(ops.Neg(), total) for total in totals]


def branching_counters(b, x):
    return [*(custom(b, np.copy, y) for y in two_counters(b, x))]


def interrupted(action, moment):
    """Raise as Python would for Ctrl-C, on entering a function or leaving a builtin.

    Gives the exception, whose traceback a notebook would keep; `None` if the action ended first.
    """
    events = iter(range(moment, -1, -1))

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and not next(events, True):
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None if next(events, None) is not None else "a finalizer swallowed it"


def in_time(action):
    """The result of an action that must not hang."""
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return results.pop()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (two_counters, {"observers": ["profiling", "tracing"]}),
        (branching_counters, {"timeout": 600}),
        (branching_counters, {"executor": "parallel"}),
    ],
)
def test_ctrl_c_at_any_moment_of_a_run_leaves_the_states_whole(model, options):
    session, x = nnweave.load(Model(model, x=(3,)), **options), ones(3)
    moment, count = 0, 0
    while error := interrupted(lambda: session.run(x), moment):
        first, second = in_time(lambda: session.run(x)).values()
        assert first[0] == second[0] in (-count - 1, -count - 2), error
        moment, count = moment + 1, -first[0]
    assert moment > 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_during_a_compilation_leaves_the_session_usable():
    runtime, model = nnweave.Runtime(), Model(negate, x=(1,))
    runtime.load(model).run(ones(2))
    moment, error = 0, True
    while error:
        session = runtime.load(model)
        error = interrupted(lambda session=session: session.run(ones(2)), moment)
        assert in_time(lambda session=session: session.run(ones(2)))["y0"].tolist() == [-1, -1]
        moment += 1 if moment < 100 else moment // 8
    assert moment > 1000


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_an_observer_either_added_or_not():
    class Counting(nnweave.IExecutionObserver):
        runs = 0

        def subgraph_begin(self, run):
            self.runs += 1

    original, moment, error = nnweave.load(Model(negate, x=(1,))), 0, True
    while error:
        session, observer = original.clone(), Counting()
        error = interrupted(partial(session.add_observer, observer), moment)
        session.run(ones(1))
        assert observer.runs == len(session.observers)
        moment += 1
    assert moment > 10


@pytest.mark.usefixtures("interruptible")
def test_a_job_that_outlasts_a_second_ctrl_c_cannot_harm_the_next_run():
    def ctrl_c():
        time.sleep(0.05)  # until the caller waits
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def stubborn(x):
        if x == 1:
            ctrl_c(), ctrl_c()
            gate(None)
        return x

    def read_late(x):
        gate.opened.set()
        time.sleep(0.05)  # until the first run's job has written its result
        return x

    def model(b, x):
        return custom(b, read_late, custom(b, stubborn, x)), custom(b, np.copy, x)

    gate, session = Gate(), nnweave.load(Model(model, x=()), executor="parallel")
    with pytest.raises(KeyboardInterrupt):
        session.run(1.0)
    assert session.run(2.0)["y0"] == 2


def test_a_long_job_stops_at_a_checkpoint():
    def spin(x):
        started.set()
        for _ in range(PATIENCE * 1000):
            checkpoint()
            time.sleep(0.001)
        pytest.exit("the job was not stopped")

    def fail(x):
        assert started.wait(PATIENCE)
        raise OSError("the cable is loose")

    started = threading.Event()
    with pytest.raises(ExecutionError, match=r"timeout of 0\.01 s"):
        nnweave.load(Model(lambda b, x: custom(b, spin, x), x=()), timeout=0.01).run(0.0)
    started.clear()
    model = Model(lambda b, x: [custom(b, spin, x), custom(b, fail, x), *endless(b, x)], x=())
    with pytest.raises(ExecutionError, match="the cable is loose"):
        nnweave.load(model, executor="parallel").run(0.0)


def test_cancelling_the_task_that_awaits_an_endless_loop_stops_it():
    async def give_up():
        await asyncio.wait_for(future, 0.01)

    future = nnweave.load(Model(endless, x=())).run_async(0.0, timeout=PATIENCE)
    while not future.running():
        time.sleep(0.001)
    with pytest.raises(TimeoutError):
        asyncio.run(give_up())
    assert "cancelled" in str(future.exception())


def test_runs_that_began_before_closing_finish():
    gate = Gate()
    model = Model(lambda b, x: two_counters(b, custom(b, lambda a: gate(a) or a, x)), x=(3,))
    with nnweave.load(model) as session:
        futures = [session.run_async(ones(3)) for _ in range(3)]
        assert gate.reached.wait(PATIENCE)
    gate.opened.set()
    assert [future.result()["y0"][0] for future in futures] == [-1, -2, -3]


def test_closing_under_native_runs_gives_each_a_result_or_an_error():
    expected = nnweave.load(DIGITS).run(IMAGES[:50])["digit"]

    def keep_running(session, running):
        with pytest.raises(ExecutionError, match="closed"):
            while True:
                assert np.array_equal(session.run(IMAGES[:50])["digit"], expected)
                running.set()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            running = threading.Event()
            with nnweave.load(DIGITS, threads=64) as session:
                futures = [pool.submit(keep_running, session, running) for _ in range(4)]
                assert running.wait(PATIENCE)
            assert [future.result() for future in futures] == [None] * 4


def test_a_signal_handler_may_close_the_session_during_a_compilation():
    def progress(description):
        for session in sessions:
            session.close()
        return contextlib.nullcontext()

    sessions, model = [], Model(negate, x=(1,))
    sessions.append(nnweave.load(model, observers=["profiling"], progress=progress))
    assert in_time(lambda: sessions[0].run(ones(2)))["y0"].tolist() == [-1, -1]
    assert "closed" in repr(sessions[0])


def succeeds_in_a_child(action):
    child = multiprocessing.get_context("fork").Process(target=action, daemon=True)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


def test_a_child_forked_during_a_compilation_compiles_for_itself():
    def model(b, x):
        if not x.type.is_static and os.getpid() == parent:
            gate(None)
        return b.add(ops.Neg(), x)

    def run():
        assert session.run(ones(2))["y0"].tolist() == [-1, -1]

    gate, parent = Gate(), os.getpid()
    session = nnweave.load(Model(model, x=(1,)))
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(run)
        assert gate.reached.wait(PATIENCE)
        succeeded = succeeds_in_a_child(run)
        gate.opened.set()
    assert succeeded and not building.exception()


@pytest.mark.parametrize(
    "options", [{}, {"observers": ["tracing"]}, {"backends": ["builtin"]}], ids=str
)
def test_a_child_forked_while_a_large_state_is_updated_gets_all_of_it_or_none(options):
    def model(b, x):
        totals = [b.add(ops.Add(), b.state(name, np.zeros(1 << 18, "f")), x) for name in "ab"]
        for name, total in zip("ab", totals, strict=True):
            b.update_state(name, total)
        return [b.add(ops.Neg(), total) for total in totals]

    def keep_running():
        while not stopped.is_set():
            session.run(ones(1))
            session.run(ones(1))
            session.reset()

    def counters_agree():
        assert np.ptp(list(session.run(ones(1)).values())) == 0

    session, stopped = nnweave.load(Model(model, x=(1,)), **options), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            assert all(succeeds_in_a_child(counters_agree) for _ in range(20))
        finally:
            stopped.set()
    running.result()


def test_a_lock_that_a_waiting_thread_has_just_won_is_free_in_a_child():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE)  # so the other thread cannot go on and mark the lock as held
    (lock := fork_safe_lock()).acquire()
    threading.Thread(target=lock.acquire, daemon=True).start()
    time.sleep(0.01)
    lock.release()
    sum(range(10**6))
    if not (child := os.fork()):
        os._exit(0 if lock.acquire(blocking=False) else 1)
    sys.setswitchinterval(interval)
    assert os.waitpid(child, 0)[1] == 0


IN_LLVMLITE = """
import os, signal, threading, time
from nnweave_cpu.platform.forks import in_llvm
def hold():
    with in_llvm():
        import llvmlite.binding as llvm
        with llvm.ffi.lib._lock:
            holding.set()
            time.sleep(0.1)
holding = threading.Event()
threading.Thread(target=hold).start()
holding.wait()
import llvmlite.binding as llvm
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(not llvm.get_process_triple())
os._exit(os.waitpid(child, 0)[1] != 0)
"""


def test_a_child_may_use_llvm_that_another_thread_was_in_at_the_fork():
    subprocess.run([sys.executable, "-c", IN_LLVMLITE], check=True, timeout=60)


EXITING = """
import sys, threading, numpy, nnweave
def spin(size, **options):
    session = nnweave.load(sys.argv[1], threads=2, **options)
    while True:
        session.run(numpy.ones((size, 16, 16, 1), "f"))
        running.release()
running = threading.Semaphore(0)
for options in ({}, {"observers": ["tracing"]}):
    threading.Thread(target=spin, args=(200,), kwargs=options, daemon=True).start()
for _ in range(20):
    running.acquire()
"""


def test_exiting_while_daemon_threads_run_native_code_is_clean():
    done = subprocess.run([sys.executable, "-c", EXITING, DIGITS], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
