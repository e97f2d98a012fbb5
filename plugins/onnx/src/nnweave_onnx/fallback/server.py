"""The program of a worker process: calls functions of `kernels` under limits."""

import pickle
import resource
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from nnweave_onnx.fallback import kernels

_OWN_BYTES = 1 << 29
"""For Python and its libraries, on top of the model's limit."""


def _limit(seconds: float, memory_bytes: int) -> None:
    """SIGPROF ends the process even inside C code, and even if its parent is gone."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    most = 2**63 - 1 if ceiling == resource.RLIM_INFINITY else ceiling
    resource.setrlimit(resource.RLIMIT_DATA, (min(memory_bytes + _OWN_BYTES, most), ceiling))


def serve(connection: Connection) -> None:
    def reply() -> bytes:
        request = connection.recv_bytes()
        try:
            task, arguments = pickle.loads(request)
            return pickle.dumps(("done", getattr(kernels, task)(*arguments)), protocol=5)
        except MemoryError:
            return pickle.dumps(("out of memory", None))
        except Exception as error:  # whatever NumPy and onnx's C++ raise, and more
            return pickle.dumps(("failed", f"{type(error).__name__}: {str(error).strip()}"))

    with suppress(EOFError, ConnectionError):  # the parent has ended
        while True:
            _limit(*connection.recv())
            connection.send_bytes(reply())


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the parent may have ignored it
    serve(Connection(0))
