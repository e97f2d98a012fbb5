"""Matches the files on a command line, and the arrays in them, with a model's inputs."""

from collections.abc import Mapping, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np

from nnweave.errors import InputError
from nnweave.formats import TensorSpec
from nnweave.ir import Array
from nnweave_cli.files.arrays import StoredArray, open_arrays
from nnweave_cli.files.images import ImageOptions
from nnweave_cli.files.reading import listed, no_match, read_input, read_stored

LABEL_KEYS = "labels", "label", "y"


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
    arrays = {}
    for spec in specs:
        item = given[spec.name] if spec.name in given else unnamed.pop(0)
        if isinstance(item, Path):
            arrays[spec.name] = read_input(item, spec, options)
        else:
            arrays[spec.name] = read_stored(item, spec)
    return arrays


def choose_arrays(held: Mapping[str, Any], specs: Sequence[TensorSpec], name: object) -> list[Any]:
    """Each input's array: by name, in `np.savez`'s order, or as the only one that could be it."""
    for keys in ([spec.name for spec in specs], _savez_names(len(specs))):
        if all(key in held for key in keys):
            return [held[key] for key in keys]
    others = [key for key in held if key not in LABEL_KEYS and np.shape(held[key])]
    if len(specs) == 1 and len(candidates := others or list(held)) == 1:
        return [held[candidates[0]]]
    raise no_match(name, held, specs)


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
