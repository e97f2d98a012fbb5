"""Fourier transforms and noise."""

from typing import Literal, TypeAlias

from nnweave.ir.dims import Shape
from nnweave.ir.guards import require, require_at_least, require_equal
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import TensorType, float32
from nnweave.ops.checks import FLOAT, require_choice, require_plain

Distribution: TypeAlias = Literal["uniform", "normal"]


@operator
class Fft(Operator):
    """`numpy.fft.fft` (or `ifft`) along `axis`. The last axis holds real and imaginary parts."""

    axis: int
    inverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require_plain(x, FLOAT)
        require(0 <= self.axis < x.rank - 1, f"{x} has no axis {self.axis} to transform")
        require_equal(x.shape[-1], 2, "the size of the last axis")
        require_at_least(x.shape[self.axis], 1, "the length of the signal")
        return x


@operator
class Random(Operator):
    """Fresh float32 numbers on every run: uniform in `[0, 1)`, or standard normal.

    With a `seed`, each load of the model gives the same series of runs.
    """

    pure = False
    shape: Shape
    distribution: Distribution
    seed: int | None = None

    def infer(self) -> TensorType:
        require_choice(self.distribution, Distribution, "the distribution")
        return TensorType(float32, self.shape)
