"""Saves results without harming the files that they came from."""

import io
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnweave import Error, Runtime
from nnweave.errors import InputError
from nnweave.files import write_atomically
from nnweave.formats import ModelSource
from nnweave.ir import Array


def check_target(target: Path | None, sources: Iterable[str | os.PathLike[str] | None]) -> None:
    """Refuse, before any work is done, a file that cannot be written, or is an input or in one.

    `sources` are looked at only if `target` exists.
    """
    if target is None:
        return
    real = Path(os.path.realpath(target))  # writing follows links
    if not os.path.isdir(real.parent):  # noqa: PTH112 (Path's raises on too long a name)
        raise InputError(f"{target}: there is no folder {target.parent}")
    if not os.access(real.parent, os.W_OK | os.X_OK):
        raise InputError(f"{target}: its folder cannot be written to")
    if not os.path.exists(real):  # noqa: PTH110
        return
    if not real.is_file():
        raise InputError(f"{target}: it is not an ordinary file, so it cannot be replaced")
    for source in map(Path, filter(os.path.exists, filter(None, sources))):
        if real.samefile(source) or real.is_relative_to(source.resolve()):
            raise InputError(f"{target}: it is also an input; choose another name for the output")


def model_files(source: ModelSource, runtime: Runtime) -> Iterator[Path]:
    """The model's file or folder, and the files that it refers to, such as external weights."""
    if source.path is None:
        return
    yield source.path
    if not source.companions:
        with suppress(Error):  # a loader reads them as it builds, even if it cannot finish
            runtime.import_graph(source, simplified=False)
    folder = source.path if source.is_folder else source.path.parent
    yield from (folder / name for name in source.companions)


def save_arrays(target: Path, arrays: Mapping[str, Array]) -> None:
    """As an .npz, or as an .npy if `target` is named so."""
    buffer = io.BytesIO()
    if target.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise InputError(f"{target}: an .npy holds one array, not {len(arrays)}; use .npz")
        np.save(buffer, _storable(*next(iter(arrays.items()))))
    else:
        # np.savez takes names as keywords, so it cannot hold one called "file".
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(name, array))
    write_atomically(target, buffer.getvalue())


def _storable(name: str, array: Array) -> Array:
    if isinstance(array, np.ndarray) and not array.dtype.hasobject:
        return array
    if isinstance(array, np.ndarray) and all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    raise InputError(f'the output "{name}" is no tensor, so NumPy cannot save it; use --json')
