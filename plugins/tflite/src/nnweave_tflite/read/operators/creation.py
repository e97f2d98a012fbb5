"""Operators that make a tensor from sizes, or from nothing."""

from typing import Literal

from nnweave import compose, ops
from nnweave.ir import Shape, Value, int32, int64, maximum, require
from nnweave_tflite.read.call import OperatorCall, Reader, fixed


def _sizes(call: OperatorCall, dims: Shape | int) -> Value:
    dtype = call.output.dtype
    require(dtype in (int32, int64), f"the output must be int32 or int64, but is {dtype}")
    return call.b.from_dims(dims, dtype)


def broadcast_args(call: OperatorCall, first: Value, second: Value) -> Value:
    require(first.rank == second.rank == 1, f"{first} and {second} must be shapes")
    rank = max(fixed(x.shape[0]) for x in (first, second))
    first, second = (
        compose.concat(call.b, [compose.full(call.b, [rank - x.shape[0]], 1, x.dtype), x], 0)
        for x in (first, second)
    )
    return call.apply(ops.Where(), call.apply(ops.Equal(), first, 1), second, first)


def fill(call: OperatorCall, shape: Value, value: Value) -> Value:
    return call.apply(ops.Broadcast(call.shape(shape)), compose.reshape(call.b, value, ()))


def range_(call: OperatorCall, start: Value, limit: Value, delta: Value) -> Value:
    b = call.b
    start, limit, delta = (compose.reshape(b, x, ()) for x in (start, limit, delta))
    require(delta.data is None or delta.data != 0, "the step is zero")
    # The count is a quotient rounded up, which is minus the opposite one rounded down.
    steps_back = b.add(ops.FloorDiv(), b.add(ops.Sub(), start, limit), delta)
    (back,) = b.dims(compose.cast(b, steps_back, int64))
    ramp = b.add(ops.Iota(maximum(-back, 0), start.dtype))
    return b.add(ops.Add(), b.add(ops.Mul(), ramp, delta), start)


def one_hot(call: OperatorCall, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    (size,) = call.dims(depth, 1, "the depth")
    on, off = (compose.reshape(call.b, call.stored(x), ()) for x in (on, off))
    return compose.one_hot(call.b, call.indices(indices), size, on, off, call["axis"])


def _seed(call: OperatorCall) -> int | None:
    """Two zeros ask for a different series on each load."""
    high, low = call["seed"] % 2**64, call["seed2"] % 2**64
    return (high << 64 | low) or None


def random(distribution: Literal["uniform", "normal"]) -> Reader:
    return lambda call, shape: call.b.add(ops.Random(call.shape(shape), distribution, _seed(call)))


def multinomial(call: OperatorCall, logits: Value, samples: Value) -> Value:
    (count,) = call.dims(samples, 1, "the number of samples")
    picks = compose.multinomial(call.b, logits, count, _seed(call))
    return compose.cast(call.b, picks, call.output.dtype)


READERS: dict[str, Reader] = {
    "BROADCAST_ARGS": broadcast_args,
    "FILL": fill,
    "MULTINOMIAL": multinomial,
    "ONE_HOT": one_hot,
    "RANDOM_STANDARD_NORMAL": random("normal"),
    "RANDOM_UNIFORM": random("uniform"),
    "RANGE": range_,
    "RANK": lambda call, x: _sizes(call, call.rank(x)),
    "SHAPE": lambda call, x: _sizes(call, x.shape[: call.rank(x)]),
    "ZEROS_LIKE": lambda call, x: compose.full(call.b, x.shape, 0, x.dtype),
}
