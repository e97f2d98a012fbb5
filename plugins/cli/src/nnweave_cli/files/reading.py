"""Tells files apart by their contents, and reads one for an input."""

import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnweave.errors import InputError
from nnweave.formats import ANY_RANK, TensorSpec
from nnweave.ir import Array
from nnweave_cli.files.arrays import StoredArray, open_arrays
from nnweave_cli.files.audio import AUDIO_FORMATS, AUDIO_SIGNATURE, read_audio
from nnweave_cli.files.faults import UnknownFileError, blaming, head_of
from nnweave_cli.files.fitting import shape_of_sequence
from nnweave_cli.files.images import ImageOptions, fit_image, image_suffixes, open_image

RAW_SUFFIXES = (".bin", ".raw")
MAX_LISTED_CHARACTERS = 500


def read_input(path: Path, spec: TensorSpec, options: ImageOptions) -> Array:
    """A file's contents for one input. An array may have other sizes than the model declares."""
    if (held := open_arrays(path)) is not None:
        if spec.name not in held and len(held) != 1:
            raise no_match(path, held, [spec])
        return read_stored(held.get(spec.name, next(iter(held.values()))), spec)
    head, suffix = head_of(path), path.suffix.lower()
    with blaming(path), path.open("rb") as file:
        if suffix in RAW_SUFFIXES:
            return _read_raw(path, spec)
        if AUDIO_SIGNATURE.match(head):
            return read_audio(file, spec)
        if image := open_image(file):
            return fit_image(image, spec, options)
        found = f"it starts with {head[:16]!r}" if head else "it is empty"
        if head.startswith(b"version https://git-lfs"):
            found = "it is a Git LFS pointer: run `git lfs pull`"
        raise (InputError if _is_named_as_input(path) else UnknownFileError)(
            f"expected .npy, .npz, an image, audio (WAV, FLAC, OGG, MP3 or AIFF) "
            f"or raw bytes named .bin, but {found}"
        )


def holds_input(path: Path) -> bool:
    """Whether it is a kind of file that `read_input` reads, or is named as one."""
    head = head_of(path)
    if _is_named_as_input(path) or AUDIO_SIGNATURE.match(head):
        return True
    # Pillow takes any file that starts with certain numbers, as some models do, for a bad bitmap.
    with suppress(InputError), blaming(path), path.open("rb") as file:
        if open_image(file):
            return True
    try:
        return open_arrays(path) is not None
    except UnknownFileError:
        return False


def _is_named_as_input(path: Path) -> bool:
    """If such a file cannot be read, it is a damaged sample and not a stray."""
    return path.suffix.lower() in (".npy", ".npz", *RAW_SUFFIXES, *AUDIO_FORMATS, *image_suffixes())


def files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Its own files, then its folders'. A hidden folder counts as one file.

    Links are followed, unless they lead back up.
    """
    with blaming(folder):
        above |= {folder.resolve()}
        entries = sorted((entry.is_dir(), entry) for entry in folder.iterdir())
    for is_folder, entry in entries:
        if not is_folder or entry.name.startswith("."):
            yield entry
        elif not any(seen.is_relative_to(entry.resolve()) for seen in above):
            yield from files_in(entry, above)


def read_lines(path: Path) -> list[str]:
    """Of a text file, without the empty lines at its end."""
    try:
        text = path.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: save it as UTF-8 text: {error}") from error
    if not text:
        raise InputError(f"{path}: it is empty")
    return [line.strip() for line in text.split("\n")]


def read_stored(stored: StoredArray, spec: TensorSpec) -> Array:
    """The whole array, which is refused unread if it has the wrong rank."""
    if len(stored.shape) != len(spec.shape) and spec.shape != ANY_RANK and not spec.dtype.hasobject:
        raise InputError(
            f"{stored.name}: its shape is {list(stored.shape)}, but the input is {spec}"
        )
    return np.asarray(stored)


def _read_raw(path: Path, spec: TensorSpec) -> Array:
    if sum(isinstance(size, str) for size in spec.shape) > 1:
        raise InputError(f"raw bytes cannot tell the dynamic dimensions of {spec}; give --shape")
    size = path.stat().st_size
    count, spare = divmod(size, spec.dtype.itemsize)
    if spare or (shape := shape_of_sequence(count, spec)) is None:
        raise InputError(
            f"its {size:,} bytes do not fill {spec}, at {spec.dtype.itemsize} byte(s) an element"
        )
    return np.fromfile(path, spec.dtype.newbyteorder("<")).reshape(shape)


def no_match(name: object, held: Collection[str], specs: Sequence[TensorSpec]) -> InputError:
    keys = textwrap.shorten(str(list(held)), MAX_LISTED_CHARACTERS)
    found = "is one array" if list(held) == [""] else f"holds {keys}"
    return InputError(f"{name}: it {found}, but the model takes {listed(specs)}")


def listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "no input"
