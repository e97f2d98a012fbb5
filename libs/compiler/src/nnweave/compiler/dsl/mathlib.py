"""Elementary functions of float32 vectors, good to a few units in the last place.

The coefficients are minimax fits for relative error (Lawson's iteration), lowest power first.
"""

import math
from collections.abc import Sequence

from nnweave.compiler.dsl.numeric import (
    absolute,
    any_lane,
    builtin,
    clamp,
    floor,
    has_builtin,
    muladd,
    polynomial,
    rint,
    sqrt,
    with_sign,
)
from nnweave.compiler.dsl.registers import Register
from nnweave.ir.types import float32, float64, int32, int64

_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXPONENT_ROUNDER = 1.5 * 2**23 + 127
_WIDE_EXPONENT_ROUNDER = 1.5 * 2**52 + 1023

# Taylor series, to about 1e-11.
_WIDE_LOG = tuple(2 / n for n in range(1, 15, 2))
_WIDE_EXP = tuple(1 / math.factorial(n) for n in range(10))
_SINH = tuple(1 / math.factorial(n) for n in range(1, 15, 2))

_EXPM1_TAIL = (0.499999982, 0.166665435, 0.0416672004, 0.00836653815, 0.00138825181)
_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352)
_LOG_TAIL = (0.666667767, 0.399775026, 0.298728681)
_TANH = (
    (0.999999979, 0.133797199, 0.00349403684, 2.05835166e-05, 1.33191168e-08),
    (1.0, 0.467130351, 0.025871082, 0.000328309647, 7.76203869e-07),
)
_ERF_LIMIT = 3.92
_ERF = (
    (1.12837915, 0.190594613, 0.0527694172, 0.00377258832, 0.000284844644, 2.04602421e-06),
    (1.0, 0.502242808, 0.114183081, 0.0149832743, 0.0011638675, 3.80477995e-05),
)


