"""Simple recurrent layers and SVDF."""

from collections.abc import Sequence
from typing import Any

from nnweave import compose, ops
from nnweave.ir import Value, require
from nnweave_tflite.read.call import OperatorCall, Reader, present, require_rank
from nnweave_tflite.read.operators.products import signed_weights
from nnweave_tflite.read.operators.sequences import (
    both_inputs,
    both_outputs,
    keep_state,
    one_step,
    optional,
    read_state,
    time_major,
    widened,
)


def _layer(
    call: OperatorCall, x: Value, operands: Sequence[Value], state_at: int, reverse: bool = False
) -> Value:
    w, recurrent, bias, state = operands
    require_rank(w, 2, "the input weights")
    state = read_state(call, state_at, state, x.shape[1], w.shape[0])
    gates = compose.Gates(signed_weights(call, x, w), signed_weights(call, x, recurrent), bias)
    ys, state = compose.rnn(call.b, x, gates, state, reverse=reverse, activation=call.activation)
    keep_state(call, state_at, state)
    return ys


def rnn(
    call: OperatorCall, x: Value, w: Value, recurrent: Value, bias: Value, state: Value
) -> Value:
    return one_step(call, x, lambda xs: _layer(call, xs, [w, recurrent, bias, state], state_at=4))


def sequence_rnn(
    call: OperatorCall, x: Value, w: Value, recurrent: Value, bias: Value, state: Value
) -> Value:
    ys = _layer(call, time_major(call, x), [w, recurrent, bias, state], state_at=4)
    return time_major(call, ys)


def bidirectional_rnn(call: OperatorCall, x: Value, *others: Value | None) -> list[Value]:
    *operands, auxiliary, forward_extra, backward_extra = optional(others, 11)
    forward, backward = present(operands[:4]), present(operands[4:])
    forward[0] = widened(call, x, forward[0], forward_extra)
    backward[0] = widened(call, x, backward[0], backward_extra)
    ahead, behind = both_inputs(call, x, auxiliary, forward_extra is not None)
    first = _layer(call, ahead, forward, state_at=4)
    second = _layer(call, behind, backward, state_at=8, reverse=True)
    return both_outputs(call, first, second)


def svdf(call: OperatorCall, x: Value, feature: Value, time: Value, *others: Value | None) -> Value:
    """Each filter keeps its last few responses, and `rank` filters add up to one unit."""
    b = call.b
    bias, state = optional(others, 2)
    bias_at, state_at = 3, 4
    (state,) = present([state], "the state")
    require_rank(x, 2, "the input")
    require_rank(time, 2, "the time weights")
    require(call["rank"] > 0, f"the rank must be positive, but is {call['rank']}")
    batch = x.shape[0]
    filters, memory = time.shape
    feature, time = signed_weights(call, x, feature), signed_weights(call, x, time)
    attributes: dict[str, Any] = {"quant": state.quant, "dtype": state.dtype} if x.quant else {}
    newest = compose.unsqueeze(b, compose.fully_connected(b, x, feature, **attributes), [2])
    state = read_state(call, state_at, state, batch, filters * memory)
    history = b.add(ops.Reshape((batch, filters, memory)), state)
    history = compose.concat(b, [compose.narrow(b, history, 2, 1, memory - 1), newest], 2)
    keep_state(call, state_at, b.add(ops.Reshape(state.shape), history))
    products = b.add(ops.Mul(), call.real(history), call.real(time))
    units = b.add(ops.Reshape((batch, filters // call["rank"], call["rank"] * memory)), products)
    y = compose.reduce(b, ops.ReduceSum, units, [2], keepdims=False)
    if bias is not None:
        y = b.add(ops.Add(), y, call.real_input(bias_at, bias))
    # The integer kernel demands RELU in its options, but leaves clamping to the output's range.
    return y if x.quant else call.activated(y)


READERS: dict[str, Reader] = {
    "BIDIRECTIONAL_SEQUENCE_RNN": bidirectional_rnn,
    "RNN": rnn,
    "SVDF": svdf,
    "UNIDIRECTIONAL_SEQUENCE_RNN": sequence_rnn,
}
