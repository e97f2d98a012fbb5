"""The arrays that a command runs a model on: the user's files, or else made-up values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np

import nnweave
from nnweave.errors import InputError
from nnweave.formats import ANY_RANK, TensorSpec
from nnweave.ir import Array, value_range
from nnweave_cli.console import note
from nnweave_cli.files import ImageOptions, read_inputs
from nnweave_cli.files.fitting import at_rate
from nnweave_cli.files.matching import split_argument

__all__ = ["inputs_for", "made_up_inputs"]

IMAGE_SIDE = 224
SEQUENCE_LENGTH = 64

files_argument = click.argument("files", metavar="[[NAME=]FILE]...", nargs=-1)


def paths_of(files: Sequence[str], specs: Sequence[TensorSpec]) -> list[Path]:
    return [split_argument(file, specs)[1] for file in files]


@contextmanager
def inputs_for(
    specs: Sequence[TensorSpec], files: Sequence[str], images: ImageOptions, rate: int | None = None
) -> Iterator[list[Array]]:
    """The files' arrays, or else made-up ones, in which case errors in the block say so."""
    if files or not specs:
        arrays = list(read_inputs(files, at_rate(specs, rate), images).values())
        for spec, array in zip(specs, arrays, strict=True):
            if spec.quantization and array.dtype.kind == "f":
                raise InputError(f"{spec} is quantized, but got {array.dtype}; add --float-io")
        yield arrays
        return
    arrays = made_up_inputs(specs)
    shapes = ", ".join(f"{s.name} {list(a.shape)}" for s, a in zip(specs, arrays, strict=True))
    note(f"No files were given, so the inputs are made up: {shapes}")
    try:
        yield arrays
    except nnweave.Error as error:
        raise type(error)(f"{error}\nGive input files, or other sizes with --shape.") from error


def made_up_inputs(specs: Sequence[TensorSpec]) -> list[Array]:
    """Seeded noise. Plain integers may be indices or masks, so they are all 1."""
    rng = np.random.default_rng(0)
    free = {spec.shape[0]: 1 for spec in specs if spec.shape}  # a first axis is a batch of one
    arrays = []
    for spec in specs:
        if spec.shape == ANY_RANK:
            raise InputError(f'the model leaves the rank of "{spec.name}" open; give --shape')
        usual = IMAGE_SIDE if len(spec.shape) >= 4 else SEQUENCE_LENGTH
        shape = [n if isinstance(n, int) else free.setdefault(n, usual) for n in spec.shape]
        values: Array
        if spec.dtype.kind == "f":
            values = rng.random(shape, np.float32)
        elif spec.quantization or spec.dtype == np.uint8:
            values = rng.integers(*value_range(spec.dtype), shape)
        else:
            values = np.ones(shape, int)
        arrays.append(np.asarray(values, spec.dtype))
    return arrays
