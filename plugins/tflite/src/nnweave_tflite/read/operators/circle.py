"""The operators that Circle adds to TFLite's."""

from nnweave import compose, ops
from nnweave.ir import Value, require
from nnweave_tflite.read.call import OperatorCall, Reader, in_float, present, require_rank
from nnweave_tflite.read.operators.sequences import optional, time_major

_HALVES, _NEIGHBOURS = 0, 1  # which elements RoPE rotates together: GPT-NeoX's or GPT-J's pairs


def _affine(call: OperatorCall, x: Value, gain: Value, bias: Value | None) -> Value:
    x = call.apply(ops.Mul(), x, gain)
    return x if bias is None else call.apply(ops.Add(), x, bias)


def instance_norm(call: OperatorCall, x: Value, gain: Value, bias: Value) -> Value:
    """Images are channels-last, but sequences are `[batch, channels, length]`."""
    require(x.rank in (3, 4), f"the input must have rank 3 or 4, but is {x}")
    axes, shape = ([1, 2], [-1]) if x.rank == 4 else ([2], [-1, 1])
    gain, bias = (compose.reshape(call.b, value, shape) for value in (gain, bias))
    normal = compose.normalize(call.b, x, axes, call["epsilon"])
    return call.activated(_affine(call, normal, gain, bias))


def rms_norm(call: OperatorCall, x: Value, gain: Value, bias: Value | None = None) -> Value:
    return _affine(call, call.apply(ops.Normalize(call["epsilon"], centre=False), x), gain, bias)


def rope(call: OperatorCall, x: Value, sine: Value, cosine: Value) -> Value:
    b = call.b
    mode = call["mode"]
    require(mode in (_HALVES, _NEIGHBOURS), f"its mode {mode} is unknown")
    require(x.rank, "the input must not be a scalar")
    half = x.shape[-1] // 2
    pairs, axis = ((2, half), -2) if mode == _HALVES else ((half, 2), -1)
    first, second = compose.split(b, b.add(ops.Reshape(x.shape[:-1] + pairs), x), axis, 2)
    turned = b.add(ops.Reshape(x.shape), compose.concat(b, [b.add(ops.Neg(), second), first], axis))
    return b.add(ops.Add(), b.add(ops.Mul(), x, cosine), b.add(ops.Mul(), turned, sine))


def gru(call: OperatorCall, x: Value, *others: Value | None) -> Value:
    """The state operand is where each run starts; it is not updated."""
    b = call.b
    w, bias, recurrent, recurrent_bias, state = optional(others, 5)
    w, recurrent, state = present([w, recurrent, state])
    require_rank(recurrent, 2, "the recurrent weights")
    require(call["activation"] in ("NONE", "TANH"), f"it cannot use {call['activation']}")
    require_rank(x, 3, "the sequence")
    # Circle's tools write a single sequence as [time, 1, depth], whatever `time_major` says.
    xs = x if state.type.size == recurrent.shape[1] and x.shape[1] == 1 else time_major(call, x)
    start = b.add(ops.Reshape((xs.shape[1], recurrent.shape[1])), state)
    gates = compose.Gates(w, recurrent, bias)
    ys, last = compose.gru(b, xs, gates, start, recurrent_bias=recurrent_bias)
    if not call["return_sequences"]:
        return b.add(ops.Reshape(state.shape), last)
    return ys if xs is x else time_major(call, ys)


READERS: dict[str, Reader] = {
    "GRU": in_float(gru),
    "INSTANCE_NORM": in_float(instance_norm),
    "RMS_NORM": in_float(rms_norm),
    "ROPE": in_float(rope),
}
