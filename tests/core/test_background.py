"""What a load does beside its own thread: background jobs, and rarer garbage collections."""

import _thread
import gc
import threading
import time
import weakref
from functools import partial

import pytest

from nnweave.concurrency import Background
from nnweave.garbage import rare_collections


def refuse_thread(*_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("has_threads", [True, False])
def test_each_job_gives_its_result(has_threads, monkeypatch):
    if not has_threads:
        monkeypatch.setattr(_thread, "start_new_thread", refuse_thread)
    with Background(3) as background:
        for number in range(20):
            background.submit(number, partial(pow, number, 2))
        assert dict(background.results()) == {number: number**2 for number in range(20)}


def test_a_failure_reaches_the_caller():
    with Background(1) as background, pytest.raises(ZeroDivisionError):
        background.submit("job", lambda: 1 / 0)
        list(background.results())


def test_leaving_waits_for_the_running_job_and_drops_the_rest():
    began, done = threading.Event(), []

    def first():
        began.set()
        while not background._is_closed:
            time.sleep(0.001)
        done.append("first")

    with Background(1) as background:
        background.submit(1, first)
        background.submit(2, lambda: done.append("second"))
        began.wait()
    assert done == ["first"]


@pytest.mark.parametrize("has_aged", [False, True])
def test_cycles_made_meanwhile_are_freed(has_aged):
    class Cycle:
        def __init__(self):
            self.itself = self

    with rare_collections() as collect:
        cycle = Cycle()
        if has_aged:
            gc.collect()
        reference = weakref.ref(cycle)
        del cycle
        collect()
        assert reference() is None


@pytest.mark.parametrize("threshold", [0, 700, 10**7])
def test_the_collector_is_left_as_it_was(threshold):
    before = gc.get_threshold()
    gc.set_threshold(threshold, *before[1:])
    try:
        with pytest.raises(KeyError), rare_collections():
            with rare_collections():
                pass
            assert (gc.get_threshold()[0] == threshold) == (threshold != 700)
            raise KeyError
        assert gc.get_threshold() == (threshold, *before[1:])
    finally:
        gc.set_threshold(*before)
