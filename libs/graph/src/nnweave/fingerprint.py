"""Names the code that this process runs, for the keys of cache entries.

The package imports this first, since it notes the time from which a changed file matters.
"""

# ruff: noqa: PTH116, PTH119 (there are hundreds of paths)
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from functools import cache, lru_cache

_STARTED_NS = time.time_ns()
_PRIVATE = os.urandom(32).hex()
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_PIECE_BYTES = 1 << 16
_NEVER_RUN = "nnweave/testing"
"""The conformance kit, which only some installations have."""

_unchanged: set[str] = set()
"""Files that were as at the start, both when they were imported and when they were hashed."""


def source_fingerprint(*locations: str) -> str:
    """Changes with any Python file in a package's folders, as versions do not in a checkout.

    It does not depend on where or when they were installed. If the package is upgraded or edited
    while a process runs, its files no longer say what code that process has, and it gets a
    fingerprint that no other shares. Any import may bring that about, so take the fingerprint again
    to store what has been made.
    """
    return _fingerprint(locations, len(sys.modules))


def package_fingerprint(name: str) -> str:
    """Of a top-level package or module, if that has been imported."""
    if (package := sys.modules.get(name)) is None:
        return "none"
    return source_fingerprint(*getattr(package, "__path__", None) or [str(package.__file__)])


@lru_cache
def _fingerprint(locations: tuple[str, ...], modules_imported: int) -> str:
    """`modules_imported` is only part of the key, so that each new import has it look again."""
    package = os.path.basename(locations[0]).removesuffix(".py")
    names = [package, *modules_in(package)]
    files = {file for name in names if (file := getattr(sys.modules.get(name), "__file__", None))}
    try:
        on_disk = _digest(locations)
        if any(map(_is_new, files - _unchanged)):
            return _PRIVATE
    except OSError:
        return _PRIVATE
    _unchanged.update(files)
    return on_disk


def modules_in(package: str) -> list[str]:
    """Those that have been imported."""
    prefix = f"{package}."
    return [name for name in list(sys.modules) if name.startswith(prefix)]


def _is_new(file: str) -> bool:
    """On Windows, ctime is when the file was made. A future stamp is another machine's."""
    status, now = os.stat(file), time.time_ns()
    return _STARTED_NS <= status.st_ctime_ns <= now or _STARTED_NS <= status.st_mtime_ns <= now


@cache
def _digest(locations: tuple[str, ...]) -> str:
    """The same whether a package lies in one folder or in several."""
    digest = hashlib.sha256()
    for name, path in sorted(x for at in locations for x in _sources(at, os.path.basename(at))):
        digest.update(b"\0%b\0" % name.encode(errors="replace"))
        descriptor = os.open(path, _READ_BYTES)  # `open` would make twice the system calls
        try:
            while piece := os.read(descriptor, _PIECE_BYTES):
                digest.update(piece)
        finally:
            os.close(descriptor)
    return digest.hexdigest()


def _sources(path: str, name: str) -> Iterator[tuple[str, str]]:
    """Each file's name within the package, and its path."""
    if path.endswith((".py", ".pyc")):
        yield name, path
    elif name != _NEVER_RUN:
        with os.scandir(path) as listing:
            for entry in listing:
                is_code = entry.name.endswith((".py", ".pyc"))
                if is_code or (entry.is_dir() and entry.name != "__pycache__"):
                    yield from _sources(entry.path, f"{name}/{entry.name}")
