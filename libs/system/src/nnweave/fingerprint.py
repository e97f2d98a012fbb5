"""Names the code that this process runs, for the keys of cache entries.

The package imports this first, since it notes the time from which a changed file matters.
"""

# ruff: noqa: PTH116, PTH119, PTH123 (there are hundreds of paths)
import hashlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol

_STARTED_NS = time.time_ns()
_PRIVATE = os.urandom(32).hex()
_COARSEST_CLOCK_NS = 3 * 10**9
_NEVER_RUN = "nnweave/testing"
"""The conformance kit, which only some installations have."""

_digests: dict[tuple[str, ...], str] = {}
_unchanged: set[str] = set()
"""Files that were as at the start, both when they were imported and when they were hashed."""


class Memo(Protocol):
    """Keeps digests from one process to the next."""

    def get(self, key: str) -> Any: ...

    def put(self, key: str, value: bytes, /) -> None: ...


def source_fingerprint(*locations: str) -> str:
    """Changes with any Python file in a package's folders, as versions do not in a checkout.

    It does not depend on where or when they were installed. If the package is upgraded or edited
    while a process runs, its files no longer say what code that process has, and it gets a
    fingerprint that no other shares. Any import may bring that about, so take the fingerprint again
    to store what has been made.
    """
    return _fingerprint(locations, len(sys.modules))


def package_fingerprint(name: str, memo: Memo | None = None) -> str:
    """Of a top-level package or module, if that has been imported."""
    if (package := sys.modules.get(name)) is None:
        return "none"
    locations = (*(getattr(package, "__path__", None) or [str(package.__file__)]),)
    with suppress(OSError):
        _digest(locations, memo)
    return source_fingerprint(*locations)


def modules_in(package: str) -> list[str]:
    """Those that have been imported."""
    return _modules_by_package(len(sys.modules)).get(package, [])


@lru_cache(maxsize=1)
def _modules_by_package(modules_imported: int) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in list(sys.modules):
        package, dot, _ = name.partition(".")
        if dot:
            found[package].append(name)
    return found


@lru_cache
def _fingerprint(locations: tuple[str, ...], modules_imported: int) -> str:
    """`modules_imported` is only part of the key, so that each new import has it look again."""
    try:
        on_disk = _digest(locations)
        files = _imported_files(locations)
        if any(_changed_since(_STARTED_NS, os.stat(file)) for file in files - _unchanged):
            return _PRIVATE
    except OSError:
        return _PRIVATE
    _unchanged.update(files)
    return on_disk


def _imported_files(locations: tuple[str, ...]) -> set[str]:
    package = os.path.basename(locations[0]).removesuffix(".py")
    modules = map(sys.modules.get, [package, *modules_in(package)])
    return {file for module in modules if (file := getattr(module, "__file__", None))}


def _changed_since(then_ns: int, status: os.stat_result) -> bool:
    """On Windows, ctime is when the file was made. A future stamp is another machine's."""
    now = time.time_ns()
    return then_ns <= status.st_ctime_ns <= now or then_ns <= status.st_mtime_ns <= now


def _digest(locations: tuple[str, ...], memo: Memo | None = None) -> str:
    """The same whether a package lies in one folder or in several."""
    if locations not in _digests:
        sources = sorted(x for at in locations for x in _sources(at, os.path.basename(at)))
        paths = [path for _, path in sources]
        key = memo and _stamps(paths)
        if memo and key and (known := memo.get(key)) is not None:
            digest = bytes(known)
        else:
            digest = _hash(sources)
            if memo and key and key == _stamps(paths):
                memo.put(key, digest)
        _digests.setdefault(locations, digest.hex())
    return _digests[locations]


def _stamps(paths: list[str]) -> str | None:
    """Stands for the files' contents, unless one is so new that a write might not stamp it."""
    stamps = [(x.st_ctime_ns, x.st_mtime_ns, x.st_size, x.st_ino) for x in map(os.stat, paths)]
    is_settled = bool(stamps) and max(stamps)[0] < time.time_ns() - _COARSEST_CLOCK_NS
    return f"{paths}{stamps}" if is_settled and sys.platform != "win32" else None


def _hash(sources: list[tuple[str, str]]) -> bytes:
    digest = hashlib.sha256()
    for name, path in sources:
        with open(path, "rb", buffering=0) as file:
            digest.update(b"\0%b\0%b" % (name.encode(errors="replace"), file.read()))
    return digest.digest()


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
