"""The bytes of a model, wherever they come from."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nnweave import hub
from nnweave.errors import ModelError

Location: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

LFS_POINTER = b"version https://git-lfs"


class FileStamp(NamedTuple):
    """Tells whether a path still leads to the file that was read, but not what that file holds."""

    path: Path
    inode: int
    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path, descriptor: int) -> FileStamp:
        status = os.fstat(descriptor)
        return FileStamp(path, status.st_ino, status.st_size, status.st_mtime_ns)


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
    stamps: dict[str | None, FileStamp] = field(default_factory=dict, repr=False)
    """By companion, and under `None` for the file itself."""

    def read(self, relative: str) -> bytes:
        """Another file of the model, inside its folder.

        Read each one in `ILoader.load`: by the time of a later `build` it may be another model's.
        """
        # One spelling on all systems, or each spelling of one file would take memory.
        name = Path(os.path.normpath(relative)).as_posix()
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
        if Path(relative).anchor or ".." in Path(relative).parts:
            raise ModelError(f"the path {relative!r} leaves the model's folder")
        if self.name.startswith(hub.HUB_PREFIX):
            hub.download_companion(self.name, self.path, relative)
        folder, model = folder.resolve(), self.path.resolve()
        target = Path(os.path.realpath(folder / relative, strict=True))
        # In a content-addressed cache the model and its companions all link into one other folder.
        homes = [folder] if self.is_folder else [folder, model.parent]
        if not (any(map(target.is_relative_to, homes)) or hub.is_blob_of(target, folder, model)):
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
        path = hub.download(name) if name.startswith(hub.HUB_PREFIX) else Path(name).absolute()
        if path.is_dir():
            return ModelSource(name, b"", path, is_folder=True)
        data, stamp = _read(path, name)
        return _not_empty(ModelSource(name, data, path, stamps={None: stamp}))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ModelError(f"{name}: cannot read the model: {reason}") from error
    except MemoryError as error:
        raise ModelError(f"{name}: there is not enough memory to read it") from error


def _read(path: Path, name: str) -> tuple[bytes, FileStamp]:
    with path.open("rb") as file:
        stamp = FileStamp.of(path, file.fileno())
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
