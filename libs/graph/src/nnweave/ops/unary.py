"""Functions of one tensor, applied to each element."""

import math
from dataclasses import field
from typing import ClassVar

from nnweave.ir.guards import require
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import Quantization, TensorType
from nnweave.ops.checks import BITS, FLOAT, NUMBER, arithmetic_type, require_one_scale


@operator
class Elementwise(Operator):
    """Each output element depends on one element of each input, broadcast as in NumPy."""


@operator
class Unary(Elementwise):
    """A function of one number; NaN gives NaN.

    On a quantized tensor it is a look-up in `nnweave.integer.lookup_table`, and `quant` is the
    result's quantization.
    """

    kinds: ClassVar[str] = FLOAT
    quant: Quantization | None = field(default=None, kw_only=True)

    def infer(self, x: TensorType) -> TensorType:
        return arithmetic_type([x], self.kinds, x.shape, self.quant)


@operator
class Abs(Unary):
    """The magnitude."""

    kinds = NUMBER


@operator
class Neg(Unary):
    """`-x`."""

    kinds = NUMBER


@operator
class Sign(Unary):
    """-1, 0 or 1."""

    kinds = NUMBER


@operator
class Not(Unary):
    """Logical negation of booleans; bitwise of integers."""

    kinds = BITS


@operator
class Floor(Unary):
    """Round down."""


@operator
class Ceil(Unary):
    """Round up."""


@operator
class Round(Unary):
    """Round to the nearest whole number, ties to even."""


@operator
class Sqrt(Unary):
    """The square root."""


@operator
class Rsqrt(Unary):
    """`1 / sqrt(x)`."""


@operator
class Exp(Unary):
    """`e ** x`."""


@operator
class Log(Unary):
    """The natural logarithm."""


@operator
class Sin(Unary):
    """The sine."""


@operator
class Cos(Unary):
    """The cosine."""


@operator
class Tan(Unary):
    """The tangent."""


@operator
class Asin(Unary):
    """The inverse sine."""


@operator
class Acos(Unary):
    """The inverse cosine."""


@operator
class Atan(Unary):
    """The inverse tangent."""


@operator
class Sinh(Unary):
    """The hyperbolic sine."""


@operator
class Cosh(Unary):
    """The hyperbolic cosine."""


@operator
class Tanh(Unary):
    """The hyperbolic tangent."""


@operator
class Asinh(Unary):
    """The inverse hyperbolic sine."""


@operator
class Acosh(Unary):
    """The inverse hyperbolic cosine."""


@operator
class Atanh(Unary):
    """The inverse hyperbolic tangent."""


@operator
class Erf(Unary):
    """The error function."""


@operator
class Sigmoid(Unary):
    """`1 / (1 + exp(-x))`."""


@operator
class Softplus(Unary):
    """`log(1 + exp(x))`."""


@operator
class HardSwish(Unary):
    """`x * clip(x + 3, 0, 6) / 6`."""


@operator
class Gelu(Unary):
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its usual tanh form if `approximate`."""

    approximate: bool = False


@operator
class LeakyRelu(Unary):
    """Scale negative elements by `slope`; keep the rest."""

    slope: float = 0.01


@operator
class Elu(Unary):
    """`alpha * (exp(x) - 1)` for negative elements; keep the rest."""

    alpha: float = 1.0


@operator
class Clip(Elementwise):
    """`min(max(x, low), high)`, which covers ReLU and its kin; NaN gives NaN.

    The bounds are real numbers. A quantized tensor keeps its quantization, and is clamped to
    `nnweave.integer.clip_bounds`.
    """

    low: float = -math.inf
    high: float = math.inf

    def infer(self, x: TensorType) -> TensorType:
        require(x.element.kind in NUMBER, f"the input must hold numbers, but is {x}")
        require(not (math.isnan(self.low) or math.isnan(self.high)), "a bound is NaN")
        require_one_scale(x)
        return x
