"""Computations that formats have as operators, and the IR as a few."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnweave import ops
from nnweave.compose.shapes import (
    as_dim,
    axis_index,
    axis_indices,
    expand,
    reshape_to,
    squeeze,
    transpose,
    unsqueeze,
    with_rank,
)
from nnweave.ir import Builder, Dim, Operator, Quantization, Value, require
from nnweave.ir.dims import product
from nnweave.ir.types import int32, int64
from nnweave.ops.linear import accumulator_dtype


def scalar(b: Builder, number: float, like: Value) -> Value:
    """A constant with the element type of `like`."""
    with np.errstate(all="ignore"):
        return b.constant(np.array(number).astype(like.dtype))


def full(
    b: Builder,
    shape: Iterable[Dim],
    number: float,
    dtype: DTypeLike,
    quant: Quantization | None = None,
) -> Value:
    return expand(b, b.constant(number, dtype, quant), shape)


def apply(b: Builder, op: Operator, *operands: Value | float) -> Value:
    """Add an operator. Python's numbers take the element type of the last tensor."""
    like = [operand for operand in operands if isinstance(operand, Value)][-1]
    return b.add(op, *(x if isinstance(x, Value) else scalar(b, x, like) for x in operands))


def cast(b: Builder, x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else b.add(ops.Cast(np.dtype(dtype)), x)


def log1p(b: Builder, x: Value) -> Value:
    """Kahan's form: dividing by the rounded `u - 1` cancels the error of rounding `u`."""
    u = apply(b, ops.Add(), x, 1)
    plain = b.add(ops.Log(), u)
    ratio = b.add(ops.Div(), x, apply(b, ops.Sub(), u, 1))
    corrected = b.add(ops.Where(), apply(b, ops.Equal(), u, 1), x, b.add(ops.Mul(), plain, ratio))
    return b.add(ops.Where(), apply(b, ops.Less(), b.add(ops.Abs(), x), 1), corrected, plain)


def reduce(
    b: Builder,
    kind: Callable[..., ops.Reduce],
    x: Value,
    axes: Iterable[int] | None,
    keepdims: bool = True,
    **attributes: Any,
) -> Value:
    """Reduce over some axes, or over all if `axes` is `None`."""
    chosen = tuple(range(x.rank) if axes is None else sorted(axis_indices(axes, x.rank)))
    reduced = b.add(kind(chosen, **attributes), x)
    return reduced if keepdims else squeeze(b, reduced, chosen)


def matmul(b: Builder, left: Value, right: Value, **attributes: Any) -> Value:
    """`left @ right` by NumPy's rules for vectors and unequal ranks."""
    require(left.rank and right.rank, f"cannot multiply {left} by {right} as matrices")
    dropped = [axis for axis, operand in ((-2, left), (-1, right)) if operand.rank == 1]
    if right.rank == 1:
        right = unsqueeze(b, right, [1])
    rank = max(left.rank, right.rank)
    result = b.add(ops.MatMul(**attributes), with_rank(b, left, rank), with_rank(b, right, rank))
    return squeeze(b, result, dropped)


def bias_or_zeros(b: Builder, x: Value, w: Value, bias: Value | None) -> Value:
    return bias or full(b, w.shape[:1], 0, accumulator_dtype(x.type))


def fully_connected(
    b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    return b.add(ops.FullyConnected(**attributes), x, w, bias_or_zeros(b, x, w, bias))


def normalize(
    b: Builder, x: Value, axes: Iterable[int], epsilon: float, centre: bool = True
) -> Value:
    """`Normalize` over any axes taken together."""
    inner = sorted(axis_indices(axes, x.rank))
    outer = [axis for axis in range(x.rank) if axis not in inner]
    moved = transpose(b, x, outer + inner)
    lines = (*moved.shape[: len(outer)], product(moved.shape[len(outer) :]))
    result = b.add(ops.Normalize(epsilon, centre), reshape_to(b, moved, lines))
    return transpose(b, reshape_to(b, result, moved.shape), np.argsort(outer + inner))


def one_hot(b: Builder, indices: Value, depth: Dim, on: Value, off: Value, axis: int = -1) -> Value:
    """An index that is negative or too great gives `off` throughout."""
    axis, depth = axis_index(axis, indices.rank + 1), as_dim(depth)
    indices = indices if indices.dtype == int32 else cast(b, indices, int64)
    places = b.add(ops.Iota(depth, indices.dtype))
    places = reshape_to(b, places, (depth, *[1] * (indices.rank - axis)))
    return b.add(ops.Where(), b.add(ops.Equal(), unsqueeze(b, indices, [axis]), places), on, off)
