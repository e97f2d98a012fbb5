"""Rules for gathers and scatters."""

from collections.abc import Sequence

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Dim, Operator, TensorType, Value, int32, product
from nnweave_tflite.write.lowering import Lowering, Rule, numbers

_SEGMENT_FUNCTIONS = {
    "add": ("SUM", ops.Add()),
    "mul": ("PROD", ops.Mul()),
    "min": ("MIN", ops.Minimum()),
    "max": ("MAX", ops.Maximum()),
}


def _from_start(w: Lowering, indices: Value, sizes: Sequence[Dim]) -> Value:
    """The format's indices cannot count from the end. `sizes` run along their last axis."""
    if indices.data is not None and not (indices.data < 0).any():
        return indices
    lengths = np.squeeze(np.array(numbers(sizes), indices.dtype))
    if indices.data is not None:
        return w.constant(np.where(indices.data < 0, indices.data + lengths, indices.data))
    # TFLite Micro cannot select integers.
    shifts = w.add(ops.Mul(), w.add(ops.Clip(-1, 0), indices), w.constant(-lengths))
    return w.add(ops.Add(), indices, shifts)


def gather(w: Lowering, op: ops.Gather, y: TensorType, x: Value, indices: Value) -> Value:
    indices = _from_start(w, indices, [x.shape[op.axis]])
    version = 5 if op.batch_axes else 1
    return w.native(
        "GATHER", y, x, indices, version=version, axis=op.axis, batch_dims=op.batch_axes
    )


def _coordinates(w: Lowering, shape: Sequence[Dim], axis: int, like: Value) -> Value:
    """Each position's index along `axis`, on a new last axis."""
    counts = numbers(shape)
    ramp = np.arange(counts[axis], dtype=like.dtype).reshape(-1, *[1] * (len(shape) - axis))
    return compose.expand(w, w.constant(ramp), (*counts, 1))


def gather_nd(w: Lowering, op: ops.GatherND, y: TensorType, x: Value, indices: Value) -> Value:
    (depth,) = numbers(indices.shape[-1:])
    indices = _from_start(w, indices, x.shape[op.batch_axes :][:depth])
    batch = [_coordinates(w, indices.shape[:-1], axis, indices) for axis in range(op.batch_axes)]
    return w.native("GATHER_ND", y, x, compose.concat(w, [*batch, indices], -1))


def _element_indices(w: Lowering, indices: Value, along: int) -> Value:
    columns = [_coordinates(w, indices.shape, axis, indices) for axis in range(indices.rank)]
    columns[along] = compose.unsqueeze(w, indices, [-1])
    return compose.concat(w, columns, -1)


def gather_elements(
    w: Lowering, op: ops.GatherElements, y: TensorType, x: Value, indices: Value
) -> Value:
    return w.add(ops.GatherND(), x, _element_indices(w, indices, op.axis))


def scatter_nd(
    w: Lowering, op: ops.ScatterND, y: TensorType, x: Value, indices: Value, updates: Value
) -> Value:
    """The format's scatter only adds, so each slice of `x` is taken as a segment of the updates."""
    (depth,) = numbers(indices.shape[-1:])
    sizes = numbers(x.shape[:depth])
    count, slices, width = numbers(
        [product(indices.shape[:-1]), product(sizes), product(x.shape[depth:])]
    )
    if not count * slices * width:
        return x
    strides = w.ints([product(sizes[axis + 1 :]) for axis in range(depth)])
    offsets = w.add(ops.Mul(), compose.cast(w, _from_start(w, indices, sizes), int32), strides)
    ids = compose.reshape(w, compose.reduce(w, ops.ReduceSum, offsets, [-1]), [count])
    x, updates = (compose.reshape(w, value, (-1, width)) for value in (x, updates))

    def by_segment(name: str, rows: Value) -> Value:
        result = rows.type.with_shape((slices, *rows.shape[1:]))
        return w.native(f"UNSORTED_SEGMENT_{name}", result, rows, ids, w.ints([slices]))

    if op.combine != "replace":
        name, combine = _SEGMENT_FUNCTIONS[op.combine]
        return compose.reshape(w, w.add(combine, x, by_segment(name, updates)), y.shape)
    last = by_segment("MAX", w.add(ops.Iota(count, int32)))
    picked = w.native("GATHER", x.type, updates, w.add(ops.Clip(0), last))
    untouched = compose.unsqueeze(w, compose.apply(w, ops.Less(), last, 0), [1])
    return compose.reshape(w, w.add(ops.Where(), untouched, x, picked), y.shape)


def scatter_elements(
    w: Lowering, op: ops.ScatterElements, y: TensorType, x: Value, indices: Value, updates: Value
) -> Value:
    return w.add(ops.ScatterND(op.combine), x, _element_indices(w, indices, op.axis), updates)


RULES: dict[type[Operator], Rule] = {
    ops.Gather: gather,
    ops.GatherElements: gather_elements,
    ops.GatherND: gather_nd,
    ops.ScatterElements: scatter_elements,
    ops.ScatterND: scatter_nd,
}
