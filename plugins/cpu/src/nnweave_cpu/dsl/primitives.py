"""Operations whose best instructions differ between machines. None becomes a library call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from nnweave.ir import DType
from nnweave.ir.types import int8, int16, int32, int64, uint8
from nnweave_cpu.dsl.function import Function
from nnweave_cpu.dsl.values import Operand, Value

_ROUNDING_FEATURES = {"sse4.1", "neon", "simd128"}
_SMALL_ROUNDER = 1.5 * 2**23
"""Adding it to a float32 under 2**22 leaves the nearest whole number in the low bits."""


class _FusedDot(NamedTuple):
    features: set[str]
    intrinsic: str


class _PairSums(NamedTuple):
    """x86's instructions that multiply neighbouring int16s or bytes and add each pair."""

    features: set[str]
    of_words: str
    of_bytes: str | None = None


# By element type and bytes per vector.
_FUSED_DOTS = {
    (uint8, 64): _FusedDot({"avx512vnni"}, "x86.avx512.vpdpbusd.512"),
    (uint8, 32): _FusedDot({"avxvnni"}, "x86.avx512.vpdpbusd.256"),
    (int8, 16): _FusedDot({"dotprod"}, "aarch64.neon.sdot.v4i32.v16i8"),
    (int16, 64): _FusedDot({"avx512vnni"}, "x86.avx512.vpdpwssd.512"),
    (int16, 32): _FusedDot({"avxvnni"}, "x86.avx512.vpdpwssd.256"),
}
# By bytes per vector.
_PAIR_SUMS = {
    64: _PairSums({"avx512bw"}, "x86.avx512.pmaddw.d.512", "x86.avx512.pmaddubs.w.512"),
    32: _PairSums({"avx2"}, "x86.avx2.pmadd.wd", "x86.avx2.pmadd.ub.sw"),
    16: _PairSums(set(), "x86.sse2.pmadd.wd"),
}


def _same_type(name: str, *operands: Value) -> Value:
    first = operands[0]
    return first.k.intrinsic(name, first, *operands, overloads=(first,))


