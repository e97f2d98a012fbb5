"""Functions of two or three tensors, applied to each element with broadcasting."""

from dataclasses import field
from typing import ClassVar

from nnweave.ir.guards import require
from nnweave.ir.operator import operator
from nnweave.ir.types import Quantization, TensorType, bool_
from nnweave.ops.checks import (
    BITS,
    FLOAT,
    INTEGER,
    NUMBER,
    ORDERED,
    arithmetic_type,
    broadcast,
    require_alike,
)
from nnweave.ops.unary import Elementwise


@operator
class Binary(Elementwise):
    """A function of two numbers of one type. Integers wrap around, and dividing one by 0 gives 0.

    On quantized tensors `quant` is the result's quantization. Unless the operator says otherwise,
    it is then `Dequantize`, the float32 function and `Quantize`.
    """

    kinds: ClassVar[str] = NUMBER
    quant: Quantization | None = field(default=None, kw_only=True)

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return arithmetic_type([a, b], self.kinds, broadcast(a.shape, b.shape), self.quant)


@operator
class Add(Binary):
    """`a + b`. Quantized: `store(centred(a) * ratio(a, y) + centred(b) * ratio(b, y))`."""


@operator
class Sub(Binary):
    """`a - b`. Quantized: `store(centred(a) * ratio(a, y) - centred(b) * ratio(b, y))`."""


@operator
class Mul(Binary):
    """`a * b`. Quantized: `store(centred(a) * centred(b) * product_ratio(a, b, y))`."""


@operator
class Div(Binary):
    """`a / b`; integers round toward zero."""


@operator
class FloorDiv(Binary):
    """`floor(a / b)`."""


@operator
class FloorMod(Binary):
    """The remainder that has the sign of `b`."""


@operator
class Rem(Binary):
    """The remainder that has the sign of `a`."""


@operator
class Pow(Binary):
    """`a ** b`; an integer to a negative power rounds toward zero."""


@operator
class Minimum(Binary):
    """The lesser; NaN if either is."""


@operator
class Maximum(Binary):
    """The greater; NaN if either is."""


@operator
class SquaredDifference(Binary):
    """`(a - b) ** 2`."""


@operator
class PRelu(Binary):
    """`a * b` where `a` is negative, else `a`."""


@operator
class Atan2(Binary):
    """The angle of the point `(b, a)`."""

    kinds = FLOAT


@operator
class And(Binary):
    """Logical on booleans; bitwise on integers."""

    kinds = BITS


@operator
class Or(Binary):
    """Logical on booleans; bitwise on integers."""

    kinds = BITS


@operator
class Xor(Binary):
    """Logical on booleans; bitwise on integers."""

    kinds = BITS


@operator
class ShiftLeft(Binary):
    """`a << b`; a negative or overlong shift gives 0."""

    kinds = INTEGER


@operator
class ShiftRight(Binary):
    """`a >> b`, keeping the sign; a negative or overlong shift moves all bits out."""

    kinds = INTEGER


@operator
class Comparison(Elementwise):
    """A test of two unquantized tensors of one type."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        shape = arithmetic_type([a, b], ORDERED, broadcast(a.shape, b.shape), None).shape
        return TensorType(bool_, shape)


@operator
class Equal(Comparison):
    """`a == b`."""


@operator
class NotEqual(Comparison):
    """`a != b`, which holds for NaN."""


@operator
class Less(Comparison):
    """`a < b`."""


@operator
class LessEqual(Comparison):
    """`a <= b`."""


@operator
class Where(Elementwise):
    """`a` where the condition holds, else `b`."""

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype == bool_, f"the condition must be boolean, but is {condition}")
        require_alike(a, b)
        return a.with_shape(broadcast(condition.shape, a.shape, b.shape))
