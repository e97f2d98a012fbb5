"""Sessions on the simulated devices through forks, closes, exits and many loads."""

import itertools
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnweave
from nnweave.errors import ExecutionError
from tests.core.test_endurance import ALLOWED_GROWTH, resident_bytes
from tests.support.corpus import REPOSITORY
from tests.trix.support import Pair, buffers, runtime

pytestmark = pytest.mark.parametrize("backend", ["trix", "acl_sim"])

PAIR = Pair()
CALLS = [(inputs := buffers(samples)[0], PAIR.expected(inputs)) for samples in (1, 2, 5, 70)]


def load(backend, on=None):
    model = nnweave.GraphModel(PAIR.graph)
    return (on or runtime()).load(model, backends=[backend], strict=True, threads=2)


def check(session, calls=CALLS):
    for inputs, expected in calls:
        np.testing.assert_array_equal([*session.run(*inputs).values()], expected)


def run_until_closed(session, started):
    with pytest.raises(ExecutionError, match="closed"):
        for call in itertools.cycle(CALLS):
            check(session, [call])
            started.set()


def rounds(quick, slow):
    return pytest.mark.parametrize("count", [quick, pytest.param(slow, marks=pytest.mark.slow)])


@rounds(5, 200)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("runners", [0, 2], ids=["warm", "running"])
def test_a_forked_child_runs_closes_and_loads(backend, runners, count):
    def in_child():
        check(session)
        session.close()
        check(load(backend))

    with ThreadPoolExecutor() as pool, load(backend) as session:
        check(session)
        runs = [pool.submit(run_until_closed, session, threading.Event()) for _ in range(runners)]
        for _ in range(count):
            child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
            child.start()
            child.join(60)
            assert child.exitcode == 0
    for run in runs:
        run.result()


@rounds(5, 300)
def test_closing_during_runs_is_clean(backend, count):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(count):
            with load(backend, nnweave.Runtime()) as session:
                started = threading.Event()
                runs = [pool.submit(run_until_closed, session, started) for _ in range(4)]
                assert started.wait(60)
            for run in runs:
                run.result()


@rounds(1, 10)
def test_exiting_with_live_sessions_is_clean(backend, count):
    script = (
        "from tests.devices.test_lifetimes import *\n"
        f"idle, busy, started = load({backend!r}), load({backend!r}), threading.Event()\n"
        "threading.Thread(target=run_until_closed, args=[busy, started], daemon=True).start()\n"
        "started.wait()"
    )
    for _ in range(count):
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, b"")


@rounds(20, 1000)
def test_memory_and_threads_are_flat_over_loads(backend, count):
    marks = []
    for loads in 10, count:
        for _ in range(loads):
            with load(backend) as session:
                check(session)
        marks.append([resident_bytes(), sys.getallocatedblocks(), threading.active_count()])
    memory, objects, threads = np.subtract(marks[1], marks[0])
    assert memory < ALLOWED_GROWTH
    assert objects < 3000, "an open session holds over 300"
    assert threads <= 0
