"""The bytes of a model, wherever they come from."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nnweave.errors import ExecutionError, ModelError

Location: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

HUB_PREFIX = "hf://"
LFS_POINTER = b"version https://git-lfs"
SMALL_FILE_BYTES = 1 << 20
_LARGEST_READ = 1 << 30


class _Stamp(NamedTuple):
    """Tells whether a file is still the one that was read."""

    path: Path
    inode: int
    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path, descriptor: int) -> _Stamp:
        status = os.fstat(descriptor)
        return _Stamp(path, status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True, eq=False)
class ModelSource:
    """A model file or folder, as a loader gets it."""

    name: str
    data: bytes = field(repr=False)
    """Empty for a folder."""
    path: Path | None = None
    is_folder: bool = False
    companions: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The files that `read` has given so far."""
    stamps: dict[str | None, _Stamp] = field(default_factory=dict, repr=False)
    """By companion, and under `None` for the file itself."""

    def read(self, relative: str) -> bytes:
        """Another file of the model, inside its folder."""
        name = os.path.normpath(relative)  # or each spelling of one file would take memory
        if name not in self.companions:
            try:
                self.companions[name], self.stamps[name] = _read(self._locate(name), name)
            except (OSError, ValueError) as error:
                raise ModelError(f"cannot read {relative!r} of the model: {error}") from error
        return self.companions[name]

    def _locate(self, relative: str) -> Path:
        if self.path is None:
            raise ModelError(f"it needs the file {relative!r} beside it; load it from a path")
        folder = self.path if self.is_folder else self.path.parent
        if Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise ModelError(f"the path {relative!r} leaves the model's folder")
        if self.name.startswith(HUB_PREFIX):
            _download(f"{self.name.rpartition('/')[0]}/{relative}")
        # In a content-addressed cache the model and its companions all link into one other folder.
        homes = [folder.resolve()] + ([] if self.is_folder else [self.path.resolve().parent])
        target = Path(os.path.realpath(folder / relative, strict=True))
        if not any(map(target.is_relative_to, homes)):
            raise ModelError(f"{relative!r} links to {target}, outside the model's folder")
        if not target.is_file():
            raise ModelError(f"{relative!r} is not a file")
        return target


def open_source(location: Location) -> ModelSource:
    if isinstance(location, bytes | bytearray | memoryview):
        return _not_empty(ModelSource("<bytes>", _fetched(bytes(location), "<bytes>")))
    if not isinstance(location, str | os.PathLike):
        raise ModelError(f"a model must be a path or bytes, but is {type(location).__name__}")
    name = os.fsdecode(location)
    try:
        path = _download(name) if name.startswith(HUB_PREFIX) else Path(name).absolute()
        if path.is_dir():
            return ModelSource(name, b"", path, is_folder=True)
        data, stamp = _read(path, name)
        return _not_empty(ModelSource(name, data, path, stamps={None: stamp}))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ModelError(f"{name}: cannot read the model: {reason}") from error
    except MemoryError as error:
        raise ModelError(f"{name}: there is not enough memory to read it") from error


class RetainedSource:
    """Gives a source back later, without holding the bytes of large files meanwhile.

    Those files stay open, so that deleting or replacing them does no harm.
    """

    def __init__(self, source: ModelSource) -> None:
        self._shell = replace(source, data=b"", companions={}, stamps={})
        self._data = _retain(source.data, source.stamps.get(None))
        self.companions: dict[str, bytes | _OpenFile] = {}
        self.keep_companions(source)

    def keep_companions(self, source: ModelSource) -> None:
        for name, data in source.companions.items():
            if name not in self.companions:
                self.companions[name] = _retain(data, source.stamps.get(name))

    def read(self, companion: str) -> bytes:
        if companion in self.companions:
            return bytes(self.companions[companion])
        reader = replace(self._shell, companions={}, stamps={})
        data = reader.read(companion)
        self.keep_companions(reader)
        return data

    def restore(self) -> ModelSource:
        companions = {name: bytes(held) for name, held in self.companions.items()}
        return replace(self._shell, data=bytes(self._data), companions=companions, stamps={})


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.stamp = _Stamp.of(path, self._descriptor)

    def __bytes__(self) -> bytes:
        path, _, size, _ = self.stamp
        # Forked processes share the file's position, so each read gives its own.
        starts = range(0, size, _LARGEST_READ)
        data = b"".join(os.pread(self._descriptor, min(size, _LARGEST_READ), at) for at in starts)
        if _Stamp.of(path, self._descriptor) != self.stamp:
            raise ExecutionError(f"{path} has changed since it was loaded; load it again")
        return data


def _retain(data: bytes, stamp: _Stamp | None) -> bytes | _OpenFile:
    if stamp and stamp.size == len(data) > SMALL_FILE_BYTES:
        with suppress(OSError):
            if (file := _OpenFile(stamp.path)).stamp == stamp:
                return file
    return data


def _read(path: Path, name: str) -> tuple[bytes, _Stamp]:
    with path.open("rb") as file:
        stamp = _Stamp.of(path, file.fileno())
        return _fetched(file.read(), name), stamp


def _not_empty(source: ModelSource) -> ModelSource:
    """For the model itself. A companion may be empty, as the data of an empty tensor is."""
    if not source.data:
        raise ModelError(f"{source.name}: expected a model, but the file is empty")
    return source


def _fetched(data: bytes, name: str) -> bytes:
    if data.startswith(LFS_POINTER):
        raise ModelError(
            f"{name}: expected a model, but found a Git LFS pointer; fetch it with `git lfs pull`"
        )
    return data


def _download(address: str) -> Path:
    parts = address.removeprefix(HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address}: expected hf://owner/repo/file or hf://owner/repo@rev/file")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ModelError(f"{address}: hf:// paths need `pip install huggingface_hub`") from error
    repository, _, revision = f"{parts[0]}/{parts[1]}".partition("@")
    try:
        return Path(hf_hub_download(repository, parts[2], revision=revision or None))
    except Exception as error:  # its errors and its HTTP client's share no base
        raise ModelError(f"{address}: cannot download the model: {error}") from error
