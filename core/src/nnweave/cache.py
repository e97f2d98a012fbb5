"""The per-user disk cache. Whatever goes wrong with it costs a rebuild and nothing else."""

import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from nnweave import platform
from nnweave.backend import HostAllocator
from nnweave.files import write_atomically
from nnweave.fingerprint import source_fingerprint
from nnweave.ir import Array
from nnweave.memory import ALIGNMENT

__all__ = ["DiskCache", "source_fingerprint"]

_MAGIC = b"nnweave\x01"  # ends in the version of the format
_HEADER_BYTES = len(_MAGIC) + 4
_DISK_BLOCK = 4096
_SWEEPS_PER_FILL = 64
_OWN_FILE = re.compile(r"[0-9a-f]{40}|\.nnweave-[0-9a-f]+")
"""An entry, or the draft of a writer that was killed. The folder may hold a user's files too."""


class DiskCache:
    """Checksummed bytes by key, in a folder of the cache such as `ModelContext.cache_dir`.

    Entries may be run as code, so none is read if others can write to it or to a folder above it.
    """

    def __init__(self, folder: Path | None, limit_bytes: int = 1 << 30) -> None:
        folder = folder and Path(os.path.realpath(folder))
        self._folder = folder if folder and _is_trusted(folder) else None
        self._limit = limit_bytes

    def get(self, key: str) -> Array | None:
        """The entry as read-only uint8, aligned to 64 bytes."""
        name = _entry_name(key)
        try:
            with self.open_unchecked(key) as file:
                size = os.fstat(file.fileno()).st_size
                if not _HEADER_BYTES <= size <= self._limit:
                    return None
                payload = HostAllocator().allocate(size - _HEADER_BYTES, ALIGNMENT)
                header, count = file.read(_HEADER_BYTES), file.readinto(payload.data)
        except OSError:
            return None
        payload.flags.writeable = False
        return payload if count == payload.size and header == _header(name, payload.data) else None

    def put(self, key: str, *pieces: bytes | memoryview) -> None:
        """Store the pieces, one after another, as one entry."""
        if self._folder is not None:
            self.put_unchecked(key, _header(_entry_name(key), *pieces), *pieces)

    @contextmanager
    def open_unchecked(self, key: str) -> Iterator[BufferedReader]:
        """The entry's file, whose contents the caller must check, or else an `OSError`."""
        if self._folder is None:
            raise FileNotFoundError(key)
        descriptor = platform.open_plain_file(f"{self._folder}/{_entry_name(key)}")
        with os.fdopen(descriptor, "rb") as file:
            if not platform.is_private(descriptor):
                raise PermissionError(key)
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


def _is_trusted(folder: Path) -> bool:
    """Make the folder if need be, and check that nobody else can fill it or swap it for another."""
    for level in (*reversed(folder.parents), folder):
        try:
            if not level.is_dir():
                level.mkdir(mode=0o700, exist_ok=True)
            is_own = level in (folder, folder.parent)
            is_safe = platform.is_private(level) if is_own else platform.keeps_its_children(level)
        except OSError:
            return False
        if not is_safe:
            warnings.warn(
                f"{level}: other users can write to this folder, so nothing is cached; "
                f"make it yours alone ({platform.MAKE_PRIVATE}) or set NNWEAVE_CACHE_DIR",
                stacklevel=1,
            )
            return False
    return True


def _sweep(folder: Path, limit: int) -> None:
    """Delete what was used longest ago, until the rest fits."""
    entries = []
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in (entry for entry in listing if _OWN_FILE.fullmatch(entry.name)):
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