def exp(x: Register, doublings: int = 0) -> Register:
    """`e ** x * 2 ** doublings`, where the last is 0 or -1."""
    biased, tail = _split_exponent(clamp(x, -104, 90))
    # Two factors reach both infinity and the subnormals.
    exponent = (biased << 10 >> 10) + (127 + doublings)
    half = exponent >> 1
    return (tail + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_negative(x: Register) -> Register:
    """`exp` for `x <= 0`, with zero in place of subnormal results."""
    biased, tail = _split_exponent(x)
    scale = _power_of_two(biased)
    return x.k.select(x < -87.3, 0, muladd(tail, scale, scale))


def softmax_weight(x: Register, beta: float) -> Register:
    """`exp_of_negative(beta * x)` in fewer steps. Only results far below 1 lose digits."""
    rate = beta / math.log(2)
    shifted = muladd(x, rate, _EXPONENT_ROUNDER)
    rest = muladd(x, rate, _EXPONENT_ROUNDER - shifted)
    weight = polynomial(rest, _EXP2) * _power_of_two(shifted.view(int32))
    return x.k.select(x < -87.3 / beta, 0, weight)


def expm1(x: Register) -> Register:
    """`exp(x) - 1` for `x <= 0`."""
    biased, tail = _split_exponent(clamp(x, -20, 0))
    scale = _power_of_two(biased)
    return muladd(tail, scale, scale - 1)


def sigmoid(x: Register) -> Register:
    # At the upper bound the power of two is infinite, which makes the result exactly zero.
    biased, rest = _reduce_exponent(clamp(-x, -87, 88.8))
    return 1.0 / muladd(polynomial(rest, (1, 1, *_EXPM1_TAIL)), _power_of_two(biased), 1)


def softplus(x: Register) -> Register:
    return clamp(x, 0, None) + log1p(exp_of_negative(-absolute(x)))


def log1p(x: Register) -> Register:
    """`log(1 + x)` for a finite `x >= 0`. The second term is what rounding took from the sum."""
    whole = x + 1
    return log(whole) + (x - (whole - 1)) / whole


def log(x: Register) -> Register:
    exponent, mantissa = _split_float(x)
    s = (mantissa - 1) / (mantissa + 1)
    tail = muladd(s * s * s, polynomial(s * s, _LOG_TAIL), s + s)
    result = muladd(exponent, _LN2_HIGH, muladd(exponent, _LN2_LOW, tail))
    return _with_log_limits(x, result)


def power(a: Register, b: Register) -> Register:
    """Computed in float64, so that a result which float32 holds, such as `10 ** 2`, is exact."""
    if has_builtin("pow", a):
        return builtin("pow", a, b)
    k, size = a.k, absolute(a)
    exponent, mantissa = (part.astype(float64) for part in _split_float(size))
    s = (mantissa - 1) / (mantissa + 1)
    logarithm = muladd(exponent, math.log(2), s * polynomial(s * s, _WIDE_LOG))
    product = clamp(_with_log_limits(size.astype(float64), logarithm) * b.astype(float64), -105, 89)
    shifted = muladd(product, 1 / math.log(2), _WIDE_EXPONENT_ROUNDER)
    rest = muladd(shifted - _WIDE_EXPONENT_ROUNDER, -math.log(2), product)
    magnitude = polynomial(rest, _WIDE_EXP) * (shifted.view(int64) << 52).view(float64)
    whole, odd = rint(b).equals(b), ~rint(b * 0.5).equals(b * 0.5)
    result = k.select(size.equals(1) & ~b.is_nan(), 1, magnitude.astype(float32))
    result = k.select(whole & odd, with_sign(result, a), result)
    result = k.select((a < 0) & (size < math.inf) & ~whole, math.nan, result)
    return k.select(b.equals(0) | a.equals(1), 1, result)


def tanh(x: Register) -> Register:
    return _saturating_rational(x, 9.0, *_TANH)


def sinh(x: Register) -> Register:
    size = absolute(x)
    half = exp(size, doublings=-1)
    series = size * polynomial(size * size, _SINH)
    return with_sign(x.k.select(size < 1, series, half - 0.25 / half), x)


def cosh(x: Register) -> Register:
    half = exp(absolute(x), doublings=-1)
    return half + 0.25 / half


def asinh(x: Register) -> Register:
    size, square = absolute(x), x * x
    return with_sign(_area(size, size + square / (sqrt(square + 1) + 1)), x)


def acosh(x: Register) -> Register:
    excess = x - 1
    return x.k.select(x < 1, math.nan, _area(x, excess + sqrt(excess * (x + 1))))


def atanh(x: Register) -> Register:
    size = absolute(x)
    beyond = x.k.select(size.equals(1), x.like(math.inf), math.nan)
    return with_sign(x.k.select(size < 1, log1p((size + size) / (1 - size)) * 0.5, beyond), x)


def remainder(a: Register, b: Register) -> Register:
    """C's `fmod`, which is exact: long division in float64, 24 bits of the quotient at a time."""
    if has_builtin("fmod", a):
        return builtin("fmod", a, b)
    k, divisor = a.k, absolute(b).astype(float64)
    is_defined = (absolute(a) < math.inf) & (absolute(b) > 0)
    rest = k.variable(k.select(is_defined, absolute(a), math.nan).astype(float64))
    with k.loop_while(lambda: any_lane(rest.value >= divisor)):
        surplus = k.maximum(rest.value / divisor * 2.0**-24, 1)
        step = divisor * (surplus.view(int64) >> 52 << 52).view(float64)
        less = rest.value - floor(rest.value / step) * step
        rest.value = k.select(rest.value >= divisor, less, rest.value)
    return with_sign(rest.value.astype(float32), a)


def erf(x: Register) -> Register:
    return _saturating_rational(x, _ERF_LIMIT, *_ERF)


def normal_cdf(x: Register) -> Register:
    """`(1 + erf(x / sqrt(2))) / 2`, with the scalings folded into the coefficients."""
    limit = _ERF_LIMIT * math.sqrt(2)
    numerator = [c / 2**n / math.sqrt(8) for n, c in enumerate(_ERF[0])]
    denominator = [c / 2**n for n, c in enumerate(_ERF[1])]
    bounded = clamp(x, -limit, limit)
    square = bounded * bounded
    ratio = polynomial(square, numerator) / polynomial(square, denominator)
    return x.k.select(x < -limit, 0, muladd(bounded, ratio, 0.5))


def _area(x: Register, excess: Register) -> Register:
    """`log1p(excess)`, where `excess` tends to `2 * x` and may have overflowed on its way."""
    k, is_huge = x.k, x > 2.0**25
    finite = log1p(k.select(is_huge, x, excess)) + k.select(is_huge, x.like(math.log(2)), 0)
    return k.select(x < math.inf, finite, x)


def _reduce_exponent(x: Register) -> tuple[Register, Register]:
    """`n + 127` in an int32's low bits, and a small `r`, such that `exp(x) = 2**n * exp(r)`."""
    shifted = muladd(x, 1 / math.log(2), _EXPONENT_ROUNDER)
    n = shifted - _EXPONENT_ROUNDER
    return shifted.view(int32), muladd(n, -_LN2_LOW, muladd(n, -_LN2_HIGH, x))


def _split_exponent(x: Register) -> tuple[Register, Register]:
    """As `_reduce_exponent`, but with `exp(r) - 1`."""
    biased, rest = _reduce_exponent(x)
    return biased, muladd(rest * rest, polynomial(rest, _EXPM1_TAIL), rest)


def _power_of_two(biased: Register) -> Register:
    return (biased << 23).view(float32)


def _split_float(x: Register) -> tuple[Register, Register]:
    """`n` and `m` such that `x = 2**n * m`, for a positive, finite `x`."""
    k, subnormal = x.k, x < 2.0**-126
    bits = k.select(subnormal, x * 2.0**23, x).view(int32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).view(float32)
    return k.select(subnormal, exponent - 23, exponent).astype(float32), mantissa


def _with_log_limits(x: Register, result: Register) -> Register:
    k = x.k
    return k.select(
        x > 0, k.select(x < math.inf, result, x), k.select(x.equals(0), x.like(-math.inf), math.nan)
    )


def _saturating_rational(
    x: Register, limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Register:
    """An odd function that is 1 from `limit` on."""
    size = absolute(x)
    square = size * size
    ratio = size * polynomial(square, numerator) / polynomial(square, denominator)
    return with_sign(x.k.select(size >= limit, 1, clamp(ratio, None, 1)), x)