def muladd(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, fused where the machine can."""
    return _same_type("fmuladd", *a.k.unify(a, b, c)) if a.dtype.kind == "f" else a * b + c


def dot(sums: Value, a: Value, w: Value, may_saturate: bool) -> Value:
    """Add to each lane the products of its share of the lanes of `a` and `w`."""
    k = sums.k
    group, width = a.lanes // sums.lanes, a.lanes * a.dtype.itemsize
    if group == 1:
        return muladd(a.astype(sums.dtype), w.astype(sums.dtype), sums)
    fused = _FUSED_DOTS.get((a.dtype, width))
    if fused and fused.features <= k.target.features:
        # Arm takes one lane of a register only as the last operand.
        return k.intrinsic(fused.intrinsic, sums, sums, *((w, a) if a.dtype == int8 else (a, w)))
    if "simd128" in k.target.features and (a.dtype, width) == (int16, 16):
        return sums + k.intrinsic("wasm.dot", sums, a, w)
    pairs = _PAIR_SUMS.get(width)
    if pairs and k.target.architecture == "x86_64" and pairs.features <= k.target.features:
        if a.dtype == int16:
            return sums + k.intrinsic(pairs.of_words, sums, a, w)
        if may_saturate and pairs.of_bytes:
            ones = k.constant(1, int16, a.lanes // 2)
            words = k.intrinsic(pairs.of_bytes, ones, a, w)
            return sums + k.intrinsic(pairs.of_words, sums, words, ones)
    products = a.astype(int32) * w.astype(int32)
    parts = (products.shuffle(range(first, a.lanes, group)) for first in range(group))
    return reduce(Value.__add__, parts, sums)


def matrix_dot(sums: Value, a: Value, w: Value) -> Value:
    """Add to a 2 x 2 matrix the products of two rows of eight int8s with two such columns."""
    if "i8mm" in sums.k.target.features:
        return sums.k.intrinsic("aarch64.neon.smmla.v4i32.v16i8", sums, sums, a, w)
    rows = a.view(int64).shuffle([0, 0, 1, 1]).view(int8)
    columns = w.view(int64).shuffle([0, 1, 0, 1]).view(int8)
    return dot(sums, rows, columns, may_saturate=False)


def in_order(x: Value) -> Value:
    """Keep `x` in a register, and its computation where it was written.

    Left alone, LLVM reorders and reassociates a tile that fills the registers until it spills.
    Only out-of-order x86 cores can do without its scheduling.
    """
    k, width = x.k, x.lanes * x.dtype.itemsize
    needed = {16: set(), 32: {"avx2"}, 64: {"avx512bw"}}.get(width)
    if k.target.architecture != "x86_64" or needed is None or not needed <= k.target.features:
        return x
    return k.opaque(x, "v")


def vacate_registers(k: Function) -> None:
    """Before a tile that needs nearly all of AVX2's 16.

    LLVM may otherwise keep an epilogue's constant in one, and spill the tile's operands instead.
    """
    if "avx2" in k.target.features and "avx512f" not in k.target.features:
        k.clobber(f"xmm{number}" for number in range(16))


def sqrt(x: Value) -> Value:
    return _same_type("sqrt", x)


def absolute(x: Value) -> Value:
    return _same_type("fabs", x) if x.dtype.kind == "f" else x.k.select(x < 0, -x, x)


def with_sign(magnitude: Value, sign: Value) -> Value:
    return _same_type("copysign", magnitude, sign)


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """Bound `x` by numbers that are not NaN; NaN stays."""
    for bound, name, choose in ((low, "maximum", x.k.maximum), (high, "minimum", x.k.minimum)):
        if bound is not None:
            x = _same_type(name, *x.k.unify(x, bound)) if _propagates_nan(x) else choose(x, bound)
    return x


def clamp_number(x: Value, low: Value, high: Value) -> Value:
    """Bound `x`; NaN gives `low`."""
    if _propagates_nan(x):
        return _same_type("minnum", _same_type("maxnum", x, low), high)
    return x.k.minimum(high, x.k.maximum(low, x))


def greater(a: Value, b: Value) -> Value:
    """The greater; NaN if either is."""
    return _extreme("maximum", a.k.maximum, a, b)


def lesser(a: Value, b: Value) -> Value:
    """The lesser; NaN if either is."""
    return _extreme("minimum", a.k.minimum, a, b)


def rint(x: Value) -> Value:
    """Round half to even."""
    if _can_round(x):
        return _same_type("roundeven", x)
    whole, size = 2.0 ** np.finfo(x.dtype).nmant, absolute(x)
    return with_sign(x.k.select(size < whole, size + whole - whole, size), x)


def floor(x: Value) -> Value:
    if _can_round(x):
        return _same_type("floor", x)
    nearest = rint(x)
    return x.k.select(nearest > x, nearest - 1, nearest)


def rint_small(x: Value) -> Value:
    """`rint` for a float32 under 2**22."""
    return rint(x) if _can_round(x) else x + _SMALL_ROUNDER - _SMALL_ROUNDER


def round_to_int32(x: Value) -> Value:
    """`rint` as an integer, for a float32 under 2**22."""
    k, like = x.k, x.view(int32)
    if x.lanes == 8 and "avx" in k.target.features:
        return k.intrinsic("x86.avx.cvt.ps2dq.256", like, x)
    if x.lanes == 4 and k.target.architecture == "aarch64":
        return k.intrinsic("aarch64.neon.fcvtns", like, x, overloads=(like, x))
    return (x + _SMALL_ROUNDER).view(int32) - int(np.float32(_SMALL_ROUNDER).view(int32))


def narrow(x: Value, dtype: DType) -> Value:
    """An int32 that fits a narrower type, as that type."""
    k = x.k
    if x.lanes != 8 or "avx2" not in k.target.features or dtype not in (int8, uint8, int16):
        return x.astype(dtype)
    low, high = x.shuffle(range(4)), x.shuffle(range(4, 8))
    words = k.intrinsic("x86.sse2.packssdw.128", low.view(int16), low, high)
    if dtype == int16:
        return words
    name = "x86.sse2.packsswb.128" if dtype == int8 else "x86.sse2.packuswb.128"
    return k.intrinsic(name, words.view(dtype), words, words).resized(8)


def saturate(x: Value, dtype: DType) -> Value:
    """Round a float toward zero into an integer type's range, with 0 for NaN."""
    k, limits = x.k, np.iinfo(dtype)
    too_large = x >= float(limits.max + 1)
    inside = k.select(too_large | x.is_nan(), 0, k.maximum(x, float(limits.min)))
    return k.select(too_large, int(limits.max), inside.astype(dtype))


def across(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes, whose number is a power of two, into a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square, by swapping ever smaller blocks across its diagonal."""
    lines, lanes = list(rows), len(rows)
    for block in (lanes >> level for level in range(1, lanes.bit_length())):
        picks = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
        for upper in (n for n in range(lanes) if not n & block):
            a, b = lines[upper], lines[upper + block]
            lines[upper] = a.shuffle(picks, b)
            lines[upper + block] = a.shuffle([pick + block for pick in picks], b)
    return lines


def any_lane(mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    return mask.k.intrinsic("vector.reduce.or", mask[0], mask, overloads=(mask,))


def _can_round(x: Value) -> bool:
    target = x.k.target
    is_arm32 = target.architecture.startswith("arm")  # whose NEON cannot
    return bool(_ROUNDING_FEATURES & target.features) and not is_arm32


def _propagates_nan(x: Value) -> bool:
    return x.dtype.kind == "f" and x.k.target.architecture == "aarch64"


def _extreme(name: str, choose: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    if _propagates_nan(a):
        return _same_type(name, *a.k.unify(a, b))
    a, b = a.k.unify(a, b)
    return a.k.select(b.is_nan(), b, choose(a, b)) if a.dtype.kind == "f" else choose(a, b)
