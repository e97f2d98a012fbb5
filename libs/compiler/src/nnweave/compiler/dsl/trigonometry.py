"""The circular functions of float32 vectors and their inverses, fitted as in `mathlib`."""

import math

from nnweave.compiler.dsl.numeric import (
    absolute,
    any_lane,
    builtin,
    clamp,
    has_builtin,
    muladd,
    polynomial,
    rint,
    sqrt,
    with_sign,
)
from nnweave.compiler.dsl.registers import Register
from nnweave.ir.types import float32, float64, int32, int64

_PI_LOW = math.sin(math.pi)  # what float64 misses of pi
_TURNS_PER_RADIAN = (0x517CC1, 0xB72722, 0x0A94FE, 0x13ABE8, 0xFA9A6E, 0xE06DB1, 0x4ACC9E)
"""The binary digits of 1 / pi."""
_SIN_TAIL = (-0.166666596, 0.00833306625, -0.000198096029, 2.60578066e-06)
_ASIN_TAIL = (0.166667539, 0.0749524155, 0.0454771287, 0.0241474438, 0.0422188507)
_ATAN_TAIL = (
    -0.333331527,
    0.199937723,
    -0.142110506,
    0.106659849,
    -0.0755216981,
    0.04321131,
    -0.0163675744,
    0.00292060028,
)


def sin(x: Register) -> Register:
    return builtin("sin", x) if has_builtin("sin", x) else _shifted_sine(x, 0.0)


def cos(x: Register) -> Register:
    return builtin("cos", x) if has_builtin("cos", x) else _shifted_sine(x, 0.5)


def tan(x: Register) -> Register:
    return sin(x) / cos(x)


def asin(x: Register) -> Register:
    is_steep, angle = _reduced_asin(x)
    return with_sign(x.k.select(is_steep, muladd(angle, -2, math.pi / 2), angle), x)


def acos(x: Register) -> Register:
    is_steep, angle = _reduced_asin(x)
    near_end = x.k.select(x < 0, muladd(angle, -2, math.pi), angle + angle)
    return x.k.select(is_steep, near_end, math.pi / 2 - with_sign(angle, x))


def atan(x: Register) -> Register:
    return with_sign(_first_quadrant_angle(absolute(x), x.like(1)), x)


def atan2(y: Register, x: Register) -> Register:
    k, rise, run = x.k, absolute(y), absolute(x)
    # The quotient of two zeros or two infinities would be NaN.
    diagonal = k.select(rise > 0, x.like(math.pi / 4), 0)
    angle = k.select(rise.equals(run), diagonal, _first_quadrant_angle(rise, run))
    return with_sign(k.select(x.view(int32) < 0, math.pi - angle, angle), y)


def _odd_series(x: Register, square: Register, tail: tuple[float, ...]) -> Register:
    return muladd(x * square, polynomial(square, tail), x)


def _reduced_asin(x: Register) -> tuple[Register, Register]:
    """Whether `|x| > 1 / 2`. If so `acos(|x|) / 2`, and otherwise `asin(|x|)`."""
    k, size = x.k, absolute(x)
    is_steep, half_gap = size > 0.5, muladd(size, -0.5, 0.5)
    sine, square = k.select(is_steep, sqrt(half_gap), size), k.select(is_steep, half_gap, x * x)
    return is_steep, _odd_series(sine, square, _ASIN_TAIL)


def _first_quadrant_angle(rise: Register, run: Register) -> Register:
    k, is_steep = rise.k, rise > run
    slope = k.select(is_steep, run, rise) / k.select(is_steep, rise, run)
    angle = _odd_series(slope, slope * slope, _ATAN_TAIL)
    return k.select(is_steep, math.pi / 2 - angle, angle)


def _shifted_sine(x: Register, half_turns: float) -> Register:
    """`sin(x + half_turns * pi)`, with the argument reduced in float64."""
    wide = _within_a_few_turns(x)
    shifted = wide * (1 / math.pi) + half_turns + 1.5 * 2**52
    turns = shifted - 1.5 * 2**52 - half_turns
    rest = muladd(turns, -_PI_LOW, muladd(turns, -math.pi, wide)).astype(float32)
    rest = clamp(rest, -1.571, 1.571)
    sine = with_sign(_odd_series(rest, rest * rest, _SIN_TAIL), rest)
    return (sine.view(int32) ^ (shifted.view(int64).astype(int32) << 31)).view(float32)


def _within_a_few_turns(x: Register) -> Register:
    """`x` in float64, less whole turns if it is too large for float64's pi to take them off."""
    k, huge = x.k, absolute(x) > 2.0**24
    wide = k.variable(x.astype(float64))
    with k.when(any_lane(huge)):
        # A piece of 24 bits times a float32 is exact, and so is dropping the whole part.
        turns = wide.value.like(0)
        for n, piece in enumerate(_TURNS_PER_RADIAN, 1):
            part = wide.value * (piece / 2.0 ** (24 * n + 1))
            turns += part - rint(part)
        wide.value = k.select(huge, turns * (2 * math.pi), wide.value)
    return wide.value
