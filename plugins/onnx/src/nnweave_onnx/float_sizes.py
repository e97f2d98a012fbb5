"""Follows sizes through the float arithmetic in which PyTorch exports `ceil(height / 2)`.

Small fractions with a power of two below the line are exact in float32, so arithmetic on them can
be done on dimensions. Any other quotient is followed only as far as rounding it to a whole number,
which its own rounding error cannot change.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from nnweave import ops
from nnweave.compose import MAX_ELEMENTS, known_dims
from nnweave.ir import (
    Array,
    Builder,
    Dim,
    Operator,
    Value,
    ceil_div,
    depends_on_data,
    if_negative,
    maximum,
    minimum,
    require_at_least,
)

_MAX_EXACT = 2**24 - 1
_MAX_DENOMINATOR = 1 << 10
_MAX_DEPTH = 32


class _Inexact(Exception):
    """The tensor does not follow exactly from sizes."""


class _Ratio(NamedTuple):
    above: Dim
    below: int = 1

    def exact(self) -> "_Ratio":
        if self.below.bit_count() != 1:
            raise _Inexact
        return self


def _number(value: float) -> _Ratio:
    if not math.isfinite(value) or abs(value) > _MAX_EXACT:
        raise _Inexact
    return _Ratio(*value.as_integer_ratio())


def _aligned(combine: Callable[[Dim, Dim], Dim]) -> Callable[[_Ratio, _Ratio], _Ratio]:
    def function(a: _Ratio, b: _Ratio) -> _Ratio:
        below = max(a.exact().below, b.exact().below)
        return _Ratio(combine(a.above * (below // a.below), b.above * (below // b.below)), below)

    return function


def _divide(a: _Ratio, b: _Ratio) -> _Ratio:
    if not isinstance(b.above, int) or b.above <= 0:
        raise _Inexact
    return _Ratio(a.exact().above * b.exact().below, a.below * b.above)


_RULES: dict[Operator, Callable[..., _Ratio]] = {
    ops.Add(): _aligned(lambda a, b: a + b),
    ops.Sub(): _aligned(lambda a, b: a - b),
    ops.Minimum(): _aligned(minimum),
    ops.Maximum(): _aligned(maximum),
    ops.Mul(): lambda a, b: _Ratio(a.exact().above * b.exact().above, a.below * b.below),
    ops.Div(): _divide,
    ops.Neg(): lambda a: _Ratio(-a.above, a.below),
    ops.Floor(): lambda a: _Ratio(a.above // a.below),
    ops.Ceil(): lambda a: _Ratio(ceil_div(a.above, a.below)),
    ops.Clip(0): lambda a: _Ratio(maximum(a.above, 0), a.below),
}


def truncated_sizes(b: Builder, x: Value) -> Array | None:
    """A float tensor rounded toward zero, as dimensions, if sizes alone decide it."""
    numerators: list[Dim] = []

    @cache
    def follow(value: Value, depth: int) -> list[_Ratio]:
        size = value.type.size
        if not depth or not isinstance(size, int) or size > MAX_ELEMENTS:
            raise _Inexact
        ratios = _step(value, lambda operand: follow(operand, depth - 1))
        if any(r.below > _MAX_DENOMINATOR or depends_on_data(r.above) for r in ratios):
            raise _Inexact
        numerators.extend(ratio.above for ratio in ratios)
        return ratios

    try:
        ratios = follow(x, _MAX_DEPTH)
    except _Inexact:
        return None
    if any(isinstance(above, int) and abs(above) > _MAX_EXACT for above in numerators):
        return None
    with b.guarding():
        for above in numerators:
            require_at_least(_MAX_EXACT, maximum(above, -above), "float32's last exact integer")
    dims = [if_negative(a, ceil_div(a, below), a // below) for a, below in ratios]
    return np.array(dims, object).reshape(x.type.static_shape)


def _step(value: Value, follow: Callable[[Value], list[_Ratio]]) -> list[_Ratio]:
    if (dims := known_dims(value)) is not None:
        return list(map(_Ratio, dims.flat))
    if value.dtype not in (np.float32, np.float64):
        raise _Inexact
    if value.data is not None:
        return list(map(_number, value.data.ravel().tolist()))
    op = value.op
    if isinstance(op, ops.Cast | ops.Reshape) or op == ops.Concat(0):
        return [ratio for operand in value.operands for ratio in follow(operand)]
    if not isinstance(op, ops.Elementwise) or op not in _RULES:
        raise _Inexact
    operands = list(map(follow, value.operands))
    count = max(map(len, operands))
    if count != value.type.size or any(len(ratios) not in (1, count) for ratios in operands):
        raise _Inexact
    return [_RULES[op](*(ratios[i % len(ratios)] for ratios in operands)) for i in range(count)]
