"""Gathers, scatters and segments."""

import numpy as np

from nnweave import compose, ops
from nnweave.composites import DequantizeBlocks, Widen
from nnweave.ir import (
    Array,
    Dim,
    TensorType,
    Value,
    bool_,
    float32,
    fresh_symbol,
    int32,
    int64,
    require,
    require_at_least,
    static,
)
from nnweave.ops import Combine
from nnweave_tflite.read.call import OperatorCall, Reader, fixed, require_rank
from nnweave_tflite.read.operators.products import signed_weights


def gather(call: OperatorCall, x: Value, indices: Value) -> Value:
    batch_axes = call["batch_dims"]
    if batch_axes < 0:
        batch_axes += indices.rank
    axis = compose.axis_index(call["axis"], call.rank(x))
    if x.quant and x.quant.axis is not None:  # the output declares the scales that remain
        x = call.stored(x)
    return call.apply(ops.Gather(axis, batch_axes), x, call.indices(indices))


def gather_nd(call: OperatorCall, x: Value, indices: Value) -> Value:
    return call.apply(ops.GatherND(), x, call.indices(indices))


def embedding_lookup(call: OperatorCall, ids: Value, table: Value) -> Value:
    """Only the rows that are picked are dequantized."""
    b = call.b
    ids = call.indices(ids)
    if not table.quant or call.output.dtype != float32:
        return b.add(ops.Gather(0), table, ids)
    table = signed_weights(call, ids, table)
    assert table.quant
    if isinstance(table.op, Widen) and table.quant.axis in (None, 0):  # it can stay packed
        op = DequantizeBlocks(table.shape, 1, table.type.static_shape[1])
        parts = (np.broadcast_to(part, static(op.blocks)) for part in table.quant.arrays(2))
        return b.add(ops.Gather(0), b.add(op, *table.operands, *map(b.constant, parts)), ids)
    if table.quant.axis is None:
        return call.real(b.add(ops.Gather(0), table, ids))
    scales, zeros = (b.constant(part, float32) for part in table.quant.arrays(table.rank))
    if table.quant.axis == 0:
        scales, zeros = (b.add(ops.Gather(0), part, ids) for part in (scales, zeros))
    picked = compose.cast(b, b.add(ops.Gather(0), call.stored(table), ids), float32)
    return b.add(ops.Mul(), b.add(ops.Sub(), picked, zeros), scales)


def embedding_lookup_sparse(
    call: OperatorCall, ids: Value, indices: Value, shape: Value, weights: Value, table: Value
) -> Value:
    b = call.b
    require_rank(indices, 2, "the indices")
    require_rank(weights, 1, "the weights")
    bags = call.shape(shape)[:-1]
    places = compose.narrow(b, call.indices(indices), 1, 0, len(bags))
    picked = b.add(ops.Gather(0), table, call.indices(ids))
    weights = compose.along(b, weights, 0, picked.rank)

    def total(rows: Value) -> Value:
        zeros = compose.full(b, (*bags, *rows.shape[1:]), 0, rows.dtype)
        return b.add(ops.ScatterND("add"), zeros, places, rows)

    sums = total(b.add(ops.Mul(), picked, weights))
    if call["combiner"] == "SUM":
        return sums
    if call["combiner"] == "MEAN":
        divisor = total(weights)
    else:
        divisor = b.add(ops.Sqrt(), total(b.add(ops.Mul(), weights, weights)))
    empty = call.apply(ops.Equal(), divisor, 0)
    return b.add(ops.Where(), empty, sums, b.add(ops.Div(), sums, divisor))


def scatter_nd(call: OperatorCall, indices: Value, updates: Value, shape: Value) -> Value:
    b, dtype = call.b, updates.dtype
    updates = compose.cast(b, call.stored(updates), int32 if dtype == bool_ else dtype)
    zeros = compose.full(b, call.shape(shape), 0, updates.dtype)
    sums = b.add(ops.ScatterND("add"), zeros, call.indices(indices), updates)
    return compose.cast(b, sums, dtype)


def sparse_to_dense(
    call: OperatorCall, indices: Value, shape: Value, values: Value, fill: Value
) -> Value:
    b = call.b
    if indices.rank < 2:
        indices = b.add(ops.Reshape((indices.type.size, 1)), indices)
    dense = b.add(ops.Broadcast(call.shape(shape)), compose.reshape(b, call.stored(fill), ()))
    values = b.add(ops.Broadcast(indices.shape[:1]), call.stored(values))
    return b.add(ops.ScatterND(), dense, call.indices(indices), values)


def _segments(call: OperatorCall, x: Value, ids: Value, count: Dim, combine: Combine) -> Value:
    """Rows with a negative id go to an extra first segment, which is dropped."""
    b = call.b
    require(x.dtype.kind in "fiu", f"the data must be numbers, but is {x}")
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    start = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combine]
    initial = compose.full(b, (count + 1, *x.shape[ids.rank :]), start, x.dtype)
    ids = call.apply(ops.Maximum(), compose.cast(b, call.indices(ids), int64), -1)
    places = compose.unsqueeze(b, call.apply(ops.Add(), ids, 1), [-1])
    return compose.narrow(b, b.add(ops.ScatterND(combine), initial, places, x), 0, 1, count)


