"""The process's thread pool, in generated code: starting, spinning, sleeping, acquire and release.

A run acquires the idle workers that it can get and releases them at its end, so concurrent runs
never wait for each other. Workers know nothing of Python and end with the process.
"""

from collections.abc import Callable
from enum import IntEnum

from nnweave.compiler.dsl import Pointer, Register
from nnweave.ir import int64
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.system import (
    call,
    compare_and_swap,
    function_address,
    helper,
    load_acquire,
    pause,
    store_release,
)
from nnweave_cpu.platform.system_calls import Monitor, nanoseconds, start_thread, yield_core

_SPIN_NS = 500_000
"""How long a worker waits for more before it sleeps: 0.5% of a core at ten runs a second."""
_SPINS_PER_YIELD = 4096
"""About 0.1 ms: longer than the gaps within and between runs, as a yield may lose the core."""
_CYCLES_WORTH_WAKING = 600_000
"""A shorter run is nearly over by the time that a sleeping worker arrives."""

_UNSTARTED, _AWAKE, _ASLEEP = range(3)


class Worker(IntEnum):
    """A worker's memory, all zeros at first. Groups lie 128 bytes apart, as cores fetch them."""

    SHARE = 0  # what is left of its share of the current call
    ROW = 1
    RUN = 2
    RANK = 3  # its place in the run's team
    STATE = 16
    ACQUIRED = 17
    LAST_WANTED = 18  # when a short run last let it sleep
    MUTEX = 32
    CONDITION = 48


def spin_until(
    k: LlvmFunction, done: Callable[[], Register], now_and_then: Callable[[], None] = lambda: None
) -> None:
    """Wait on the core, but offer it at times: the awaited thread may have no other."""
    spins = k.variable(0)
    with k.loop_while(lambda: ~done()):
        pause(k)
        spins.value += 1
        with k.when((spins.value % _SPINS_PER_YIELD).equals(0)):
            yield_core(k)
            now_and_then()


def write_worker(
    module: LlvmFunction, has_work: Callable[[Pointer], Register], work: Callable[[Pointer], None]
) -> None:
    """Write the threads' function, and the one that `wake` calls."""
    k = helper(module, "worker", 1)
    worker = k.pointer(k.arguments[0], int64)
    with k.loop_while(lambda: k.constant(0).equals(0)):
        idle_since = k.variable(0)

        def sleep_if_idle() -> None:
            now = nanoseconds(k)
            idle_since.value = k.select(idle_since.value.equals(0), now, idle_since.value)
            with k.when(now - idle_since.value > _SPIN_NS):
                _sleep(worker)
                idle_since.value = 0

        spin_until(k, lambda: has_work(worker), sleep_if_idle)
        work(worker)
    k.ret(k.constant(0))
    _write_wake(module)


def wake(worker: Pointer) -> None:
    """Wake an acquired worker. One that is just falling asleep is missed; others do its share."""
    with worker.k.when(~_is_in(worker, _AWAKE)):
        call(function_of(worker), "wake", worker)


def acquire_worker(worker: Pointer, cycles: Register) -> Register:
    """Whether this worker now belongs to the caller, whose run takes `cycles`."""
    k = function_of(worker)
    acquired = k.variable(compare_and_swap(worker + Worker.ACQUIRED, 0, 1))
    with k.when(acquired.value & ~_is_in(worker, _AWAKE) & (cycles < _CYCLES_WORTH_WAKING)):
        # A short run gains nothing itself, but those that follow it closely do.
        now = nanoseconds(k)
        acquired.value = now - worker[Worker.LAST_WANTED] < _SPIN_NS
        worker[Worker.LAST_WANTED] = now
        with k.when(~acquired.value):
            release_worker(worker)
    with k.when(acquired.value):
        wake(worker)
    return acquired.value


def release_worker(worker: Pointer) -> None:
    store_release(worker + Worker.ACQUIRED, 0)


def _sleep(worker: Pointer) -> None:
    monitor = Monitor(worker + Worker.MUTEX, worker + Worker.CONDITION)
    monitor.lock()
    store_release(worker + Worker.STATE, _ASLEEP)
    with worker.k.loop_while(lambda: _is_in(worker, _ASLEEP)):
        monitor.wait()
    monitor.unlock()


def _write_wake(module: LlvmFunction) -> None:
    k = helper(module, "wake", 1)
    worker = k.pointer(k.arguments[0], int64)
    monitor = Monitor(worker + Worker.MUTEX, worker + Worker.CONDITION)
    with k.when(_is_in(worker, _UNSTARTED)):
        store_release(worker + Worker.STATE, _AWAKE)
        monitor.initialize()
        # If the system refuses a thread, this is a worker that never takes its share.
        start_thread(function_address(k, "worker"), worker)
        k.ret(k.constant(0))
    monitor.lock()
    store_release(worker + Worker.STATE, _AWAKE)
    monitor.unlock()
    monitor.notify()
    k.ret(k.constant(0))


def _is_in(worker: Pointer, state: int) -> Register:
    return load_acquire(worker + Worker.STATE).equals(state)
