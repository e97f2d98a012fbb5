"""The per-user disk cache. Whatever goes wrong with it costs a rebuild and nothing else."""

import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from io import BufferedReader
from pathlib import Path

from nnweave import platform
from nnweave.cache_index import EntryIndex
from nnweave.files import write_atomically
from nnweave.fingerprint import source_fingerprint
from nnweave.ir import Array
from nnweave.memory.plan import aligned_empty

__all__ = [
    "MODELS_LIMIT_BYTES",
    "CacheMissWarning",
    "DiskCache",
    "EntryIndex",
    "cache_files",
    "mark_shipped",
    "source_fingerprint",
]

MODELS_LIMIT_BYTES = 4 << 30
"""The most that a cache's folder `models` holds, so a larger file there is no entry."""
_SHIPPED_MARK = "SHIPPED"
_MAGIC = b"nnweave\x01"  # ends in the version of the format
_HEADER_BYTES = len(_MAGIC) + 4
_DISK_BLOCK = 4096
_SWEEPS_PER_FILL = 64
_OWN_FILE = re.compile(r"[0-9a-f]{40}|\.nnweave-[0-9a-f]+")
"""An entry, or a killed process's draft or lock. The folder may hold a user's files too."""


class CacheMissWarning(RuntimeWarning):
    """A model is being compiled, though the cache was shipped to spare that."""


class DiskCache:
    """Checksummed bytes by key, in a folder of the cache such as `ModelContext.cache_dir`.

    Entries may be run as code, so none is read if others can write to it or to a folder above it.
    """

    def __init__(
        self, folder: Path | None, limit_bytes: int = 1 << 30, *, quiet: bool = False
    ) -> None:
        folder = folder and Path(os.path.realpath(folder))
        self._folder = folder if folder and _is_trusted(folder, quiet) else None
        self._limit = limit_bytes

    def get(self, key: str) -> Array | None:
        """The entry as read-only uint8, aligned to 64 bytes."""
        return self._read(_entry_name(key))

    def has(self, key: str) -> bool:
        """Whether there is a file for the key, be it usable or not."""
        return self._folder is not None and os.path.lexists(self._folder / _entry_name(key))

    def values(self) -> Iterator[Array]:
        """Every usable entry."""
        entries = (self._read(file.name) for file in _own_files(self._folder))
        return (entry for entry in entries if entry is not None)

    def lock(self, key: str) -> AbstractContextManager[None]:
        """Lets one process at a time make an entry. A dead or stuck one is not awaited for long."""
        from nnweave.compile_lock import compile_lock

        name = f".nnweave-{_entry_name(key)}"
        return nullcontext() if self._folder is None else compile_lock(self._folder / name)

    def _read(self, name: str) -> Array | None:
        try:
            with self._open(name) as file:
                size = os.fstat(file.fileno()).st_size
                if not _HEADER_BYTES <= size <= self._limit:
                    return None
                payload = aligned_empty(size - _HEADER_BYTES)
                header, count = file.read(_HEADER_BYTES), file.readinto(payload.data)
        except OSError:
            return None
        payload.flags.writeable = False
        return payload if count == payload.size and header == _header(name, payload.data) else None

    def put(self, key: str, *pieces: bytes | memoryview) -> None:
        """Store the pieces, one after another, as one entry."""
        if self._folder is not None:
            self.put_unchecked(key, _header(_entry_name(key), *pieces), *pieces)

    def open_unchecked(self, key: str) -> AbstractContextManager[BufferedReader]:
        """The entry's file, whose contents the caller must check, or else an `OSError`."""
        return self._open(_entry_name(key))

    @contextmanager
    def _open(self, name: str) -> Iterator[BufferedReader]:
        if self._folder is None:
            raise FileNotFoundError(name)
        descriptor = platform.open_plain_file(f"{self._folder}/{name}")
        with os.fdopen(descriptor, "rb") as file:
            if not platform.is_private(descriptor):
                raise PermissionError(name)
            yield file

    def put_unchecked(self, key: str, *pieces: bytes | memoryview) -> bool:
        """As `put`, but with no header or checksum. Says whether the entry was written."""
        size = sum(map(len, pieces))
        if self._folder is None or size > self._limit // 2:
            return False
        name, is_written = _entry_name(key), False
        with suppress(OSError):  # read-only or full
            write_atomically(self._folder / name, *pieces, mode=0o644)
            is_written = True
        # Listing the folder is slow, so writers take turns by lot, in proportion to what they add.
        lot = int(name[:8], 16) / 2**32
        if lot < _SWEEPS_PER_FILL * (size + _DISK_BLOCK) / self._limit:
            _sweep(self._folder, self._limit)
        return is_written


def cache_files(cache_dir: Path, backends: Iterable[str]) -> dict[str, list[Path]]:
    """nnweave's own files in each folder of a cache. Deleting them harms no running session."""
    names = "models", "weights", *backends
    return {name: files for name in names if (files := [*map(Path, _own_files(cache_dir / name))])}


def mark_shipped(cache_dir: Path, shipped: bool = True) -> None:
    """In a shipped cache a miss warns, and what was compiled for a lesser machine serves."""
    if shipped:
        write_atomically(cache_dir / _SHIPPED_MARK, b"Made by `nnweave compile`.\n", mode=0o644)
        (cache_dir / _SHIPPED_MARK).chmod(0o644)  # whatever the umask
    else:
        (cache_dir / _SHIPPED_MARK).unlink(missing_ok=True)


def is_shipped(cache_dir: Path) -> bool:
    return os.path.exists(cache_dir / _SHIPPED_MARK)  # noqa: PTH110 (that one may raise)


def _own_files(folder: Path | None) -> list[os.DirEntry[str]]:
    if folder is not None:
        with suppress(OSError), os.scandir(folder) as listing:
            return [x for x in listing if _OWN_FILE.fullmatch(x.name) and not x.is_dir()]
    return []


def _is_trusted(folder: Path, quiet: bool) -> bool:
    """Make the folder if need be, and check that nobody else can fill it or swap it for another."""
    for level in (*reversed(folder.parents), folder):
        try:
            if not level.is_dir():
                level.mkdir(mode=0o700, exist_ok=True)
            is_own = level in (folder, folder.parent)
            is_safe = platform.is_private(level) if is_own else platform.keeps_its_children(level)
        except OSError:
            return False
        if not (is_safe or quiet):
            warnings.warn(
                f"{level}: other users can write to this folder or own it, so nothing is cached; "
                f"make it yours alone ({platform.MAKE_PRIVATE}) or set NNWEAVE_CACHE_DIR",
                stacklevel=1,
            )
        if not is_safe:
            return False
    return True


def _sweep(folder: Path, limit: int) -> None:
    """Delete what was used longest ago, until the rest fits."""
    entries = []
    for entry in _own_files(folder):
        with suppress(OSError):  # another process may be sweeping too
            status = entry.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size + _DISK_BLOCK
        if limit < 0:
            with suppress(OSError):
                Path(path).unlink()


def _entry_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:40]


def _header(name: str, *pieces: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(name.encode())
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return _MAGIC + checksum.to_bytes(4)
