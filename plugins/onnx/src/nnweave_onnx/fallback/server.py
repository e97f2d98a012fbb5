"""The program of a worker process: calls functions of `tasks` under limits."""

import pickle
from contextlib import suppress

from nnweave_onnx.fallback import platform, tasks

_OWN_BYTES = 1 << 29
"""For Python and its libraries, on top of the model's limit."""


def _reply(request: bytes) -> bytes:
    try:
        task, arguments = pickle.loads(request)
        return pickle.dumps(("done", getattr(tasks, task)(*arguments)), pickle.HIGHEST_PROTOCOL)
    except MemoryError:
        return pickle.dumps(("out of memory", None))
    except Exception as error:  # whatever NumPy and onnx's C++ raise, and more
        return pickle.dumps(("failed", f"{type(error).__name__}: {str(error).strip()}"))


def main() -> None:
    # A closed connection does not suffice to end it: a task may take hours, and forks keep it open.
    confinement, connection = platform.Confinement(), platform.connect()
    with suppress(EOFError, ConnectionError):  # the parent has ended
        while True:
            seconds, memory_bytes = connection.recv()
            confinement.allow(seconds, memory_bytes + _OWN_BYTES)
            connection.send_bytes(_reply(connection.recv_bytes()))


if __name__ == "__main__":
    main()
