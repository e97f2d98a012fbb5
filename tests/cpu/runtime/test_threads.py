import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from nnweave.compiler import ARENA, FIRST_COUNTER, LaunchLoop
from nnweave.errors import ExecutionError
from tests.support.native_kernels import HEAVY, X, Y, direct, executable, execute, step

pytestmark = pytest.mark.usefixtures("many_cpus")


def counting(library, items, threads, cycles=HEAVY):
    """Adds 101 in place, so an item that is done twice, never or out of turn shows."""
    loop = LaunchLoop(5, FIRST_COUNTER, [step("slow_add", ARENA, ARENA, 20, items, cycles)])
    steps = [step("add", X, ARENA, 0, items, cycles), loop, step("add", ARENA, Y, 1, items, cycles)]
    return executable(library, steps, (items,), threads)


def threads_seen(runnable, items, wanted):
    seen = set()
    for _ in range(1000):
        seen = set(execute(runnable, np.arange(items)).tolist())
        if len(seen) >= wanted:
            break
    return len(seen)


@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize("cycles", [10_000, 100_000, HEAVY])
def test_each_item_is_done_once(library, threads, cycles):
    for items in (1, 2, 3, 7, 64, 1001):
        run, x = direct(counting(library, items, threads, cycles)), np.arange(items)
        assert all((run(x)["y"] == x + 101).all() for _ in range(30))


def test_workers_take_part_and_wake_from_sleep(library):
    runnable = executable(library, [step("mark_thread", X, Y, 200_000, 64, HEAVY)], (64,), 2)
    for _ in range(2):
        assert threads_seen(runnable, 64, wanted=2) == 2
        time.sleep(0.05)


def test_a_small_call_stays_on_the_caller(library):
    runnable = executable(library, [step("mark_thread", X, Y, 1, 64, 1000)], (64,), 8)
    assert threads_seen(runnable, 64, wanted=2) == 1


def test_a_short_run_is_soon_tried_alone(library):
    runnable = executable(library, [step("mark_thread", X, Y, 20_000, 64, 10**6)], (64,), 2)
    seen = [len(set(execute(runnable, np.arange(64)).tolist())) for _ in range(16)]
    assert seen[8:] == [1] * 8


def test_a_failure_in_any_share_is_reported(library):
    runnable = executable(library, [step("checked_copy", X, Y, 0, 9999, HEAVY)], (9999,), 4)
    for place in range(0, 9999, 99):
        with pytest.raises(ExecutionError):
            execute(runnable, -(np.arange(9999) == place).astype(np.int64))


def test_eight_threads_on_one_executable(library):
    runnable = counting(library, 500, threads=3)
    run = direct(runnable)

    def all_right(seed):
        inputs = np.random.default_rng(seed).integers(0, 10**9, (150, 500))
        return all((run(x)["y"] == x + 101).all() for x in inputs) and all(
            (execute(runnable, x) == x + 101).all() for x in inputs
        )

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(all_right, range(8)))


FORKS_AND_EXITS = """
import os, sys, threading, warnings
import numpy as np
from tests.support.native_kernels import *

warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
x = np.arange(2000)

def loaded():
    steps = [step("slow_add", X, Y, 100, x.size, HEAVY)]
    return direct(executable(load_kernels(), steps, x.shape, threads=2))

def forever(action):
    while True:
        action()

run = loaded()
for action in (lambda: run(x), loaded):
    threading.Thread(target=forever, args=(action,), daemon=True).start()
for _ in range(4):
    run(x)
    if not (child := os.fork()):
        right = all((function(x)["y"] == x + 100).all() for function in (run, loaded()))
        del run
        sys.exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0
print("done")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_and_exit_while_other_threads_run_and_compile():
    command, root = [sys.executable, "-c", FORKS_AND_EXITS], Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")
