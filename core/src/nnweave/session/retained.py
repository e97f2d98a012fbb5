"""Keeps a model's files as they were at load, for specializations that are compiled later.

Only a file's digest says whether it is unchanged: its size and times can be set at will.
"""

from __future__ import annotations

import hashlib
import os
import weakref
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path

from nnweave import platform
from nnweave.errors import ExecutionError
from nnweave.lazy import cached_property
from nnweave.source import FileStamp, ModelSource

SMALL_FILE_BYTES = 1 << 20
MAX_OPEN_FILES = 64
"""A model may have a file for each tensor, and macOS gives a process only 256 descriptors."""


class RetainedSource:
    """A model's files, which outlast their renaming, replacement or deletion.

    Large ones are held by descriptor, so that `release` can free their memory.
    """

    def __init__(self, source: ModelSource) -> None:
        self.name = source.name
        self._empty = replace(source, data=b"", companions={}, stamps={})
        self._source: ModelSource | None = source
        self._model = _retain(source.data, source.stamps.get(None))
        self._companions: dict[str, _FileInMemory | _OpenFile] = {}
        self.retain_companions()

    @property
    def is_file(self) -> bool:
        return self._empty.path is not None and not self._empty.is_folder

    @property
    def digest(self) -> bytes:
        """Of the model file itself."""
        return self._model.digest

    def companion_digests(self) -> dict[str, bytes]:
        return {name: file.digest for name, file in list(self._companions.items())}

    def digest_of(self, companion: str) -> bytes:
        """If this has to read the companion, a loader will get those same bytes."""
        if companion not in self._companions:
            self.source().read(companion)
            self.retain_companions()
        return self._companions[companion].digest

    def source(self) -> ModelSource:
        """The files' contents, which stay in memory until `release`."""
        self._source = self._source or self._read()
        return self._source

    def portable(self) -> ModelSource:
        """The files' contents, for a process that may lack the files."""
        return replace(self._source or self._read(), path=None, stamps={})

    def retain_companions(self) -> None:
        """Add the files that the loader has read by now."""
        if (source := self._source) is None:
            return
        for name, data in list(source.companions.items()):
            if name not in self._companions:
                may_open = len(self._companions) < MAX_OPEN_FILES
                stamp = source.stamps.get(name) if may_open else None
                self._companions[name] = _retain(data, stamp)

    def release(self) -> None:
        self._source = None

    def share(self) -> RetainedSource:
        """The same files, for a user who releases them independently."""
        return copy(self)

    def _read(self) -> ModelSource:
        companions = {name: file.read() for name, file in list(self._companions.items())}
        return replace(self._empty, data=self._model.read(), companions=companions, stamps={})


class _FileInMemory:
    def __init__(self, data: bytes) -> None:
        self._data = data

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self._data).digest()

    def read(self) -> bytes:
        return self._data


class _OpenFile:
    def __init__(self, path: Path, data: bytes) -> None:
        self._descriptor = platform.open_shared(path)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # runs may outlast it
        self.stamp = FileStamp.of(path, self._descriptor)
        self._size, self.digest = len(data), hashlib.sha256(data).digest()

    def read(self) -> bytes:
        path = self.stamp.path
        try:
            data = platform.read_from_start(self._descriptor, self._size)
        except OSError as error:
            raise ExecutionError(f"cannot read {path} again: {error.strerror}") from error
        if hashlib.sha256(data).digest() != self.digest:
            raise ExecutionError(f"{path} has changed since it was loaded; load it again")
        return data


def _retain(data: bytes, stamp: FileStamp | None) -> _FileInMemory | _OpenFile:
    if stamp and stamp.size == len(data) > SMALL_FILE_BYTES and platform.OPEN_FILES_CAN_BE_REPLACED:
        with suppress(OSError):
            if (file := _OpenFile(stamp.path, data)).stamp == stamp:
                return file
    return _FileInMemory(data)
