"""All that differs between Linux, macOS and Windows in starting and limiting a worker process.

A task may stay in C code and keep the GIL, so no thread of the worker could limit it. On Windows
the parent's `Process` does; elsewhere the worker's `Confinement` does, by signals.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import weakref
    from ctypes import byref, c_size_t, c_void_p
    from multiprocessing.connection import PipeConnection

    OUT_OF_TIME = 1816
    """The exit status of a worker that has used up its CPU time: ERROR_NOT_ENOUGH_QUOTA."""

    _STARTUP_SECONDS = 30
    _TICKS_PER_SECOND = 10**7
    _EXTENDED_LIMITS = 9
    _LIMIT_MEMORY, _KILL_ON_CLOSE = 0x100, 0x2000
    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateJobObjectW.restype = c_void_p

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", ctypes.c_uint32),
            ("unused", c_size_t * 11),
            ("process_memory", c_size_t),
            ("also_unused", c_size_t * 3),
        )

    class Process(subprocess.Popen[bytes]):
        """It reads the pipe, gets no Ctrl-C, and is in a job that ends when its parent does."""

        _handle: int

        def __init__(self, command: Sequence[str], env: Mapping[str, str], pipe: int) -> None:
            python, *arguments = command
            if python == sys.executable:  # a virtual environment's only launches the real one
                python = sys._base_executable  # type: ignore[attr-defined]
                env = {**env, "__PYVENV_LAUNCHER__": sys.executable}
            us = _winapi.GetCurrentProcess()
            copy = _winapi.DuplicateHandle(us, pipe, us, 0, False, _winapi.DUPLICATE_SAME_ACCESS)
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
            with os.fdopen(msvcrt.open_osfhandle(copy, 0), "rb", buffering=0) as stdin:
                super().__init__([python, *arguments], stdin=stdin, env=env, creationflags=flags)
            self._job = c_void_p(_kernel32.CreateJobObjectW(None, None))
            weakref.finalize(self, _kernel32.CloseHandle, self._job).atexit = False
            _kernel32.AssignProcessToJobObject(self._job, c_void_p(self._handle))
            self._deadline = 0.0

        def allow(self, seconds: float, memory_bytes: int) -> None:
            self._deadline = seconds + (self._cpu_seconds() if self._deadline else _STARTUP_SECONDS)
            limits = _JobLimits(flags=_LIMIT_MEMORY | _KILL_ON_CLOSE)
            limits.process_memory = min(memory_bytes, sys.maxsize)
            information = _EXTENDED_LIMITS, byref(limits), ctypes.sizeof(limits)
            _kernel32.SetInformationJobObject(self._job, *information)

        def end_if_late(self) -> None:
            if self._cpu_seconds() > self._deadline:
                with suppress(PermissionError):  # it is ending already
                    _winapi.TerminateProcess(self._handle, OUT_OF_TIME)

        def _cpu_seconds(self) -> float:
            _, _, in_kernel, in_user = times = [ctypes.c_uint64() for _ in range(4)]
            _kernel32.GetProcessTimes(c_void_p(self._handle), *map(byref, times))
            return (in_kernel.value + in_user.value) / _TICKS_PER_SECOND

    class Confinement:
        def allow(self, seconds: float, memory_bytes: int) -> None:
            """The parent sees to it."""

    def connect_to_parent() -> Any:
        return PipeConnection(msvcrt.get_osfhandle(0))

else:
    from multiprocessing.connection import Connection

    OUT_OF_TIME = -signal.SIGPROF
    """The exit status of a worker that has used up its CPU time."""

    _PARENT_CHECK_SECONDS = 1.0
    _TASK_INFO, _TASK_INFO_WORDS = 4, 12  # macOS's PROC_PIDTASKINFO, and its proc_taskinfo

    class Process(subprocess.Popen[bytes]):
        """The fallback's process, which reads the pipe and gets no Ctrl-C."""

        def __init__(self, command: Sequence[str], env: Mapping[str, str], pipe: int) -> None:
            super().__init__(command, stdin=pipe, env=env, start_new_session=True)

        def allow(self, seconds: float, memory_bytes: int) -> None:
            """The worker sees to it."""

        def end_if_late(self) -> None:
            """The worker sees to it."""

    class Confinement:
        """Ends this process when its parent ends, or when a task takes too long."""

        def __init__(self) -> None:
            # The parent's choice to block or ignore a signal is inherited.
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            self._parent = os.getppid()
            self._reserved_bytes = _virtual_size() if sys.platform == "darwin" else 0
            signal.signal(signal.SIGALRM, self._end_if_orphaned)
            signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)

        def allow(self, seconds: float, memory_bytes: int) -> None:
            import resource  # not in the parent, whose script may have a resource.py beside it

            signal.setitimer(signal.ITIMER_PROF, seconds)
            _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
            most = sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling
            allowed = min(self._reserved_bytes + memory_bytes, most)
            with suppress(ValueError):  # macOS refuses a limit that is passed; the last one stays
                resource.setrlimit(resource.RLIMIT_DATA, (allowed, ceiling))

        def _end_if_orphaned(self, *_: object) -> None:
            """A closed connection is too little: a task may take hours, and forks keep it open."""
            if os.getppid() != self._parent:
                os._exit(0)

    def _virtual_size() -> int:
        """macOS counts all of it as data, and every process there reserves many gigabytes."""
        info = (ctypes.c_uint64 * _TASK_INFO_WORDS)()
        query = os.getpid(), _TASK_INFO, ctypes.c_uint64(), info, ctypes.sizeof(info)
        ctypes.CDLL(None).proc_pidinfo(*query)
        return int(info[0])

    def connect_to_parent() -> Any:
        return Connection(0)
