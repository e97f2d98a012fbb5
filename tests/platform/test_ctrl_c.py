"""Ctrl-C as a real signal, which Python delivers at other moments in each version."""

import _thread
import signal
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.concurrency import fork_safe_lock
from tests.core.test_interruptions import in_time, interrupted, two_counters
from tests.core.test_robustness import endless
from tests.support.mocks import Model


@contextmanager
def interrupting():
    """Gives `attempt(action)`, which repeats the action until Ctrl-C stops it at some moment."""
    armed, done = [], []

    def handle(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    def press():
        while not done:
            time.sleep(0.0002)
            _thread.interrupt_main()

    def attempt(action):
        try:
            armed.append(True)
            while True:
                action()
        except KeyboardInterrupt:
            pass

    handler, interval = signal.signal(signal.SIGINT, handle), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    (presser := threading.Thread(target=press)).start()
    try:
        yield attempt
    finally:
        done.append(True)
        presser.join()
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGINT, handler)


def test_a_lock_is_never_left_held():
    lock = fork_safe_lock()

    def hold():
        with lock:
            pass

    with interrupting() as attempt:
        for _ in range(300):
            attempt(hold)
            assert lock.acquire(blocking=False)
            lock.release()


@pytest.mark.parametrize("options", [{}, {"timeout": 600}, {"backends": ["builtin"]}])
def test_a_session_with_state_goes_on(options):
    session, x = nnweave.load(Model(two_counters, x=(3,)), **options), np.ones(3, np.float32)
    session.run(x)
    with interrupting() as attempt:
        for _ in range(100):
            attempt(lambda: (session.run(x), session.reset()))
            first, second = in_time(lambda: session.run(x)).values()
            assert first.tolist() == second.tolist()


def long_product(b, x):
    for _ in range(2000):
        x = b.add(ops.MatMul(), x, x)
    return x


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(
    ("model", "options"),
    [(Model(endless, x=()), {"executor": "parallel"}), (Model(long_product, x=(2048, 2048)), {})],
    ids=["waiting for workers", "in generated code"],
)
def test_a_long_run_stops(model, options):
    session = nnweave.load(model, **options)
    x = np.zeros(session.inputs[0].shape, np.float32)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        session.run(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_compiler_can_be_used_again():
    from nnweave_cpu.llvm.function import LlvmFunction
    from nnweave_cpu.platform.processor import host_target
    from nnweave_cpu.runtime.library import cached_objects

    def compile_nothing():
        k = LlvmFunction("nothing", [], None, host_target())
        k.ret()
        return cached_objects(k.target, {k.name: lambda: k}, None)

    expected, moment = compile_nothing(), 0
    while interrupted(compile_nothing, moment):
        assert in_time(compile_nothing) == expected
        moment += 1
    assert moment > 20  # it was interrupted at each call on the way
