"""Tells files apart by their contents, and matches them with a model's inputs."""

import textwrap
from collections.abc import Collection, Mapping, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np

from nnweave.errors import InputError
from nnweave.ir import Array
from nnweave.model import ANY_RANK, TensorSpec
from nnweave_cli.files.arrays import StoredArray, open_arrays
from nnweave_cli.files.audio import read_wav
from nnweave_cli.files.faults import UnknownFileError, blaming, head_of
from nnweave_cli.files.fitting import shape_of_sequence
from nnweave_cli.files.images import ImageOptions, fit_image, image_suffixes, open_image

RAW_SUFFIXES = (".bin", ".raw")
LABEL_KEYS = "labels", "label", "y"
MAX_LISTED_CHARACTERS = 500


def read_inputs(
    arguments: Sequence[str], specs: Sequence[TensorSpec], options: ImageOptions
) -> dict[str, Array]:
    """One array for each input, from `NAME=FILE`, files in the inputs' order, or one .npz."""
    names = {spec.name for spec in specs}
    named: list[tuple[str, Path | StoredArray]] = []
    unnamed: list[Path | StoredArray] = []
    for argument in arguments:
        name, path = split_argument(argument, specs)
        if name is not None:
            named.append((name, path))
        elif (held := open_arrays(path)) is None:
            unnamed.append(path)
        elif matched := names & held.keys():
            named += [(key, held[key]) for key in matched]
        elif len(held) == 1 or list(held) == _savez_names(min(len(held), len(specs))):
            unnamed += held.values()
        else:
            unnamed += choose_arrays(held, specs, path)

    given: dict[str, Path | StoredArray] = {}
    for name, item in named:
        if name in given:
            raise InputError(f'the input "{name}" is given twice')
        given[name] = item
    if (count := len(named) + len(unnamed)) != len(specs):
        raise InputError(
            f"the model takes {len(specs)} input(s) but got {count}; it takes {listed(specs)}"
        )
    items = (given[spec.name] if spec.name in given else unnamed.pop(0) for spec in specs)
    return {
        spec.name: read_input(item, spec, options) if isinstance(item, Path) else _whole(item, spec)
        for spec, item in zip(specs, items, strict=True)
    }


def choose_arrays(held: Mapping[str, Any], specs: Sequence[TensorSpec], name: object) -> list[Any]:
    """Each input's array: by name, in `np.savez`'s order, or as the only one that could be it."""
    for keys in ([spec.name for spec in specs], _savez_names(len(specs))):
        if all(key in held for key in keys):
            return [held[key] for key in keys]
    others = [key for key in held if key not in LABEL_KEYS and np.shape(held[key])]
    if len(specs) == 1 and len(candidates := others or list(held)) == 1:
        return [held[candidates[0]]]
    raise _no_match(name, held, specs)


def _savez_names(count: int) -> list[str]:
    return [f"arr_{index}" for index in range(count)]


def split_argument(argument: str, specs: Sequence[TensorSpec]) -> tuple[str | None, Path]:
    """`[NAME=]FILE`, where names and paths may themselves hold an equals sign."""
    for spec in specs:
        if argument.startswith(f"{spec.name}="):
            # Path.expanduser raises on an unknown user, where a shell leaves the name as it is.
            return spec.name, Path(expanduser(argument.removeprefix(f"{spec.name}=")))  # noqa: PTH111
    if "=" in argument and not Path(argument).exists():
        name = argument.partition("=")[0]
        raise InputError(f'the model has no input "{name}"; it takes {listed(specs)}')
    return None, Path(argument)


def read_input(path: Path, spec: TensorSpec, options: ImageOptions) -> Array:
    """A file's contents for one input. An array may have other sizes than the model declares."""
    if (held := open_arrays(path)) is not None:
        if spec.name not in held and len(held) != 1:
            raise _no_match(path, held, [spec])
        return _whole(held.get(spec.name, next(iter(held.values()))), spec)
    head, suffix = head_of(path), path.suffix.lower()
    with blaming(path), path.open("rb") as file:
        if suffix in RAW_SUFFIXES:
            return _read_raw(path, spec)
        if _is_wav(head):
            return read_wav(file, spec)
        if image := open_image(file):
            return fit_image(image, spec, options)
        found = f"it starts with {head[:16]!r}" if head else "it is empty"
        if head.startswith(b"version https://git-lfs"):
            found = "it is a Git LFS pointer: run `git lfs pull`"
        # A file named as one that we read is a damaged sample, not a stray.
        claimed = suffix in (".npy", ".npz", ".wav", *image_suffixes())
        raise (InputError if claimed else UnknownFileError)(
            f"expected .npy, .npz, an image, WAV or raw bytes named .bin, but {found}"
        )


def holds_input(path: Path) -> bool:
    """Whether it is a kind of file that `read_input` reads."""
    head = head_of(path)
    with blaming(path), path.open("rb") as file:
        if path.suffix.lower() in RAW_SUFFIXES or _is_wav(head) or open_image(file):
            return True
    try:
        return open_arrays(path) is not None
    except UnknownFileError:
        return False


def _is_wav(head: bytes) -> bool:
    return head[8:12] == b"WAVE"


def read_lines(path: Path) -> list[str]:
    """Of a text file, without the empty lines at its end."""
    try:
        text = path.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: save it as UTF-8 text: {error}") from error
    if not text:
        raise InputError(f"{path}: it is empty")
    return [line.strip() for line in text.split("\n")]


def _whole(stored: StoredArray, spec: TensorSpec) -> Array:
    if len(stored.shape) != len(spec.shape) and spec.shape != ANY_RANK and not spec.dtype.hasobject:
        raise InputError(
            f"{stored.name}: its shape is {list(stored.shape)}, but the input is {spec}"
        )
    return np.asarray(stored)


def _read_raw(path: Path, spec: TensorSpec) -> Array:
    if sum(isinstance(size, str) for size in spec.shape) > 1:
        raise InputError(f"raw bytes cannot tell the free sizes of {spec}; give --shape")
    size = path.stat().st_size
    count, spare = divmod(size, spec.dtype.itemsize)
    if spare or (shape := shape_of_sequence(count, spec)) is None:
        raise InputError(
            f"its {size:,} bytes do not fill {spec}, at {spec.dtype.itemsize} byte(s) an element"
        )
    return np.fromfile(path, spec.dtype.newbyteorder("<")).reshape(shape)


def _no_match(name: object, held: Collection[str], specs: Sequence[TensorSpec]) -> InputError:
    keys = textwrap.shorten(str(list(held)), MAX_LISTED_CHARACTERS)
    found = "is one array" if list(held) == [""] else f"holds {keys}"
    return InputError(f"{name}: it {found}, but the model takes {listed(specs)}")


def listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "no input"
