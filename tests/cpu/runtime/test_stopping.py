"""A timeout or Ctrl-C ends a native run, however its work is divided."""

import signal
import threading

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.compiler import FIRST_COUNTER, LaunchLoop
from nnweave.graph_model import GraphModel
from nnweave.ir import Builder, TensorType
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.runtime.layouts import CHECKPOINT_CYCLES
from tests.support.native_kernels import X, Y, direct, executable, execute, step

pytestmark = pytest.mark.usefixtures("many_cpus")


@pytest.fixture
def ctrl_c_soon():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, 0.02)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("items", [1, 2, 100, 1001])
def test_a_call_in_stretches_does_each_item_once(library, threads, items):
    cycles = 7 * CHECKPOINT_CYCLES
    steps = [step("add", X, Y, 0, items), step("add", Y, Y, 1, items, cycles)]
    found = execute(executable(library, steps, (items,), threads), np.arange(items))
    np.testing.assert_array_equal(found, np.arange(items) + 1)


ENDLESS = {
    "many turns": lambda a, b: LaunchLoop(
        2**60, FIRST_COUNTER, [step("add", a, b, 1, 1, cycles=0)]
    ),
    "one call": lambda a, b: step("slow_add", a, b, 10**8, 10**5, cycles=10**14),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("work", ENDLESS.values(), ids=ENDLESS)
def test_ctrl_c_leaves_the_state_as_it_was(library, ctrl_c_soon, work, threads):
    x, state, lock = np.ones(10**5, np.int64), np.zeros(10**5, np.int64), threading.Lock()
    runnable = executable(library, [work(X + 1, X + 3)], x.shape, threads, inputs=2, outputs=2)
    run = direct(runnable, states=(state,), lock=lock)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c_soon()
        run(x)
    assert not state.any() and not lock.locked()


def long_scan():
    b = Builder(evaluate)
    x = b.input(TensorType(np.dtype(np.float32), (500, 500)), "x")
    rows = b.add(ops.Broadcast((10**9, 1)), compose.cut(b, x, {0: (0, 1, 1), 1: (0, 1, 1)}))

    def turn(s, carried, row):
        return [s.add(ops.Tanh(), s.add(ops.Add(), s.add(ops.MatMul(), *carried, x), *row))], []

    (y,), _ = compose.scan(b, turn, [x], [rows])
    b.label(y, "y")
    return GraphModel(b.finish([y]))


@pytest.mark.parametrize("at_load", [True, False])
def test_a_timeout_stops_a_compiled_loop(at_load):
    on_load, on_run = ({"timeout": 0.05}, {}) if at_load else ({}, {"timeout": 0.05})
    session = nnweave.load(long_scan(), backends=["cpu"], strict=True, **on_load)
    with pytest.raises(nnweave.Error, match="timeout"):
        session.run(np.ones((500, 500), np.float32), **on_run)
