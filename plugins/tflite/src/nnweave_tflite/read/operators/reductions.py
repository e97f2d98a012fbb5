"""Reductions, rankings and normalisations."""

import functools

from nnweave import compose, ops
from nnweave.composites import LogSoftmax
from nnweave.ir import Value, int64, maximum, minimum, product, require
from nnweave.ops import span
from nnweave_tflite import rows
from nnweave_tflite.read.call import OperatorCall, Reader, fixed, in_float, require_rank

_LEAST_L2_NORM = 1e-6
_MAX_WINDOW_TAPS = 1024  # each tap of REDUCE_WINDOW becomes a node
_WINDOW_FUNCTIONS = {1: ops.Add, 2: ops.Mul, 3: ops.Minimum, 4: ops.Maximum, 5: ops.And, 6: ops.Or}


def reduction(kind: type[ops.Reduce]) -> Reader:
    def read(call: OperatorCall, x: Value, axes: Value) -> Value:
        named = call.ints(axes, "the axes") if x.rank else ()
        along = sorted({compose.axis_index(axis, x.rank) for axis in named})
        reduce = functools.partial(compose.reduce, call.b, axes=along, keepdims=call["keep_dims"])
        if x.quant and kind in (ops.ReduceSum, ops.ReduceMean):
            return reduce(kind, x, quant=call.quant)
        if kind is ops.ReduceMean and x.dtype.kind in "iu":
            total = reduce(ops.ReduceSum, compose.cast(call.b, x, int64))
            count = call.b.from_dims(product(x.shape[axis] for axis in along))
            return compose.cast(call.b, call.apply(ops.Div(), total, count), x.dtype)
        return reduce(kind, call.real(x) if kind is ops.ReduceProd else x)

    return read


def position(kind: type[ops.ArgExtreme]) -> Reader:
    def read(call: OperatorCall, x: Value, axis: Value) -> Value:
        along = compose.axis_index(call.axis(axis), x.rank)
        found = compose.squeeze(call.b, call.apply(kind(along), x), [along])
        return compose.cast(call.b, found, call.output.dtype)

    return read


def top_k(call: OperatorCall, x: Value, k: Value) -> list[Value]:
    (count,) = call.dims(k, 1, "k")
    values, indices = call.b.add_all(ops.TopK(x.rank - 1, count), x)
    require(len(call.operation.outputs) == 2, "it must have two outputs")
    return [values, compose.cast(call.b, indices, call.operation.outputs[1].dtype)]


def cumsum(call: OperatorCall, x: Value, axis: Value) -> Value:
    along = compose.axis_index(call.axis(axis), x.rank)
    return call.apply(ops.CumSum(along, call["exclusive"], call["reverse"]), x)


def softmax(call: OperatorCall, x: Value) -> Value:
    beta = call["beta"]
    target = call.output
    if beta <= 0:
        return call.apply(ops.Softmax(x.rank - 1), call.apply(ops.Mul(), call.real(x), beta))
    dtype = None if target.dtype == x.dtype else target.dtype
    return call.apply(ops.Softmax(x.rank - 1, beta, quant=target.quant, dtype=dtype), x)


def log_softmax(call: OperatorCall, x: Value) -> Value:
    return call.apply(LogSoftmax(x.rank - 1), x)


def l2_normalization(call: OperatorCall, x: Value) -> Value:
    squares = compose.reduce(call.b, ops.ReduceSum, call.apply(ops.Mul(), x, x), [-1])
    norm = call.apply(ops.Clip(_LEAST_L2_NORM), call.apply(ops.Sqrt(), squares))
    return call.activated(call.apply(ops.Div(), x, norm))


def local_response_normalization(call: OperatorCall, x: Value) -> Value:
    require_rank(x, 4, "the image")
    radius = fixed(minimum(call["radius"], x.shape[3]))
    alpha = call["alpha"] * (2 * radius + 1)  # TFLite's weighs the sum, not the mean
    return compose.local_response_norm(
        call.b, x, (radius, radius), alpha=alpha, beta=call["beta"], bias=call["bias"]
    )


def reduce_window(
    call: OperatorCall, x: Value, initial: Value, window: Value, strides: Value, dilations: Value
) -> Value:
    """Combine shifted copies, one axis after another."""
    require(call["reduce_function"] in _WINDOW_FUNCTIONS, "its function is unknown")
    combine = functools.partial(call.apply, _WINDOW_FUNCTIONS[call["reduce_function"]]())
    geometry = [call.ints(value, "the window") for value in (window, strides, dilations)]
    require(
        all(len(row) == x.rank and min(row, default=1) > 0 for row in geometry)
        and sum(geometry[0]) <= _MAX_WINDOW_TAPS,
        f"the window, strides and dilations {geometry} do not fit {x}",
    )
    for axis, (taps, stride, dilation) in enumerate(zip(*geometry, strict=True)):
        starts = maximum(x.shape[axis] - span(taps, dilation) + 1, 0)
        copies = [
            compose.strided_slice(call.b, x, {axis: (shift, shift + starts, stride)})
            for shift in range(0, taps * dilation, dilation)
        ]
        x = functools.reduce(combine, copies)
    return combine(compose.reshape(call.b, initial, ()), x)


READERS: dict[str, Reader] = {
    **{name: reduction(kind) for name, kind in (rows.REDUCTIONS | rows.BOOLEAN_REDUCTIONS).items()},
    **{name: position(kind) for name, kind in rows.POSITIONS.items()},
    "CUMSUM": in_float(cumsum),
    "L2_NORMALIZATION": in_float(l2_normalization),
    "LOCAL_RESPONSE_NORMALIZATION": local_response_normalization,
    "LOG_SOFTMAX": in_float(log_softmax),
    "REDUCE_WINDOW": reduce_window,
    "SOFTMAX": softmax,
    "TOPK_V2": top_k,
}
