"""Names the code that this process runs, for the keys of cache entries.

The package imports this first, since it notes the time from which a changed file matters.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

_STARTED_NS = time.time_ns()
_PRIVATE = os.urandom(32).hex()


def source_fingerprint(location: str) -> str:
    """Changes with any Python file in a package's folder, as versions do not in a checkout.

    If the package is upgraded or edited while a process runs, its files no longer say what code
    that process has, and it gets a fingerprint that no other shares. Any import may bring that
    about, so take the fingerprint again to store what has been made.
    """
    return _fingerprint(location, len(sys.modules))


@lru_cache
def _fingerprint(location: str, modules_imported: int) -> str:
    """`modules_imported` is only part of the key, so that each new import has it look again."""
    try:
        on_disk = _digest(location)
        statuses = list(map(os.stat, _imported_files(location)))
    except OSError:
        return _PRIVATE
    # On Windows, ctime is when the file was made.
    changes = [stamp for status in statuses for stamp in (status.st_ctime_ns, status.st_mtime_ns)]
    now = time.time_ns()  # a later stamp comes from another machine's clock
    return _PRIVATE if any(_STARTED_NS <= change <= now for change in changes) else on_disk


def _imported_files(location: str) -> list[str]:
    if location.endswith(".py"):
        return [location]
    package = Path(location).name
    names = [package, *(name for name in list(sys.modules) if name.startswith(f"{package}."))]
    return [file for name in names if (file := getattr(sys.modules.get(name), "__file__", None))]


@cache
def _digest(location: str) -> str:
    return hashlib.sha256(repr(sorted(_stamps(location))).encode()).hexdigest()


def _stamps(location: str) -> Iterator[tuple[str, int, int]]:
    if location.endswith(".py"):
        status = os.stat(location)  # noqa: PTH116 (hundreds per load)
        yield location, status.st_size, status.st_mtime_ns
        return
    with os.scandir(location) as listing:
        for entry in listing:
            if entry.name.endswith(".py") or (entry.is_dir() and entry.name != "__pycache__"):
                yield from _stamps(entry.path)
