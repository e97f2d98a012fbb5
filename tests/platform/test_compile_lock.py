"""Processes that start together compile once, and none waits long for one that is not at work."""

import subprocess
import sys
import threading
import time

import pytest

import nnweave
from nnweave import compile_lock
from tests.core.fuzz import DIGITS

HOLDER = """
import contextlib, sys, time, nnweave

def progress(_):
    print("compiling", flush=True)
    {meanwhile}
    return contextlib.nullcontext()

nnweave.load(sys.argv[1], cache_dir=sys.argv[2], backends=["builtin"], progress=progress)
"""


@pytest.fixture
def hold(tmp_path):
    """Starts a process, and returns it once it has the lock."""
    processes = []

    def start(meanwhile):
        command = [sys.executable, "-c", HOLDER.format(meanwhile=meanwhile), DIGITS, tmp_path]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert processes[-1].stdout.readline().strip() == b"compiling"
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def compiles(cache, monkeypatch, when_waiting=lambda: None, **limits):
    """Whether a load compiles. Limits that are not given are so long that they play no part."""
    compiled, waited = [], threading.Event()

    def sleep(seconds, sleep=time.sleep):
        if not waited.is_set():
            waited.set()
            when_waiting()
        sleep(seconds)

    def progress(description):
        compiled.append(description)
        return threading.Lock()

    for name, seconds in ({"SILENCE_SECONDS": 600, "LONGEST_WAIT_SECONDS": 600} | limits).items():
        monkeypatch.setattr(compile_lock, name, seconds)
    monkeypatch.setattr(time, "sleep", sleep)
    nnweave.load(DIGITS, cache_dir=cache, backends=["builtin"], progress=progress)
    assert waited.is_set() or "LONGEST_WAIT_SECONDS" in limits  # which may pass at once
    return bool(compiled)


def test_a_second_process_waits_and_loads_the_result(tmp_path, monkeypatch, hold):
    holder = hold("sys.stdin.readline()")

    def let_go():
        holder.stdin.write(b"\n")
        holder.stdin.flush()

    assert not compiles(tmp_path, monkeypatch, let_go)
    assert holder.wait() == 0 and not [*tmp_path.glob("models/.*")]


def test_a_killed_process_is_taken_over_from(tmp_path, monkeypatch, hold):
    assert compiles(tmp_path, monkeypatch, hold("time.sleep(600)").kill)


def test_a_stuck_process_is_given_up_on(tmp_path, monkeypatch, hold):
    hold("time.sleep(600)")
    assert compiles(tmp_path, monkeypatch, SILENCE_SECONDS=0.6)


def test_one_that_spins_shows_signs_of_life_but_is_given_up_on_too(tmp_path, monkeypatch, hold):
    hold("while True: pass")
    (lock,) = tmp_path.glob("models/.*")
    first = lock.stat().st_mtime_ns
    while lock.stat().st_mtime_ns == first:
        time.sleep(0.05)
    assert compiles(tmp_path, monkeypatch, LONGEST_WAIT_SECONDS=0.1)
