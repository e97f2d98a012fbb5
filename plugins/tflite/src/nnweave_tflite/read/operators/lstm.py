"""The LSTM operators."""

from collections.abc import Sequence
from dataclasses import replace

from nnweave import compose, ops
from nnweave.ir import Value, require
from nnweave_tflite.read.call import OperatorCall, Reader, in_float, present, require_rank
from nnweave_tflite.read.operators.indexing import matrix_diag
from nnweave_tflite.read.operators.integer_lstm import integer_lstm
from nnweave_tflite.read.operators.lstm_weights import WEIGHT_COUNT, LstmWeights, stack_gates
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

_STATES = 2  # the output and the cell
_GATES = 4


def _float_lstm(
    call: OperatorCall, x: Value, weights: LstmWeights, output: Value, cell: Value, reverse: bool
) -> tuple[Value, Value, Value]:
    b = call.b

    def signed(gates: Sequence[Value]) -> list[Value]:
        return [signed_weights(call, x, gate) for gate in gates]

    from_output = signed(weights.recurrent)
    if call.operation.options.get("diagonal_recurrent_tensors"):
        from_output = [matrix_diag(call, call.real(gate)) for gate in from_output]
    gates = compose.Gates(
        stack_gates(b, signed(weights.input)),
        stack_gates(b, from_output),
        compose.concat(b, weights.biases, 0),
    )
    to_input, to_forget, _, to_output = (
        call.real(signed_weights(call, x, peephole)) if peephole else None
        for peephole in weights.peepholes
    )
    projection = None
    if weights.projection:
        projection = signed_weights(call, x, weights.projection), weights.projection_bias
    return compose.lstm(
        b,
        x,
        gates,
        output,
        cell,
        reverse=reverse,
        activations=(compose.activation(ops.Sigmoid()), call.activation, call.activation),
        peepholes=(to_input, to_forget, to_output),
        coupled="input" if weights.coupled else None,
        cell_clip=call["cell_clip"] if call["cell_clip"] > 0 else None,
        norm_gains=weights.gains,
        projection=projection,
        projection_clip=call["proj_clip"] if projection and call["proj_clip"] > 0 else None,
    )


def _layer(
    call: OperatorCall,
    x: Value,
    weights: LstmWeights,
    states: Sequence[Value | None],
    states_at: int,
    reverse: bool = False,
) -> Value:
    """The outputs for a time-major `x`."""
    output, cell = present(states, "a state")
    require(weights.recurrent[0].rank, "the recurrent weights must not be scalars")
    output = read_state(call, states_at, output, x.shape[1], weights.recurrent[0].shape[-1])
    cell = read_state(call, states_at + 1, cell, x.shape[1], weights.input[0].shape[0])
    if x.quant:
        require(not reverse, "a bidirectional LSTM cannot be quantized")
        ys, *after = integer_lstm(call, x, weights, output, cell)
    else:
        ys, *after = _float_lstm(call, x, weights, output, cell, reverse)
    for position, state in enumerate(after, states_at):
        keep_state(call, position, state)
    return ys


def _unidirectional(call: OperatorCall, x: Value, others: Sequence[Value | None]) -> Value:
    """After `x` come the weights, the states, and a normalisation gain for each gate."""
    operands = optional(others, WEIGHT_COUNT + _STATES + _GATES)
    weights = LstmWeights.of(operands[:WEIGHT_COUNT], gains=operands[-_GATES:])
    return _layer(call, x, weights, operands[WEIGHT_COUNT:-_GATES], states_at=1 + WEIGHT_COUNT)


def sequence_lstm(call: OperatorCall, x: Value, *others: Value | None) -> Value:
    return time_major(call, _unidirectional(call, time_major(call, x), others))


def _full_cell(call: OperatorCall, x: Value, *others: Value | None) -> Value:
    return one_step(call, x, lambda xs: _unidirectional(call, xs, others))


@in_float
def _basic_cell(
    call: OperatorCall, x: Value, output: Value, w: Value, bias: Value, cell: Value
) -> list[Value]:
    """One matrix for all gates, in the order input, cell, forget, output."""
    b = call.b
    require_rank(x, 2, "the input")
    require_rank(w, 2, "the weights")
    output_at, cell_at = 1, 4
    output = read_state(call, output_at, output, x.shape[0], w.shape[0] // _GATES)
    cell = read_state(call, cell_at, cell, x.shape[0], w.shape[0] // _GATES)
    joined = compose.concat(b, [x, output], 1)
    gates = compose.fully_connected(b, joined, w, bias)
    admit, candidate, forget, emit = compose.split(b, gates, 1, _GATES)
    added = b.add(ops.Mul(), b.add(ops.Sigmoid(), admit), b.add(ops.Tanh(), candidate))
    cell = b.add(ops.Add(), added, b.add(ops.Mul(), b.add(ops.Sigmoid(), forget), cell))
    output = b.add(ops.Mul(), b.add(ops.Sigmoid(), emit), b.add(ops.Tanh(), cell))
    keep_state(call, output_at, output)
    keep_state(call, cell_at, cell)
    return [output, cell, joined, gates]


def lstm(call: OperatorCall, *inputs: Value | None) -> Sequence[Value]:
    return call.read(_basic_cell if call["kernel_type"] == "BASIC" else _full_cell, inputs)


def bidirectional_lstm(call: OperatorCall, x: Value, *others: Value | None) -> list[Value]:
    """After `x` come both sides' weights, their states, an auxiliary input, and its weights."""
    first_state = 2 * WEIGHT_COUNT
    auxiliary_at = first_state + 2 * _STATES
    operands = optional(others, auxiliary_at + 1 + 2 * _GATES)
    auxiliary, *auxiliary_weights = operands[auxiliary_at:]
    inputs = both_inputs(call, x, auxiliary, is_weighted=any(auxiliary_weights))
    outputs = []
    for side, reverse in enumerate((False, True)):
        weights = LstmWeights.of(operands[side * WEIGHT_COUNT :][:WEIGHT_COUNT])
        extras = auxiliary_weights[side * _GATES :][:_GATES]
        if weights.coupled:
            extras[0] = extras[1]
        pairs = zip(weights.input, extras, strict=True)
        weights = replace(weights, input=[widened(call, x, w, extra) for w, extra in pairs])
        at = first_state + side * _STATES
        states = operands[at : at + _STATES]
        outputs.append(_layer(call, inputs[side], weights, states, 1 + at, reverse))
    return both_outputs(call, *outputs)


READERS: dict[str, Reader] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": bidirectional_lstm,
    "LSTM": lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": sequence_lstm,
}
