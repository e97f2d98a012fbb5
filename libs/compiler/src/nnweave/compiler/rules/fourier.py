"""Rewrites Fourier transforms to products with small matrices, which run at a backend's peak."""

import math

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, Node, Value, float32, product, rewrite

MAX_DIRECT = 64
"""A longer transform is cheaper in stages."""
BEST_RADIX = 32
MAX_RADIX = 256
"""A length with a greater prime factor becomes a convolution."""


def fourier_objection(node: Node) -> str | None:
    (x,), op = node.inputs, node.op_as(ops.Fft)
    if not isinstance(x.shape[op.axis], int):
        return "has no kernel for a Fourier transform of dynamic length"
    return None if x.dtype == float32 else f"needs float32, got {x.dtype}"


@rewrite(ops.Fft)
def transform_by_products(b: Builder, node: Node) -> Value:
    (x,), op = node.inputs, node.op_as(ops.Fft)
    length = x.shape[op.axis]
    assert isinstance(length, int)
    if x.op == ops.Pad(((0, 0),) * (x.rank - 1) + ((0, 1),)):
        (x,) = x.operands  # a real signal, which halves the first stage
    planar = compose.move_axis(b, x, op.axis, -1)
    *others, parts, _ = planar.shape
    signals = compose.reshape_to(b, planar, (product(others), parts, length))
    sign, scale = (1, 1 / length) if op.inverse else (-1, 1)
    spectra = (_in_stages if _radices(length) else _by_chirps)(b, signals, length, sign, scale)
    return compose.move_axis(b, compose.reshape_to(b, spectra, (*others, length, 2)), -2, op.axis)


def _radices(length: int) -> list[int] | None:
    """Factors of a length. An even one ends evenly, so a real signal's middle bin stays real."""
    if length <= MAX_DIRECT:
        return [length]
    step = 1 if length % 2 else 2
    divisors = [n for n in range(2, min(length, MAX_RADIX + 1)) if length % (n * step) == 0]
    small = [n for n in divisors if n <= min(math.isqrt(length), BEST_RADIX)]
    if not small and length <= MAX_RADIX:
        return [length]
    if not divisors:
        return None
    radix = max(small, default=divisors[0])
    rest = _radices(length // radix)
    return rest and [radix, *rest]


def _roots(steps: Array, length: int, sign: int) -> Array:
    """`exp(sign * 2j * pi * steps / length)`, exact at quarter turns."""
    roots: Array = np.exp(sign * 2j * np.pi * (steps % length) / length)
    return np.asarray(np.where(4 * steps % length == 0, roots.round(), roots))


def _table(rows: int, columns: int, length: int, sign: int) -> Array:
    return _roots(np.outer(np.arange(rows), np.arange(columns)), length, sign)


def _matrix(radix: int, parts: int, sign: int) -> Array:
    """One transform in real numbers, from `[parts, radix]` to `[radix, 2]`."""
    w = _table(radix, radix, radix, sign)
    by_part = [np.stack([w.real, w.imag], -1), np.stack([-w.imag, w.real], -1)]
    return np.concatenate(by_part[:parts]).reshape(-1, 2 * radix)


def _times(b: Builder, x: Value, factors: Array) -> Value:
    """The complex product with `factors[..., n]`, for an `x` of `[..., parts, n]`."""

    def term(part: int, by: Array) -> Value:
        pairs = b.constant(np.stack([by.real, by.imag], -2), float32)
        return b.add(ops.Mul(), compose.narrow(b, x, x.rank - 2, part, 1), pairs)

    first = term(0, factors)
    return b.add(ops.Add(), first, term(1, 1j * factors)) if _parts(x) == 2 else first


def _in_stages(b: Builder, x: Value, length: int, sign: int, scale: float = 1) -> Value:
    """Cooley and Tukey's algorithm, from `[signals, parts, length]` to `[signals, length, 2]`."""
    signals, radices, rest = x.shape[0], _radices(length), length
    assert radices
    for radix in radices[:-1]:
        rows, parts, rest = x.shape[0], _parts(x), rest // radix
        columns = compose.reshape_to(b, x, (rows, parts * radix, rest))
        x = compose.matmul(b, b.constant(_matrix(radix, parts, sign).T, float32), columns)
        x = compose.reshape_to(b, x, (rows, radix, 2, rest))
        x = _times(b, x, _table(radix, rest, radix * rest, sign))
        x = compose.reshape_to(b, x, (rows * radix, 2, rest))
    matrix = b.constant(_matrix(rest, _parts(x), sign) * scale, float32)
    x = compose.matmul(b, compose.reshape_to(b, x, (x.shape[0], _parts(x) * rest)), matrix)
    digits = compose.reshape_to(b, x, (signals, *radices, 2))
    ordered = compose.transpose(b, digits, (0, *range(len(radices), 0, -1), len(radices) + 1))
    return compose.reshape_to(b, ordered, (signals, length, 2))


def _by_chirps(b: Builder, x: Value, length: int, sign: int, scale: float) -> Value:
    """Bluestein's algorithm: a circular convolution whose length is a power of two."""
    size, is_real = 1 << (2 * length - 2).bit_length(), _parts(x) == 1
    chirp = _roots(np.arange(length, dtype=np.int64) ** 2, 2 * length, sign)
    taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    x = compose.pad(b, _times(b, x, chirp), ((0, 0), (0, 0), (0, size - length)))
    x = _times(b, compose.move_axis(b, _in_stages(b, x, size, -1), 1, 2), np.fft.fft(taps) / size)
    x = compose.narrow(b, compose.move_axis(b, _in_stages(b, x, size, 1), 1, 2), 2, 0, length)
    x = _times(b, x, chirp * scale)
    if is_real:  # the first and middle bins are too, and noise there would flip their phases
        is_kept = np.stack([np.ones(length, bool), 2 * np.arange(length) % length != 0])
        x = b.add(ops.Where(), b.constant(is_kept), x, b.constant(0, float32))
    return compose.move_axis(b, x, 1, 2)


def _parts(x: Value) -> int:
    return 2 if x.shape[-2] == 2 else 1