def segment_sum(call: OperatorCall, x: Value, ids: Value) -> Value:
    require_rank(ids, 1, "the segment ids")
    last = compose.reduce(call.b, ops.ReduceMax, ids, [0])
    (highest,) = call.b.dims(call.apply(ops.Maximum(), last, -1))
    return _segments(call, x, ids, highest + 1, "add")


def unsorted_segments(combine: Combine) -> Reader:
    def read(call: OperatorCall, x: Value, ids: Value, count: Value) -> Value:
        (segments,) = call.dims(count, 1, "the number of segments")
        return _segments(call, x, ids, segments, combine)

    return read


def dynamic_update_slice(call: OperatorCall, x: Value, update: Value, start: Value) -> Value:
    """A scatter, so that a moving start, as in a key-value cache, needs no new plan."""
    b = call.b
    require(update.rank == x.rank, f"{update} cannot update {x}")
    require(start.shape == (x.rank,), f"the start must be {x.rank} numbers, but is {start}")
    room = tuple(whole - part for whole, part in zip(x.shape, update.shape, strict=True))
    for spare in room:
        require_at_least(spare, 0, "the room around the update")
    depth = max((axis + 1 for axis, spare in enumerate(room) if spare != 0), default=0)
    if not depth:
        return update
    start = call.apply(ops.Maximum(), call.indices(start), 0)
    start = b.add(ops.Minimum(), start, b.from_dims(room, start.dtype))
    grid = update.shape[:depth]
    ramps = [
        b.add(ops.Broadcast(grid), compose.indices_along(b, grid, axis, int32))
        for axis in range(depth)
    ]
    corner = compose.cast(b, compose.narrow(b, start, 0, 0, depth), int32)
    places = b.add(ops.Add(), compose.stack(b, ramps, -1), corner)
    return b.add(ops.ScatterND(), call.stored(x), places, call.stored(update))


def reverse_sequence(call: OperatorCall, x: Value, lengths: Value) -> Value:
    require_rank(lengths, 1, "the lengths")
    lengths = compose.cast(call.b, lengths, int32)
    return compose.reverse_sequence(call.b, x, lengths, call["seq_dim"], call["batch_dim"])


def _with_diagonal(
    call: OperatorCall, diagonal: Value, rest: Value, height: Dim, width: Dim
) -> Value:
    rows, columns = (compose.indices_along(call.b, (height, width), axis, int32) for axis in (0, 1))
    on_diagonal = call.apply(ops.Equal(), rows, columns)
    tall = fixed(height - width) >= 0
    spread = compose.unsqueeze(call.b, call.stored(diagonal), [-2 if tall else -1])
    return call.apply(ops.Where(), on_diagonal, spread, call.stored(rest))


def matrix_diag(call: OperatorCall, diagonal: Value) -> Value:
    require(diagonal.rank, "the diagonal must not be a scalar")
    size = diagonal.shape[-1]
    return _with_diagonal(call, diagonal, call.b.constant(0, diagonal.dtype), size, size)


def matrix_set_diag(call: OperatorCall, x: Value, diagonal: Value) -> Value:
    require(diagonal.rank == x.rank - 1 > 0, f"{diagonal} cannot be the diagonal of {x}")
    return _with_diagonal(call, diagonal, x, x.shape[-2], x.shape[-1])


def where(call: OperatorCall, x: Value) -> Value:
    return call.apply(ops.NonZero(fresh_symbol()), compose.cast(call.b, call.stored(x), bool_))


def _unique(x: Array) -> tuple[Array, Array]:
    """The distinct elements in order of first appearance, and each element's place among them."""
    _, first, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(first)
    return x[first[order]], np.argsort(order)[inverse].astype(int64)


def unique(call: OperatorCall, x: Value) -> list[Value]:
    require_rank(x, 1, "the input")
    require(len(call.operation.outputs) == 2, "it must have two outputs")
    count = fresh_symbol()
    results = x.type.with_shape([count]), TensorType(int64, x.shape)
    op = ops.Custom("UNIQUE", _unique, results=results, free=(count,))
    values, places = call.b.add_all(op, x)
    return [values, compose.cast(call.b, places, call.operation.outputs[1].dtype)]


READERS: dict[str, Reader] = {
    "DYNAMIC_UPDATE_SLICE": dynamic_update_slice,
    "EMBEDDING_LOOKUP": embedding_lookup,
    "EMBEDDING_LOOKUP_SPARSE": embedding_lookup_sparse,
    "GATHER": gather,
    "GATHER_ND": gather_nd,
    "MATRIX_DIAG": matrix_diag,
    "MATRIX_SET_DIAG": matrix_set_diag,
    "REVERSE_SEQUENCE": reverse_sequence,
    "SCATTER_ND": scatter_nd,
    "SEGMENT_SUM": segment_sum,
    "SPARSE_TO_DENSE": sparse_to_dense,
    "UNIQUE": unique,
    "UNSORTED_SEGMENT_MAX": unsorted_segments("max"),
    "UNSORTED_SEGMENT_MIN": unsorted_segments("min"),
    "UNSORTED_SEGMENT_PROD": unsorted_segments("mul"),
    "UNSORTED_SEGMENT_SUM": unsorted_segments("add"),
    "WHERE": where,
}
