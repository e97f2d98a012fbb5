"""The long runs, on the default backends: `pytest -m slow tests/core/test_endurance.py`."""

import cProfile
import gc
import multiprocessing
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnweave
from tests.core import graph_forms
from tests.core.fuzz import DIGITS, IMAGES

pytestmark = pytest.mark.slow

ALLOWED_GROWTH = 4 << 20
"""The allocator's own drift. A leak of one object a run, or 5 kB a load, would pass it."""


def resident_bytes():
    gc.collect()
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


@pytest.mark.parametrize("placement", [{}, {"SOFTMAX": "builtin"}], ids=["direct", "two backends"])
def test_a_million_runs_on_eight_threads_are_right_in_flat_memory(placement):
    session = nnweave.load(DIGITS, threads=1, placement=placement)
    batches = [IMAGES[start : start + 1 + start % 3] for start in range(64)]
    expected = [session.run(batch)["digit"].tobytes() for batch in batches]

    def wrong(seed, count):
        turns = np.random.default_rng(seed).integers(64, size=count, dtype=np.uint8)
        return sum(session.run(batches[n])["digit"].tobytes() != expected[n] for n in turns)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(wrong, range(8), [5000] * 8)) == 0
        before = resident_bytes()
        assert sum(pool.map(wrong, range(8), [125_000] * 8)) == 0
        assert resident_bytes() - before < ALLOWED_GROWTH


@pytest.mark.parametrize("model", [DIGITS, DIGITS.read_bytes()], ids=["cached", "imported"])
def test_memory_is_flat_over_a_thousand_loads(model):
    marks = []
    for count in (50, 1000):
        for _ in range(count):
            with nnweave.load(model) as session:
                session.run(IMAGES[:1])
        marks.append(resident_bytes())
    assert marks[1] - marks[0] < ALLOWED_GROWTH


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"executor": "parallel", "placement": {1: "builtin"}}])
def test_children_forked_while_another_thread_runs_new_shapes(options):
    session, stop = nnweave.load(DIGITS, threads=2, **options), threading.Event()
    expected = session.run(IMAGES[:40])["digit"]

    def keep_running():
        for turn in range(10**9):
            if stop.is_set():
                break
            session.run(IMAGES[: turn % 300])

    def in_child():
        assert np.array_equal(session.run(IMAGES[:40])["digit"], expected)
        session.close()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            for _ in range(100):
                child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            stop.set()
    running.result()


@pytest.mark.parametrize("form", graph_forms.FORMS)
def test_loading_is_linear_from_a_thousand_to_ten_thousand_operators(form):
    def cost(operators):
        """Calls stand for time, as they do not depend on what else the machine does."""
        gc.collect()
        tracemalloc.start()
        try:
            with cProfile.Profile() as profile:
                nnweave.load(graph_forms.model(form, operators))
            calls = sum(entry.callcount for entry in profile.getstats())
            return np.array([calls, tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()

    cost(100)  # imports, and compiles the kernels
    assert all(cost(10_000) < 13 * cost(1000)), "ten times, and a logarithm for sorting"
