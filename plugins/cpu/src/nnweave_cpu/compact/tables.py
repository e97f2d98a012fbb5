"""Shrinks the table of a function of int16, which has 65,536 entries, and loses no bit.

An entry is a point on the line between two knots, plus a correction of a few bits.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from nnweave import compose, ops
from nnweave.compiler.rules import FusedGather
from nnweave.ir import Array, Builder, Node, Value, int32, rewrite, uint8

ENTRIES = 1 << 16


class _Fit(NamedTuple):
    shift: int
    """There is a knot for every `1 << shift` entries."""
    knots: Array
    corrections: Array
    """What to add to each entry's point on the line. They are never negative."""

    @property
    def bits(self) -> int:
        """The bits that hold any correction, rounded up to a power of two."""
        return 1 << (max(int(self.corrections.max()).bit_length(), 1) - 1).bit_length()

    @property
    def nbytes(self) -> int:
        return self.knots.nbytes + ENTRIES * self.bits // 8


def _fit(table: Array, shift: int) -> _Fit:
    """In int32, which wraps around here as it does in the generated code."""
    knots = np.append(table[:: 1 << shift], 2 * table[-1:] - table[-2])
    rises = np.diff(knots)[:, None] * np.arange(1 << shift, dtype=int32)
    errors = table - (knots[:-1, None] + (rises >> shift)).ravel()
    return _Fit(shift, knots + errors.min(), (errors - errors.min()).view(np.uint32))


@rewrite(FusedGather)
def compress_table(b: Builder, node: Node) -> Value | None:
    table, index, *_ = node.inputs
    assert isinstance(node.op, FusedGather)
    is_lookup = table.quant and table.shape == (ENTRIES,) and index.dtype == int32
    if table.data is None or node.op.checked or not is_lookup:
        return None
    fits = (_fit(table.data.astype(int32), shift) for shift in range(3, 11))
    useful = [fit for fit in fits if fit.bits <= 8 and fit.nbytes < table.data.nbytes]
    if not useful:
        return None
    fit = min(useful, key=lambda fit: fit.nbytes)
    apply = partial(compose.apply, b)

    def entry(array: Array, place: Value) -> Value:
        return compose.cast(b, b.add(node.op, b.constant(array), place), int32)

    def split(x: Value, low_bits: int) -> tuple[Value, Value]:
        return apply(ops.ShiftRight(), x, low_bits), apply(ops.And(), x, (1 << low_bits) - 1)

    knot, offset = split(index, fit.shift)
    left, right = entry(fit.knots, knot), entry(fit.knots, apply(ops.Add(), knot, 1))
    rise, _ = split(apply(ops.Mul(), apply(ops.Sub(), right, left), offset), fit.shift)
    fields = fit.corrections.reshape(-1, 8 // fit.bits) << np.arange(0, 8, fit.bits)
    byte, bit = split(apply(ops.Mul(), index, fit.bits), 3)
    shifted = apply(ops.ShiftRight(), entry(fields.sum(1).astype(uint8), byte), bit)
    _, correction = split(shifted, fit.bits)
    stored = apply(ops.Add(), apply(ops.Add(), left, rise), correction)
    return b.add(ops.Reinterpret(table.dtype, table.quant), compose.cast(b, stored, table.dtype))
