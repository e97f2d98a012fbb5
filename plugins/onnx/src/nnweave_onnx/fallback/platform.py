"""All that differs between Linux, macOS and Windows in starting and limiting a worker process.

`start` runs in the parent. The others run in the worker.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_PARENT_CHECK_SECONDS = 1.0

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import threading
    import time
    from ctypes import c_size_t, c_void_p
    from multiprocessing.connection import PipeConnection

    OUT_OF_TIME = 1816
    """The exit status of a worker that has used up its CPU time: ERROR_NOT_ENOUGH_QUOTA."""

    _EXTENDED_LIMITS = 9
    _LIMIT_TIME_AND_MEMORY = 0x102  # JOB_OBJECT_LIMIT_PROCESS_TIME and _PROCESS_MEMORY
    _TICKS_PER_SECOND = 10**7
    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateJobObjectW.restype = c_void_p

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

        _fields_ = (
            ("process_time", ctypes.c_int64),
            ("job_time", ctypes.c_int64),
            ("flags", ctypes.c_uint32),
            ("unused", c_size_t * 11),
            ("process_memory", c_size_t),
            ("also_unused", c_size_t * 3),
        )

    def start(command: Sequence[str], env: Mapping[str, str], pipe: int) -> subprocess.Popen[bytes]:
        """A process with the pipe as its standard input, which Ctrl-C does not reach."""
        this = _winapi.GetCurrentProcess()
        copy = _winapi.DuplicateHandle(this, pipe, this, 0, False, _winapi.DUPLICATE_SAME_ACCESS)
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        with os.fdopen(msvcrt.open_osfhandle(copy, 0), "rb", buffering=0) as stdin:
            # Its own parent may be a virtual environment's launcher, so it is told ours.
            command = [*command, str(os.getpid())]
            return subprocess.Popen(command, stdin=stdin, env=env, creationflags=flags)

    def connect() -> Any:
        return PipeConnection(msvcrt.get_osfhandle(0))

    class Confinement:
        """Ends this process when its parent ends, or when a task takes too long.

        The job's limits hold even inside C code. But Windows looks at a job's time only every few
        seconds, so a thread does too.
        """

        def __init__(self) -> None:
            self._job = c_void_p(_kernel32.CreateJobObjectW(None, None))
            _kernel32.AssignProcessToJobObject(self._job, c_void_p(_winapi.GetCurrentProcess()))
            self._deadline = float("inf")
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(sys.argv[1]))
            threading.Thread(target=self._watch, args=[handle], daemon=True).start()

        def allow(self, seconds: float, memory_bytes: int) -> None:
            self._deadline = time.process_time() + seconds
            limits = _JobLimits(flags=_LIMIT_TIME_AND_MEMORY)
            limits.process_time = min(int(self._deadline * _TICKS_PER_SECOND), 2**62)
            limits.process_memory = min(memory_bytes, sys.maxsize)
            size = ctypes.sizeof(limits)
            _kernel32.SetInformationJobObject(
                self._job, _EXTENDED_LIMITS, ctypes.byref(limits), size
            )

        def _watch(self, parent: int) -> None:
            while _winapi.WaitForSingleObject(parent, int(1000 * _PARENT_CHECK_SECONDS)):
                if time.process_time() > self._deadline:
                    os._exit(OUT_OF_TIME)
            os._exit(0)

else:
    from multiprocessing.connection import Connection

    OUT_OF_TIME = -signal.SIGPROF
    """The exit status of a worker that has used up its CPU time."""

    _TASK_INFO, _TASK_INFO_WORDS = 4, 12  # macOS's PROC_PIDTASKINFO, and its proc_taskinfo

    def start(command: Sequence[str], env: Mapping[str, str], pipe: int) -> subprocess.Popen[bytes]:
        """A process with the pipe as its standard input, which Ctrl-C does not reach."""
        return subprocess.Popen(command, stdin=pipe, env=env, start_new_session=True)

    def connect() -> Any:
        return Connection(0)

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

            signal.setitimer(signal.ITIMER_PROF, seconds)  # it ends the process even inside C code
            _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
            most = sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling
            allowed = min(self._reserved_bytes + memory_bytes, most)
            # macOS refuses a limit that is passed already. The one before then stays.
            with suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_DATA, (allowed, ceiling))

        def _end_if_orphaned(self, *_: object) -> None:
            if os.getppid() != self._parent:
                os._exit(0)

    def _virtual_size() -> int:
        """macOS counts all of it as data, and every process there reserves many gigabytes."""
        info = (ctypes.c_uint64 * _TASK_INFO_WORDS)()
        query = os.getpid(), _TASK_INFO, ctypes.c_uint64(), info, ctypes.sizeof(info)
        ctypes.CDLL(None).proc_pidinfo(*query)
        return int(info[0])
