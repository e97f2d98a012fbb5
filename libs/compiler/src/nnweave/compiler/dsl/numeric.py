"""Rounding, clamping and lane operations, with the same results from every emitter."""

from collections.abc import Callable, Sequence

import numpy as np

from nnweave.compiler.dsl.registers import Operand, Register
from nnweave.ir import DType
from nnweave.ir.types import bool_, float32, int32

_SMALL_ROUNDER = 1.5 * 2**23
"""Adding it to a float32 under 2**22 leaves the nearest whole number in the low bits."""


def muladd(a: Register, b: Operand, c: Operand) -> Register:
    """`a * b + c`, fused where the machine can."""
    return builtin("muladd", a, b, c) if a.dtype.kind == "f" else a * b + c


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The lowest power comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = muladd(total, x, coefficient)
    return total


def divide(a: Register, b: Register) -> Register:
    """`a / b`, correctly rounded on any machine, but for numbers at the ends of float32's range."""
    rough = a / b
    if a.dtype != float32 or a.k.emitter.divides_exactly:
        return rough
    (top, high), (bottom, low) = _integer_parts(a), _integer_parts(b)
    is_less = (top < bottom).astype(int32)
    exponent, bits = high - low + 127 - is_less, rough.view(int32)
    mantissa = (bits & 0x7FFFFFFF) - ((exponent - 1) << 23)
    rest = (top << (is_less + 23)) - mantissa * bottom  # it is small, so both terms may wrap around
    # The nearest integer to rest / bottom, which is never a tie. 16 keeps the dividend positive.
    error = (2 * rest + (2 * 16 + 1) * bottom) // (2 * bottom) - 16
    is_normal = (high > 0) & (high < 255) & (low > 0) & (low < 255)
    is_normal &= (exponent > 1) & (exponent < 254)
    return a.k.select(is_normal, (bits + error).view(float32), rough)


def sqrt(x: Register) -> Register:
    return builtin("sqrt", x)


def absolute(x: Register) -> Register:
    return builtin("fabs", x) if x.dtype.kind == "f" else x.k.select(x < 0, -x, x)


def with_sign(magnitude: Register, sign: Register) -> Register:
    return builtin("copysign", magnitude, sign)


def clamp(x: Register, low: Operand | None, high: Operand | None) -> Register:
    """Bound `x` by numbers that are not NaN; NaN stays."""
    for bound, name, choose in ((low, "maximum", x.k.maximum), (high, "minimum", x.k.minimum)):
        if bound is not None:
            x = builtin(name, x, bound) if has_builtin(name, x) else choose(x, bound)
    return x


def clamp_number(x: Register, low: Register, high: Register) -> Register:
    """Bound `x`; NaN gives `low`."""
    if has_builtin("fmin", x) and has_builtin("fmax", x):
        return builtin("fmin", builtin("fmax", x, low), high)
    return x.k.minimum(high, x.k.maximum(low, x))


def greater(a: Register, b: Register) -> Register:
    """The greater; NaN if either is."""
    return _extreme("maximum", a.k.maximum, a, b)


def lesser(a: Register, b: Register) -> Register:
    """The lesser; NaN if either is."""
    return _extreme("minimum", a.k.minimum, a, b)


def rint(x: Register) -> Register:
    """Round half to even."""
    if has_builtin("rint", x):
        return builtin("rint", x)
    whole, size = 2.0 ** np.finfo(x.dtype).nmant, absolute(x)
    return with_sign(x.k.select(size < whole, size + whole - whole, size), x)


def floor(x: Register) -> Register:
    if has_builtin("floor", x):
        return builtin("floor", x)
    nearest = rint(x)
    return x.k.select(nearest > x, nearest - 1, nearest)


def rint_small(x: Register) -> Register:
    """`rint` for a float32 under 2**22."""
    return rint(x) if has_builtin("rint", x) else x + _SMALL_ROUNDER - _SMALL_ROUNDER


