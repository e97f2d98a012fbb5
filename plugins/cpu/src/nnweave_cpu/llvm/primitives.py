"""The dot products of each instruction set, and hints for LLVM and the caches."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from nnweave.compiler.dsl import Pointer, Register, numeric
from nnweave.ir import int8, int16, int32, int64, uint8
from nnweave_cpu.llvm.function import LlvmFunction, function_of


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


def dot(sums: Register, a: Register, w: Register, may_saturate: bool) -> Register:
    """Add to each lane the products of its share of the lanes of `a` and `w`."""
    k = function_of(sums)
    group, width = a.lanes // sums.lanes, a.lanes * a.dtype.itemsize
    if group == 1:
        return numeric.muladd(a.astype(sums.dtype), w.astype(sums.dtype), sums)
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
            return sums + k.intrinsic(pairs.of_words, sums, pair_sums(a, w), ones)
    products = a.astype(int32) * w.astype(int32)
    parts = (products.shuffle(range(first, a.lanes, group)) for first in range(group))
    return reduce(Register.__add__, parts, sums)


def pair_sums(a: Register, w: Register) -> Register:
    """The products of uint8s with int8s, added in pairs. Each sum must fit its int16."""
    k, pairs = function_of(a), _PAIR_SUMS.get(a.lanes)
    if pairs and pairs.of_bytes and pairs.features <= k.target.features:
        return k.intrinsic(pairs.of_bytes, k.constant(0, int16, a.lanes // 2), a, w)
    products = a.astype(int16) * w.astype(int16)
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def matrix_dot(sums: Register, a: Register, w: Register) -> Register:
    """Add to a 2 x 2 matrix the products of two rows of eight int8s with two such columns."""
    k = function_of(sums)
    if "i8mm" in k.target.features:
        return k.intrinsic("aarch64.neon.smmla.v4i32.v16i8", sums, sums, a, w)
    rows = a.view(int64).shuffle([0, 0, 1, 1]).view(int8)
    columns = w.view(int64).shuffle([0, 1, 0, 1]).view(int8)
    return dot(sums, rows, columns, may_saturate=False)


def compress(x: Register, mask: Register) -> Register:
    """The int32 lanes that `mask` picks, moved to the front. The rest are unspecified."""
    k = function_of(x)
    if "avx512vl" in k.target.features:
        return k.intrinsic(f"experimental.vector.compress.v{x.lanes}i32", x, x, mask, x.like(0))
    slots, place = k.stack_array(int32, x.lanes), k.constant(0)
    for lane in range(x.lanes):
        slots[place] = x[lane]
        place += mask[lane].astype(int64)
    return slots.load(x.lanes)


def in_order(x: Register, *factors: Register) -> Register:
    """Keep `x` in a register, and its computation where it was written.

    Left alone, LLVM reorders and reassociates a tile that fills the registers until it spills.
    Only out-of-order x86 cores can do without its scheduling. Naming the `factors` of a sum keeps
    LLVM from moving it to the register of one of them.
    """
    k, width = function_of(x), x.lanes * x.dtype.itemsize
    needed = {16: set(), 32: {"avx2"}, 64: {"avx512bw"}}.get(width)
    if k.target.architecture != "x86_64" or needed is None or not needed <= k.target.features:
        return x
    return k.opaque(x, "v", *factors)


def vacate_registers(k: LlvmFunction) -> None:
    """Before a tile that needs nearly all of AVX2's 16.

    LLVM may otherwise keep an epilogue's constant in one, and spill the tile's operands instead.
    """
    if "avx2" in k.target.features and "avx512f" not in k.target.features:
        k.clobber(f"xmm{number}" for number in range(16))


def prefetch(line: Pointer, level: int = 2) -> None:
    """Start bringing this line into the cache of that level. Any address is safe."""
    k = function_of(line)
    read, keep, data = (k.constant(flag, int32) for flag in (0, 4 - level, 1))
    k.intrinsic("prefetch.p0", None, line, read, keep, data)
