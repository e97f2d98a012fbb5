"""The program of a worker process: calls functions of `tasks` under limits."""

import pickle
from contextlib import suppress

from nnweave_onnx.fallback import platform, tasks


def _reply(request: bytes) -> bytes:
    try:
        task, arguments = pickle.loads(request)
        return pickle.dumps(("done", getattr(tasks, task)(*arguments)), pickle.HIGHEST_PROTOCOL)
    except MemoryError:
        return pickle.dumps(("out of memory", None))
    except Exception as error:  # whatever NumPy and onnx's C++ raise, and more
        return pickle.dumps(("failed", f"{type(error).__name__}: {str(error).strip()}"))


def main() -> None:
    confinement, connection = platform.Confinement(), platform.connect_to_parent()
    with suppress(EOFError, ConnectionError):  # the parent has ended
        while True:
            confinement.allow(*connection.recv())
            connection.send_bytes(_reply(connection.recv_bytes()))


if __name__ == "__main__":
    main()
