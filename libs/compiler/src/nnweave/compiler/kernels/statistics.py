"""Functions of a whole line, such as a normalisation. A backend says how a line is folded."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from nnweave.compiler.dsl import Function, Index, Register, numeric
from nnweave.compiler.kernels.fold import Fold
from nnweave.ir import float32
from nnweave.lazy import dataclass

Reader: TypeAlias = Callable[[Index, Index], Register]
"""Gives the vector at an index on the line, of which so many lanes are in use."""
Folder: TypeAlias = Callable[[Fold, Reader], Register]
"""Folds a whole line, and gives each lane its line's result."""

FLAT_VARIANCE = 2.0**-20
"""A line is flat below this variance over its squared mean. Rounding accounts for 2**-28."""


@dataclass(frozen=True)
class Statistic(ABC):
    """A function of a line that needs a few folds over it first."""

    @abstractmethod
    def prepare(self, k: Any, size: Index, read: Reader, fold: Folder, stride: int) -> Reader:
        """Return a reader of the result. Vectors that it keeps go `stride` per index apart."""


@dataclass(frozen=True)
class Normalize(Statistic):
    epsilon: float
    centre: bool

    def prepare(self, k: Function, size: Index, read: Reader, fold: Folder, stride: int) -> Reader:
        count = k.as_register(size).astype(float32)

        def average(reader: Reader) -> Register:
            return fold(Fold("sum", float32), reader) / count

        def about(centre: Register) -> Reader:
            return lambda index, used: read(index, used) - centre

        if self.centre:
            first_mean = average(read)
            first_variance = average(_squared(about(first_mean)))
            mean, variance = k.variable(first_mean), k.variable(first_variance)
            # On a flat line the mean's rounding error would pass for a deviation, so take it out.
            is_flat = first_variance <= first_mean * first_mean * FLAT_VARIANCE
            with k.when(numeric.any_lane(is_flat)):
                mean.value += k.select(is_flat, average(about(first_mean)), 0)
                variance.value = average(_squared(about(mean.value)))
            deviation, mean_square = about(mean.value), variance.value
        else:
            deviation, mean_square = read, average(_squared(read))
        scale = 1.0 / numeric.sqrt(mean_square + self.epsilon)
        return lambda index, used: deviation(index, used) * scale


def _squared(read: Reader) -> Reader:
    def square(index: Index, used: Index) -> Register:
        value = read(index, used)
        return value * value

    return square
