"""One file of a model, whose contents stay as they were first read, or else reading them fails.

The file itself is never mapped: a writer could change the weights under a compilation, or cut the
file short and so kill the process. Loaders get a snapshot, which is a mapped temporary file that
has no name. Its SHA-256 digest is taken as it is written, so the digest names just those bytes.
"""

from __future__ import annotations

import hashlib
import io
import os
import stat
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnweave import platform
from nnweave.cache import DiskCache
from nnweave.errors import ExecutionError
from nnweave.ir import Array
from nnweave.ir.paging import track_pages
from nnweave.platform.file_systems import stamp_shows_writes

SMALL_FILE_BYTES = 1 << 20
"""Up to this size a file stays in memory. A larger one stays open, and is read when needed."""
MIN_SNAPSHOT_BYTES = 8 << 20
"""A smaller file is read into memory instead."""
_HEAD_BYTES = 256
_CHUNK_BYTES = 1 << 20
_WRITE_SECONDS = 10


class ModelFile:
    """Outlasts the file's renaming, replacement or deletion."""

    def __init__(self, origin: Path | bytes) -> None:
        self._digest: bytes | None = None
        self._data: bytes | None = None
        self._snapshot: Array | None = None
        self._descriptor: int | None = None
        self._stamp_is_proof = False
        """Whether the file has this digest for as long as it has this stamp."""
        self._digests: DiskCache | None = None
        if isinstance(origin, bytes):
            self._data, self.head = origin, origin[:_HEAD_BYTES]
        else:
            self._open(origin)

    def read(self) -> bytes:
        if (data := self._data) is None:
            if (contents := self._snapshot) is None:
                self._scan((memory := io.BytesIO()).write)
            data = self._data = memory.getvalue() if contents is None else contents.tobytes()
        return data

    def read_start(self, size: int) -> bytes:
        """At most `size` bytes from the start, without reading the rest."""
        if self._descriptor is not None:
            with suppress(OSError):
                start = platform.read_at(self._descriptor, min(size, self._size), 0)
                if _stamp_of(os.fstat(self._descriptor)) == self._stamp:
                    return start
        return self.view()[:size].tobytes()

    def view(self) -> Array:
        """The contents as read-only uint8, which take memory only where they are used."""
        if (snapshot := self._snapshot) is None and self._data is None:
            snapshot = self._snapshot = self._take_snapshot()
        return np.frombuffer(self.read(), np.uint8) if snapshot is None else snapshot

    def release(self) -> None:
        """Let go of the contents, if they can be read again."""
        if self._descriptor is not None:
            self._data = self._snapshot = None
        elif self._snapshot is not None:
            self._data = None

    def digest(self, digests: DiskCache) -> bytes:
        """`digests` has those of large files by their stamps, which saves reading them."""
        if self._descriptor is None:
            self._digest = self._digest or hashlib.sha256(self.read()).digest()
        elif self._digests is None:
            self._digests = digests
            if self._digest:
                self._note(self._digest)
            elif (known := digests.get(self._stamp)) is not None:
                self._digest, self._stamp_is_proof = known.tobytes(), True
        return self._digest or self._scan(len)

    def _open(self, path: Path) -> None:
        descriptor = platform.open_shared(path)
        close = weakref.finalize(self, os.close, descriptor)
        close.atexit = False  # runs may outlast the main thread
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            self._path, self._descriptor = path, descriptor
            self._size, self._stamp = status.st_size, _stamp_of(status)
            self.head = platform.read_at(descriptor, _HEAD_BYTES, 0)
            if self._size > SMALL_FILE_BYTES and platform.may_stay_open(descriptor):
                return
            self.view()
            self._descriptor = None
        else:
            with open(descriptor, "rb", closefd=False) as pipe:
                self._data = pipe.read()
            self.head = self._data[:_HEAD_BYTES]
        close()

    def _take_snapshot(self) -> Array | None:
        if self._size < MIN_SNAPSHOT_BYTES:
            return None
        import tempfile  # a warm load does without

        with suppress(OSError), tempfile.TemporaryFile() as copy:  # there may be no room
            if not self._copy_unchanged(copy.write):
                copy.seek(0)
                copy.truncate()
                self._scan(copy.write)
            copy.flush()
            track_pages(mapped := platform.MappedFile(copy.fileno(), copy.tell()))
            return np.asarray(mapped)
        return None

    def _copy_unchanged(self, consume: Callable[[bytes], object]) -> bool:
        """Pass on the contents without hashing them again. Says if the stamp vouches for them."""
        assert self._descriptor is not None
        if not (self._digest and self._stamp_is_proof):
            return False
        for chunk in self._chunks():
            consume(chunk)
        return _stamp_of(os.fstat(self._descriptor)) == self._stamp

    def _scan(self, consume: Callable[[bytes], object]) -> bytes:
        """Pass on the contents, and give their digest, which must be that of any earlier time."""
        assert self._descriptor is not None
        if not self._digest and self._size > SMALL_FILE_BYTES:
            self._stamp_is_proof = stamp_shows_writes(self._descriptor)
        before = os.fstat(self._descriptor)
        age = time.time() - max(before.st_mtime, before.st_ctime)
        digest = self._hash(consume)
        is_stamped = _stamp_of(os.fstat(self._descriptor)) != self._stamp
        self._stamp_is_proof &= not is_stamped
        # Renaming stamps a file too, and a long write stamps it only as it starts. A second reading
        # tells whether the contents are changing.
        if is_stamped or (0 <= age < _WRITE_SECONDS and not self._stamp_is_proof):
            self._digest = self._digest or self._hash(len)
        self._note(digest)
        if digest != (self._digest or digest):
            raise ExecutionError(f"{self._path} has changed since it was loaded; load it again")
        self._digest = digest
        return digest

    def _hash(self, consume: Callable[[bytes], object]) -> bytes:
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
            consume(chunk)
        return digest.digest()

    def _chunks(self) -> Iterator[bytes]:
        assert self._descriptor is not None
        offset = 0
        try:
            while chunk := platform.read_at(self._descriptor, _CHUNK_BYTES, offset):
                yield chunk
                offset += len(chunk)
        except OSError as error:
            raise ExecutionError(f"cannot read {self._path}: {error.strerror}") from error

    def _note(self, digest: bytes) -> None:
        if self._digests and self._stamp_is_proof:
            self._digests.put(self._stamp, digest)


def _stamp_of(status: os.stat_result) -> str:
    """No program can set the time of the last change, as it can the time of modification."""
    times = status.st_mtime_ns, status.st_ctime_ns
    return f"digest of {(status.st_dev, status.st_ino, status.st_size, *times)}"
