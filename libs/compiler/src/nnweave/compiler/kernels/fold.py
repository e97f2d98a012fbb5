"""The ways of folding many numbers into one, which pools and reductions share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from nnweave.compiler.dsl import Function, Index, Pointer, Register, Variable, numeric
from nnweave.ir import Dim, DType, float32, float64, value_range
from nnweave.lazy import dataclass

MAX_FLOAT32_STEPS = 2048

_COMBINE: dict[str, Callable[[Register, Register], Register]] = {
    "sum": Register.__add__,
    "product": Register.__mul__,
    "max": numeric.greater,
    "min": numeric.lesser,
    "max of numbers": lambda total, x: total.k.maximum(total, x),
    "min of numbers": lambda total, x: total.k.minimum(total, x),
}


@dataclass(frozen=True)
class Fold:
    """Combines stored numbers, each converted to `dtype` and lessened by `zero`."""

    kind: Literal["sum", "product", "max", "min"]
    dtype: DType
    zero: int = 0
    skip_nan: bool = False
    wide: bool = False
    """Whether partial results are float64."""

    def for_steps(self, steps: Dim) -> "Fold":
        """A long float32 sum drifts, as each term rounds the same way against a large total."""
        is_long = not isinstance(steps, int) or steps > MAX_FLOAT32_STEPS
        return replace(self, wide=is_long and (self.kind, self.dtype) == ("sum", float32))

    @property
    def neutral(self) -> float:
        """The number that changes no result."""
        least, most = value_range(self.dtype)
        neutrals: dict[str, float] = {"sum": 0, "product": 1, "max": least, "min": most}
        return neutrals[self.kind]

    def identity(self, k: Function, lanes: int) -> Register:
        return k.constant(self.neutral, float64 if self.wide else self.dtype, lanes)

    def read(self, pointer: Pointer, lanes: int, count: Index, stride: Index = 1) -> Register:
        value = pointer.load(lanes, count, stride).astype(self.dtype)
        return value - self.zero if self.zero else value

    def combine(self, a: Register, b: Register) -> Register:
        kind = f"{self.kind} of numbers" if self.skip_nan else self.kind
        return _COMBINE[kind](a, b.astype(a.dtype))

    def add_tap(self, total: Variable, x: Register, weight: Register | None) -> None:
        """One step of a depthwise convolution or, without a weight, of a pool."""
        if weight is None:
            total.value = self.combine(total.value, x)
        else:
            total.value = numeric.muladd(x, weight, total.value)

    def neutral_past(self, k: Function, value: Register, count: Index) -> Register:
        """`value` with the identity in the lanes from `count` on."""
        if isinstance(count, int) and count == value.lanes:
            return value
        in_use = k.first_lanes(count, value.lanes)
        return k.select(in_use, value, self.identity(k, value.lanes).astype(value.dtype))
