"""The program of a worker process: calls functions of `tasks` under limits."""

import os
import pickle
import resource
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from nnweave_onnx.fallback import tasks

_OWN_BYTES = 1 << 29
"""For Python and its libraries, on top of the model's limit."""

_PARENT_CHECK_SECONDS = 1.0


def _end_with_parent() -> None:
    """A closed connection does not suffice: a task may take hours, and forks keep it open."""
    parent = os.getppid()

    def check(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(0)

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)


def _set_limits(seconds: float, memory_bytes: int) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF ends the process even inside C code
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    most = 2**63 - 1 if ceiling == resource.RLIM_INFINITY else ceiling
    resource.setrlimit(resource.RLIMIT_DATA, (min(memory_bytes + _OWN_BYTES, most), ceiling))


def _reply(request: bytes) -> bytes:
    try:
        task, arguments = pickle.loads(request)
        return pickle.dumps(("done", getattr(tasks, task)(*arguments)), pickle.HIGHEST_PROTOCOL)
    except MemoryError:
        return pickle.dumps(("out of memory", None))
    except Exception as error:  # whatever NumPy and onnx's C++ raise, and more
        return pickle.dumps(("failed", f"{type(error).__name__}: {str(error).strip()}"))


def main() -> None:
    # The parent's choice to block or ignore a signal is inherited.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _end_with_parent()
    connection = Connection(0)
    with suppress(EOFError, ConnectionError):  # the parent has ended
        while True:
            _set_limits(*connection.recv())
            connection.send_bytes(_reply(connection.recv_bytes()))


if __name__ == "__main__":
    main()
