"""Operators that make, move, select or reduce the elements of tensors."""

import math

import numpy as np

from nnweave import ops
from nnweave.composites import LogSoftmax
from nnweave.ir import Dim, Expr, Operator, TensorType, bounds, if_negative, int64
from nnweave_onnx.write.elementwise import number
from nnweave_onnx.write.graph import GraphWriter, Input, Operand, Rule
from nnweave_onnx.write.legalize import LayerNorm

_FAR = 2**62
"""Past either end of any axis."""


def reshape(g: GraphWriter, op: ops.Reshape, y: TensorType, x: Operand) -> str:
    """With 0 and -1 for dynamic dimensions if they do, as a constant shape lets runtimes fuse."""
    if all(bounds(dim)[0] > 0 for dim in y.shape):
        dims = [
            0 if isinstance(dim, Expr) and x.shape[axis : axis + 1] == (dim,) else dim
            for axis, dim in enumerate(y.shape)
        ]
        if sum(isinstance(dim, Expr) for dim in dims) < 2:
            return g.add("Reshape", x, g.ints([-1 if isinstance(d, Expr) else d for d in dims]))
    return g.add("Reshape", x, g.ints(y.shape), allowzero=1)


def slice_(g: GraphWriter, op: ops.Slice, y: TensorType, x: Operand) -> Input:
    spans: list[tuple[Dim, ...]] = []
    for axis, (start, size, step) in enumerate(zip(op.starts, op.sizes, op.steps, strict=True)):
        end = start + size * step
        if size == 0:
            spans.append((0, 0, axis, 1))
        elif step < 0:
            spans.append((start, if_negative(end, -_FAR, end), axis, step))
        elif (size, step) != (x.shape[axis], 1):
            spans.append((start, _FAR if end == x.shape[axis] else end, axis, step))
    return g.add("Slice", x, *map(g.ints, zip(*spans, strict=True))) if spans else x


def padded(
    g: GraphWriter,
    x: Input,
    pads: tuple[tuple[Dim, Dim], ...],
    fill: Input = "",
    mode: str | None = None,
) -> str:
    return g.add(
        "Pad", x, g.ints([pair[side] for side in (0, 1) for pair in pads]), fill, mode=mode
    )


def scatter(
    g: GraphWriter,
    op: ops.ScatterND | ops.ScatterElements,
    y: TensorType,
    x: Operand,
    indices: Operand,
    updates: Operand,
) -> str:
    reduction = None if op.combine == "replace" else op.combine
    axis = getattr(op, "axis", None)
    return g.add(op.kind, x, g.cast(indices, int64), updates, axis=axis, reduction=reduction)


def non_zero(g: GraphWriter, op: Operator, y: TensorType, x: Operand) -> str:
    rows = g.add(
        "Transpose", g.add("NonZero", x if x.shape else g.add("Unsqueeze", x, g.ints([0])))
    )
    return rows if x.shape else g.add("Slice", rows, *(g.ints([n]) for n in (0, 0, 1)))


def reduce(g: GraphWriter, op: ops.Reduce, y: TensorType, x: Operand) -> Input:
    operand: Input = x
    if isinstance(op, ops.ReduceMean) and (op.axes, y.rank) == ((2, 3), 4):
        return g.add("GlobalAveragePool", x)  # which has an integer kernel
    if isinstance(op, ops.ReduceExtreme) and op.skip_nan and y.dtype.kind == "f":
        neutral = -math.inf if isinstance(op, ops.ReduceMax) else math.inf
        operand = g.add("Where", g.add("IsNaN", x), number(neutral, x), x)
    return g.add(op.kind, operand, g.ints(op.axes)) if op.axes else operand


def arg_extreme(g: GraphWriter, op: ops.ArgExtreme, y: TensorType, x: Operand) -> str:
    return g.add(op.kind, x, axis=op.axis, select_last_index=int(op.last))


