"""The files of a model, wherever they come from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, TypeAlias

from nnweave import hub
from nnweave.errors import ModelError
from nnweave.ir import Array
from nnweave.lazy import dataclass
from nnweave.model_file import ModelFile

Location: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

LFS_POINTER = b"version https://git-lfs"


@dataclass(init=False, eq=False, repr=False)
class ModelSource:
    """A model file or folder, as a loader gets it. A folder has no bytes of its own.

    A loader that decodes the file passes on `dataclasses.replace(source, data=decoded)`.
    """

    name: str
    data: bytes
    path: Path | None
    is_folder: bool
    companions: dict[str, ModelFile]
    """The other files asked for so far. Copies share it, so the cache's key covers them all."""

    def __init__(
        self,
        name: str,
        data: bytes | ModelFile,
        path: Path | None = None,
        is_folder: bool = False,
        companions: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.path, self.is_folder = name, path, is_folder
        self.file = data if isinstance(data, ModelFile) else ModelFile(bytes(data))
        files = {} if companions is None else companions
        given = {key: ModelFile(bytes(x)) for key, x in files.items() if type(x) is not ModelFile}
        self.companions = files | given if given else files

    @property
    def head(self) -> bytes:
        """The first 256 bytes, by which to recognize a format without reading a large file."""
        return self.file.head

    def read_start(self, size: int) -> bytes:
        """As `head`, for a header of any size."""
        return self.file.read_start(size)

    @property  # type: ignore[no-redef]
    def data(self) -> bytes:
        """The whole file, in memory."""
        return self.file.read()

    def read(self, relative: str) -> bytes:
        """Another file of the model, inside its folder.

        Ask for each in `ILoader.load`: by the time of a later `build` it may be another model's.
        """
        return self.companion(relative).read()

    def view(self, relative: str | None = None) -> Array:
        """As `data` or `read`, but as read-only uint8, which take memory only while in use.

        Make constants as views of it, and a large model is packed one weight at a time.
        """
        return (self.file if relative is None else self.companion(relative)).view()

    def companion(self, relative: str) -> ModelFile:
        # One spelling on all systems, or each spelling of one file would take memory.
        name = Path(os.path.normpath(relative)).as_posix()
        if name not in self.companions:
            try:
                self.companions.setdefault(name, _fetched(ModelFile(self._locate(name)), name))
            except (OSError, ValueError) as error:
                raise ModelError(f"cannot read {relative!r} of the model: {error}") from error
        return self.companions[name]

    def release(self) -> None:
        """Let go of the large files' contents, until they are asked for again."""
        for file in (self.file, *list(self.companions.values())):
            file.release()

    def __getstate__(self) -> dict[str, Any]:
        """With the files' contents in place of their path, for a process that may lack them."""
        companions = {name: file.read() for name, file in list(self.companions.items())}
        state = {"name": self.name, "data": self.data, "is_folder": self.is_folder}
        self.release()
        return state | {"companions": companions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        name, data = state["name"], state["data"]
        ModelSource.__init__(self, name, data, None, state["is_folder"], state["companions"])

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
        return _not_empty(ModelSource("<bytes>", _fetched(ModelFile(bytes(location)), "<bytes>")))
    if not isinstance(location, str | os.PathLike):
        raise ModelError(f"a model must be a path or bytes, but is {type(location).__name__}")
    name = os.fsdecode(location)
    try:
        path = hub.download(name) if name.startswith(hub.HUB_PREFIX) else Path(name).absolute()
        if path.is_dir():
            return ModelSource(name, b"", path, is_folder=True)
        return _not_empty(ModelSource(name, _fetched(ModelFile(path), name), path))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ModelError(f"{name}: cannot read the model: {reason}") from error
    except MemoryError as error:
        raise ModelError(f"{name}: there is not enough memory to read it") from error


def _not_empty(source: ModelSource) -> ModelSource:
    """For the model itself. A companion may be empty, as the data of an empty tensor is."""
    if not source.head:
        raise ModelError(f"{source.name}: expected a model, but the file is empty")
    return source


def _fetched(file: ModelFile, name: str) -> ModelFile:
    if file.head.startswith(LFS_POINTER):
        raise ModelError(
            f"{name}: expected a model, but found a Git LFS pointer; fetch it with `git lfs pull`"
        )
    return file
