"""Simple recurrent layers and SVDF, and the handling of sequences that they share with LSTM."""

from collections.abc import Callable, Sequence
from typing import Any

from nnweave import compose, ops
from nnweave.ir import Value, require
from nnweave_tflite.read.call import Call, Reader, present, require_rank
from nnweave_tflite.read.operators.products import signed_weights

Layer = Callable[[Value], Value]


def time_major(call: Call, x: Value) -> Value:
    """Swap batch and time unless time is first already; it also undoes itself."""
    require_rank(x, 3, "a sequence")
    return x if call["time_major"] else call.add(ops.Transpose((1, 0, 2)), x)


def one_step(call: Call, x: Value, layer: Layer) -> Value:
    require_rank(x, 2, "the input")
    return compose.squeeze(call.b, layer(compose.unsqueeze(call.b, x, [0])), [0])


def both_inputs(
    call: Call, x: Value, auxiliary: Value | None, is_weighted: bool
) -> tuple[Value, Value]:
    """What the forward and the backward layer read.

    An auxiliary input with weights extends both. Without, it is the backward layer's input.
    """
    x = time_major(call, x)
    if auxiliary is None or auxiliary.type.size == 0:
        return x, x
    auxiliary = time_major(call, auxiliary)
    if not is_weighted:
        return x, auxiliary
    joined = compose.concat(call.b, [x, auxiliary], 2)
    return joined, joined


def both_outputs(call: Call, forward: Value, backward: Value) -> list[Value]:
    outputs = [time_major(call, y) for y in (forward, backward)]
    return [compose.concat(call.b, outputs, 2)] if call["merge_outputs"] else outputs


def widened(call: Call, x: Value, w: Value, auxiliary: Value | None) -> Value:
    """Input weights followed by those for the auxiliary input."""
    if auxiliary is None:
        return w
    parts = [call.real(signed_weights(call, x, part)) for part in (w, auxiliary)]
    return compose.concat(call.b, parts, 1)


def optional(inputs: Sequence[Value | None], count: int) -> list[Value | None]:
    """Exactly `count` inputs, where empty tensors are ones that are left out."""
    require(len(inputs) <= count, "it has too many inputs")
    given = [None if x is None or x.type.size == 0 else x for x in inputs]
    return given + [None] * (count - len(given))


def _layer(
    call: Call, x: Value, operands: Sequence[Value], state_at: int, reverse: bool = False
) -> Value:
    w, recurrent, bias, state = operands
    require_rank(w, 2, "the input weights")
    state = call.state(state_at, state, x.shape[1], w.shape[0])
    gates = compose.Gates(signed_weights(call, x, w), signed_weights(call, x, recurrent), bias)
    ys, state = compose.rnn(call.b, x, gates, state, reverse=reverse, activation=call.activation)
    call.keep(state_at, state)
    return ys


def rnn(call: Call, x: Value, w: Value, recurrent: Value, bias: Value, state: Value) -> Value:
    return one_step(call, x, lambda xs: _layer(call, xs, [w, recurrent, bias, state], 4))


def sequence_rnn(
    call: Call, x: Value, w: Value, recurrent: Value, bias: Value, state: Value
) -> Value:
    return time_major(call, _layer(call, time_major(call, x), [w, recurrent, bias, state], 4))


def bidirectional_rnn(call: Call, x: Value, *others: Value | None) -> list[Value]:
    *operands, auxiliary, forward_extra, backward_extra = optional(others, 11)
    forward, backward = present(operands[:4]), present(operands[4:])
    forward[0] = widened(call, x, forward[0], forward_extra)
    backward[0] = widened(call, x, backward[0], backward_extra)
    ahead, behind = both_inputs(call, x, auxiliary, forward_extra is not None)
    return both_outputs(
        call, _layer(call, ahead, forward, 4), _layer(call, behind, backward, 8, reverse=True)
    )


def svdf(call: Call, x: Value, feature: Value, time: Value, *others: Value | None) -> Value:
    """Each filter keeps its last few responses, and `rank` filters add up to one unit."""
    b = call.b
    bias, state = optional(others, 2)
    (state,) = present([state], "the state")
    require_rank(x, 2, "the input")
    require_rank(time, 2, "the time weights")
    require(call["rank"] > 0, f"the rank must be positive, but is {call['rank']}")
    batch, (filters, memory) = x.shape[0], time.shape
    feature, time = signed_weights(call, x, feature), signed_weights(call, x, time)
    attributes: dict[str, Any] = {"quant": state.quant, "dtype": state.dtype} if x.quant else {}
    newest = compose.unsqueeze(b, compose.fully_connected(b, x, feature, **attributes), [2])
    state = call.state(4, state, batch, filters * memory)
    history = b.add(ops.Reshape((batch, filters, memory)), state)
    history = compose.concat(b, [compose.narrow(b, history, 2, 1, memory - 1), newest], 2)
    call.keep(4, b.add(ops.Reshape(state.shape), history))
    products = b.add(ops.Mul(), call.real(history), call.real(time))
    units = b.add(ops.Reshape((batch, filters // call["rank"], call["rank"] * memory)), products)
    y = compose.reduce(b, ops.ReduceSum, units, [2], keepdims=False)
    if bias is not None:
        y = b.add(ops.Add(), y, call.real_input(3, bias))
    # The integer kernel demands RELU in its options, but leaves clamping to the output's range.
    return y if x.quant else call.activated(y)


READERS: dict[str, Reader] = {
    "BIDIRECTIONAL_SEQUENCE_RNN": bidirectional_rnn,
    "RNN": rnn,
    "SVDF": svdf,
    "UNIDIRECTIONAL_SEQUENCE_RNN": sequence_rnn,
}
