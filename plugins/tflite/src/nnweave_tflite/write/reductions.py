"""Rules for operators that work along axes."""

from dataclasses import replace

from nnweave import compose, ops
from nnweave.ir import Operator, TensorType, Value, bool_, int32
from nnweave_tflite import rows
from nnweave_tflite.write.elementwise import through_fixed_output
from nnweave_tflite.write.lowering import Lowering, Rule, demand, numbers


def reduce(w: Lowering, op: ops.Reduce, y: TensorType, x: Value) -> Value:
    name = rows.name_in(rows.BOOLEAN_REDUCTIONS if x.dtype == bool_ else rows.REDUCTIONS, op)
    return w.native(name, y, x, w.ints(op.axes), keep_dims=True)


def position(w: Lowering, op: ops.ArgExtreme, y: TensorType, x: Value) -> Value:
    if op.last:
        (size,) = numbers([x.shape[op.axis]])
        from_end = w.add(replace(op, last=False), compose.flip(w, x, [op.axis]))
        return compose.apply(w, ops.Sub(), size - 1, from_end)
    dropped = y.with_shape(y.shape[: op.axis] + y.shape[op.axis + 1 :])
    name = rows.name_in(rows.POSITIONS, op)
    return w.reshaped(w.native(name, dropped, x, w.ints([op.axis]), output_type="INT64"), y)


def position_beside_integers(w: Lowering, op: ops.ArgMax, y: TensorType, x: Value) -> Value:
    """Vela refuses a whole file that has ARG_MAX on floats."""
    if x.dtype.kind != "f":
        return position(w, op, y, x)
    return w.add(ops.ArgMin(op.axis, op.last), w.add(ops.Neg(), x))


def _on_last_axis(w: Lowering, op: ops.AlongAxis, x: Value) -> list[Value]:
    results = w.add_all(replace(op, axis=x.rank - 1), compose.move_axis(w, x, op.axis, -1))
    return [compose.move_axis(w, result, -1, op.axis) for result in results]


def softmax(w: Lowering, op: ops.Softmax, y: TensorType, x: Value) -> Value | list[Value]:
    if converted := through_fixed_output(w, op, y, x):
        return converted
    demand(y.dtype == x.dtype, f"SOFTMAX cannot give {y} from {x.type}")
    if op.axis != x.rank - 1:
        return _on_last_axis(w, op, x)
    return w.native("SOFTMAX", y, x, beta=op.beta)


def top_k(w: Lowering, op: ops.TopK, ys: tuple[TensorType, TensorType], x: Value) -> list[Value]:
    if op.axis != x.rank - 1:
        return _on_last_axis(w, op, x)
    if not op.largest:
        demand(x.dtype.kind == "f", "TOPK_V2 cannot give the smallest integers")
        values, indices = w.add_all(replace(op, largest=True), w.add(ops.Neg(), x))
        return [w.add(ops.Neg(), values), indices]
    results = ys[0], replace(ys[1], dtype=int32)
    values, indices = w.native_all("TOPK_V2", results, [x, w.ints([op.k], ())], x.type, {})
    return [values, compose.cast(w, indices, ys[1].dtype)]


def cumsum(w: Lowering, op: ops.CumSum, y: TensorType, x: Value) -> Value:
    axis = w.ints([op.axis], ())
    return w.native("CUMSUM", y, x, axis, exclusive=op.exclusive, reverse=op.reverse)


RULES: dict[type[Operator], Rule] = {
    **dict.fromkeys(rows.REDUCTIONS.values(), reduce),
    **dict.fromkeys(rows.POSITIONS.values(), position),
    ops.CumSum: cumsum,
    ops.Softmax: softmax,
    ops.TopK: top_k,
}