def round_to_int32(x: Register) -> Register:
    """`rint` as an integer, for a float32 under 2**22."""
    if has_builtin("round_to_int32", x):
        return Register(x.k, x.k.emitter.builtin("round_to_int32", x), int32, x.lanes)
    return (x + _SMALL_ROUNDER).view(int32) - int(np.float32(_SMALL_ROUNDER).view(int32))


def round_between(x: Register, offset: int, low: int, high: int) -> Register:
    """`rint(x) + offset`, clamped as an integer: the bits of positive floats are in order."""
    bits = x.k.maximum((x + _SMALL_ROUNDER).view(int32), 0)
    whole = bits - (int(np.float32(_SMALL_ROUNDER).view(int32)) - offset)
    whole = x.k.select(whole > low, whole, low)  # the form that becomes Arm's `ssat`
    return x.k.select(whole < high, whole, high)


def narrow(x: Register, dtype: DType) -> Register:
    """An int32 that fits a narrower type, as that type."""
    return Register(x.k, x.k.emitter.narrow(x, dtype), dtype, x.lanes)


def saturate(x: Register, dtype: DType) -> Register:
    """Round a float toward zero into an integer type's range, with 0 for NaN."""
    k, limits = x.k, np.iinfo(dtype)
    too_large = x >= float(limits.max + 1)
    inside = k.select(too_large | x.is_nan(), 0, k.maximum(x, float(limits.min)))
    return k.select(too_large, int(limits.max), inside.astype(dtype))


def across(x: Register, combine: Callable[[Register, Register], Register]) -> Register:
    """Combine all lanes, whose number is a power of two, into a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def sum_of_each(vectors: Sequence[Register]) -> Sequence[Register]:
    """Vectors whose first lanes are the sums of these."""
    lanes = vectors[0].lanes
    for level in range(lanes.bit_length() - 1):
        # First within groups of four lanes, then whole groups: both are cheap shuffles.
        if level < 2 and lanes > 4:
            even = [first + n for first in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)]
            odd = [lane + 1 for lane in even]
        else:
            unit = 4 if lanes > 4 else 1
            even, odd = ([n for n in range(2 * lanes) if n // unit % 2 == half] for half in (0, 1))
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    return vectors


def transposed(rows: Sequence[Register]) -> list[Register]:
    """The columns of a square, by swapping ever smaller blocks across its diagonal."""
    lines, lanes = list(rows), len(rows)
    for block in (lanes >> level for level in range(1, lanes.bit_length())):
        picks = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
        for upper in (n for n in range(lanes) if not n & block):
            a, b = lines[upper], lines[upper + block]
            lines[upper] = a.shuffle(picks, b)
            lines[upper + block] = a.shuffle([pick + block for pick in picks], b)
    return lines


def any_lane(mask: Register) -> Register:
    if mask.lanes == 1:
        return mask
    return Register(mask.k, mask.k.emitter.builtin("any", mask), bool_)


def has_builtin(name: str, x: Register) -> bool:
    return x.dtype.kind == "f" and x.k.emitter.has_builtin(name, x)


def builtin(name: str, x: Register, *others: Operand) -> Register:
    x, *rest = x.k.unify(x, *others)
    return Register(x.k, x.k.emitter.builtin(name, x, *rest), x.dtype, x.lanes)


def _integer_parts(x: Register) -> tuple[Register, Register]:
    """A normal float32's mantissa, with its leading 1, and its biased exponent."""
    bits = x.view(int32)
    return bits & 0x7FFFFF | 0x800000, bits >> 23 & 0xFF


def _extreme(
    name: str, choose: Callable[[Register, Register], Register], a: Register, b: Register
) -> Register:
    if has_builtin(name, a):
        return builtin(name, a, b)
    a, b = a.k.unify(a, b)
    return a.k.select(b.is_nan(), b, choose(a, b)) if a.dtype.kind == "f" else choose(a, b)
