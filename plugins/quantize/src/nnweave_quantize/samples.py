"""One sample of a data set, and how its shapes must fit a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnweave import Error, Session, TensorSpec
from nnweave.errors import InputError
from nnweave.formats import ANY_RANK
from nnweave.ir import Array
from nnweave_cli.files import from_real

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    name: str
    arrays: Sequence[Array]
    """One for each input, perhaps still without a batch axis."""
    resets: bool
    """Whether the model's state is reset before it."""

    def fitted(self, specs: Sequence[TensorSpec]) -> list[Array]:
        return list(map(_fitted, self.arrays, specs))

    def run(self, session: Session, *more: Array) -> list[Array]:
        """The outputs in order. `more` are inputs that follow the model's own."""
        if self.resets:
            session.reset()
        try:
            return list(session.run(*self.fitted(session.inputs), *more).values())
        except Error as error:
            cause = str(error).removeprefix(f"{session.name}: ")
            raise type(error)(f"{self.name}: {cause}") from error


def is_batch(shapes: Sequence[Shape], specs: Sequence[TensorSpec]) -> bool:
    """Whether each row is a sample, as the model takes one at a time."""
    return len({shape[:1] for shape in shapes}) == 1 and all(
        len(shape) == len(spec.shape) > 1 and spec.shape[0] == 1
        for shape, spec in zip(shapes, specs, strict=True)
    )


def check_shapes(shapes: Sequence[Shape], specs: Sequence[TensorSpec], name: str) -> None:
    """Refuse sizes that the model does not declare, to which a session would quietly adapt it."""
    has_rows = is_batch(shapes, specs)
    for shape, spec in zip(shapes, specs, strict=True):
        found = shape[1:] if has_rows else shape
        wanted = spec.shape[1:] if len(spec.shape) == len(found) + 1 else spec.shape
        fits = len(wanted) == len(found) and all(
            isinstance(size, str) or size == given
            for size, given in zip(wanted, found, strict=True)
        )
        if not (fits or spec.shape == ANY_RANK):
            raise InputError(f"{name}: its shape is {list(shape)}, but the input is {spec}")


def _fitted(array: Array, spec: TensorSpec) -> Array:
    """With a batch axis, filled with copies if the model fixes it, and quantized if it must be."""
    if array.ndim == len(spec.shape) - 1 and spec.shape != ANY_RANK:
        batch = spec.shape[0]
        array = np.broadcast_to(array, (batch if isinstance(batch, int) else 1, *array.shape))
    return from_real(array, spec) if spec.quantization and array.dtype.kind == "f" else array