def top_k(g: GraphWriter, op: ops.TopK, ys: object, x: Operand) -> list[str]:
    return g.add_all("TopK", [x, g.ints([op.k])], 2, axis=op.axis, largest=int(op.largest))


def cum_sum(g: GraphWriter, op: ops.CumSum, y: TensorType, x: Operand) -> str:
    flags = {"exclusive": int(op.exclusive), "reverse": int(op.reverse)}
    return g.add("CumSum", x, g.scalar(op.axis), **flags)


def softmax(g: GraphWriter, op: ops.Softmax, y: TensorType, x: Operand) -> str:
    return g.add(
        "Softmax", x if op.beta == 1 else g.add("Mul", x, number(op.beta, x)), axis=op.axis
    )


def dim_values(g: GraphWriter, op: ops.DimValues, y: TensorType) -> Input:
    values = Operand(g.name(g.ints(op.values)), TensorType(int64, (len(op.values),)))
    if y.rank != 1:
        values = Operand(g.add("Reshape", values, g.ints(op.shape)), TensorType(int64, op.shape))
    return g.cast(values, y.dtype)


def read_dims(g: GraphWriter, op: ops.ReadDims, ys: object, x: Operand) -> list[str]:
    sizes = g.add("Reshape", g.cast(x, int64), g.ints([-1]))
    for position, symbol in enumerate(op.targets):
        g.bind(symbol, g.add("Gather", sizes, g.ints([position])))
    return []


def iota(g: GraphWriter, op: ops.Iota, y: TensorType) -> Input:
    counts = g.add("Range", *map(g.scalar, (0, op.count, 1)))
    return g.cast(Operand(counts, TensorType(int64, y.shape)), y.dtype)


def random(g: GraphWriter, op: ops.Random, y: TensorType) -> str:
    seed = None if op.seed is None else float(op.seed)
    like = g.add("ConstantOfShape", g.ints(op.shape))
    return g.add(f"Random{op.distribution.title()}Like", like, seed=seed)


RULES: dict[type[Operator], Rule] = {
    **dict.fromkeys((ops.ArgMax, ops.ArgMin), arg_extreme),
    **dict.fromkeys((ops.ReduceSum, ops.ReduceMean, ops.ReduceProd), reduce),
    **dict.fromkeys((ops.ReduceMax, ops.ReduceMin), reduce),
    **dict.fromkeys((ops.ScatterElements, ops.ScatterND), scatter),
    **dict.fromkeys(
        (ops.Concat, ops.Gather, ops.GatherElements, LogSoftmax),
        lambda g, op, y, *inputs: g.add(op.kind, *inputs, axis=op.axis),
    ),
    LayerNorm: lambda g, op, y, *xs: g.add("LayerNormalization", *xs, epsilon=float(op.epsilon)),
    ops.Broadcast: lambda g, op, y, x: g.add("Expand", x, g.ints(op.shape)),
    ops.CumSum: cum_sum,
    ops.DimValues: dim_values,
    ops.Fft: lambda g, op, y, x: g.add("DFT", x, "", np.array(op.axis), inverse=int(op.inverse)),
    ops.GatherND: lambda g, op, y, x, indices: g.add(
        "GatherND", x, g.cast(indices, int64), batch_dims=op.batch_axes
    ),
    ops.Iota: iota,
    ops.NonMaxSuppression: lambda g, op, y, *inputs: g.add(op.kind, *inputs),
    ops.NonZero: non_zero,
    ops.Pad: lambda g, op, y, x: padded(g, x, op.pads, number(op.value, x), op.mode),
    ops.Random: random,
    ops.ReadDims: read_dims,
    ops.Reshape: reshape,
    ops.Slice: slice_,
    ops.Softmax: softmax,
    ops.TopK: top_k,
    ops.Transpose: lambda g, op, y, x: g.add("Transpose", x, perm=op.perm),
}
