"""The calls that generated code makes for threads and time, as its target's system spells them."""

from nnweave.compiler.dsl import Pointer, Register
from nnweave.ir import int32, int64
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.system import call

_CLOCK_MONOTONIC = 1  # Linux
_CLOCK_UPTIME_RAW = 8  # macOS
_FOR_EVER = 0xFFFF_FFFF


class Monitor:
    """A mutex and a condition variable, each in 128 bytes that are zeros at first."""

    def __init__(self, mutex: Pointer, condition: Pointer) -> None:
        self._k, self._mutex, self._condition = function_of(mutex), mutex, condition
        self._is_windows = function_of(mutex).target.system == "windows"

    def initialize(self) -> None:
        if not self._is_windows:  # where zeros will do
            _call(self._k, "pthread_mutex_init", self._mutex, 0)
            _call(self._k, "pthread_cond_init", self._condition, 0)

    def lock(self) -> None:
        name = "AcquireSRWLockExclusive" if self._is_windows else "pthread_mutex_lock"
        _call(self._k, name, self._mutex)

    def unlock(self) -> None:
        name = "ReleaseSRWLockExclusive" if self._is_windows else "pthread_mutex_unlock"
        _call(self._k, name, self._mutex)

    def wait(self) -> None:
        """It may also return without a `notify`."""
        if self._is_windows:
            _call(self._k, "SleepConditionVariableSRW", self._condition, self._mutex, _FOR_EVER, 0)
        else:
            _call(self._k, "pthread_cond_wait", self._condition, self._mutex)

    def notify(self) -> None:
        name = "WakeConditionVariable" if self._is_windows else "pthread_cond_signal"
        _call(self._k, name, self._condition)


def start_thread(function: Register, argument: Pointer) -> None:
    """The thread lasts as long as the process. The system may refuse it."""
    k = function_of(function)
    if k.target.system == "windows":
        _call(k, "CreateThread", 0, 0, function, argument, 0, 0)
    else:
        _call(k, "pthread_create", k.stack_array(int64, 1), 0, function, argument)


def yield_core(k: LlvmFunction) -> None:
    """Let another thread have this core, if one is waiting for it."""
    if k.target.system == "windows":
        _call(k, "SwitchToThread")
    elif k.target.system == "darwin":  # whose `sched_yield` also drops the thread's priority
        _call(k, "thread_switch", 0, 0, 0)
    else:
        _call(k, "sched_yield")


def nanoseconds(k: LlvmFunction) -> Register:
    """The time on the clock of `time.perf_counter_ns`."""
    words = k.stack_array(int64, 2)
    if k.target.system == "windows":
        _call(k, "QueryPerformanceCounter", words)
        _call(k, "QueryPerformanceFrequency", words + 1)
        ticks, rate = words[0], words[1]
        return ticks // rate * 10**9 + ticks % rate * 10**9 // rate
    clock = _CLOCK_UPTIME_RAW if k.target.system == "darwin" else _CLOCK_MONOTONIC
    _call(k, "clock_gettime", k.constant(clock, int32), words)
    return words[0] * 10**9 + words[1]


def _call(k: LlvmFunction, name: str, *arguments: Register | Pointer | int) -> None:
    call(k, name, *arguments, result=int32)
