"""The LSTM with 8-bit weights and activations, and 16-bit gates and cell."""

from collections.abc import Sequence

from nnweave import compose, integer, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Builder, Quantization, Value, int8, int16, require
from nnweave_tflite.read.call import OperatorCall
from nnweave_tflite.read.operators.lstm_weights import LstmWeights, stack_gates

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_GATE = Quantization.of(2.0**-12)
_UNIT = Quantization.of(2.0**-15)
# The recurrent part of a gate may exceed the gate's range by as much as the input part takes back.
_RECURRENT_PART = Quantization.of(2.0**-11)
_NORM_BIAS_STEPS = 1024
_NORM_EPSILON = 1e-8


def integer_lstm(
    call: OperatorCall, x: Value, weights: LstmWeights, output: Value, cell: Value
) -> tuple[Value, Value, Value]:
    """The outputs for a time-major `x`, and the last output and cell."""
    quants, clips = _intermediates(call, weights), (call["cell_clip"], call["proj_clip"])
    return build_integer_lstm(call.b, x, weights, (output, cell), quants, clips)


def build_integer_lstm(
    b: Builder,
    x: Value,
    weights: LstmWeights,
    states: Sequence[Value],
    quants: Sequence[Quantization],
    clips: tuple[float, float],
) -> tuple[Value, Value, Value]:
    """`quants` are of the gates and the hidden state; `clips` of the cell and the projection."""
    (output, cell), (cell_clip, projection_clip) = states, clips
    *gate_quants, hidden_quant = quants
    require(
        output.quant and cell.quant and (output.dtype, cell.dtype) == (int8, int16),
        f"the states must be quantized int8 and int16, but are {output} and {cell}",
    )
    # All gates share one product, so their scales are folded into the weights.
    factors = [_GATE.scale / quant.scale for quant in gate_quants]
    recurrent = stack_gates(b, weights.recurrent, factors)
    bias = None if weights.gains else compose.concat(b, weights.biases, 0)
    from_input = compose.fully_connected(
        b, x, stack_gates(b, weights.input, factors), bias, quant=_GATE, dtype=int16
    )

    def finish_gate(b: Builder, index: int, gate: Value, cell: Value) -> Value:
        quant = gate_quants[index]
        if quant != _GATE:
            gate = b.add(ops.Reinterpret(int16, quant), gate)
        if peephole := weights.peepholes[index]:
            gate = b.add(ops.Add(quant=quant), gate, b.add(ops.Mul(quant=quant), cell, peephole))
        if weights.gains:
            gate = _normalized(b, gate, weights.gains[index], weights.biases[index])
        activation = ops.Tanh if index == _CELL else ops.Sigmoid
        return b.add(activation(quant=_UNIT), gate)

    def step(b: Builder, state: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        output, cell = state
        from_output = compose.fully_connected(
            b, output, recurrent, quant=_RECURRENT_PART, dtype=int16
        )
        gates = compose.split(b, b.add(ops.Add(quant=_GATE), row[0], from_output), 1, 4)
        forget, candidate = (
            finish_gate(b, index, gates[index], cell) for index in (_FORGET, _CELL)
        )
        if weights.coupled:
            almost_one = b.constant(2**15 - 1, int16, _UNIT)
            admit = b.add(ops.Sub(quant=_UNIT), almost_one, forget)
        else:
            admit = finish_gate(b, _INPUT, gates[_INPUT], cell)
        kept = b.add(ops.Mul(quant=cell.quant), forget, cell)
        added = b.add(ops.Mul(quant=cell.quant), admit, candidate)
        cell = _clipped(b, b.add(ops.Add(quant=cell.quant), kept, added), cell_clip)
        squashed = b.add(ops.Tanh(quant=_UNIT), cell)
        emit = finish_gate(b, _OUTPUT, gates[_OUTPUT], cell)
        hidden = b.add(ops.Mul(quant=Quantization.of(hidden_quant.scale)), emit, squashed)
        hidden = b.add(ops.Quantize(int8, hidden_quant), hidden)
        if weights.projection:
            hidden = compose.fully_connected(
                b, hidden, weights.projection, weights.projection_bias, quant=output.quant
            )
            hidden = _clipped(b, hidden, projection_clip)
        elif hidden.quant != output.quant:
            hidden = b.add(ops.Reinterpret(int8, output.quant), hidden)
        return [hidden, cell], [hidden]

    (output, cell), (ys,) = compose.scan(b, step, [output, cell], [from_input])
    return ys, output, cell


def _intermediates(call: OperatorCall, weights: LstmWeights) -> list[Quantization]:
    """The quantization of each gate before its activation, and of the hidden state."""
    stated = [tensor.stated_quant for tensor in call.operation.intermediates]
    if len(stated) == 12:
        raise UnsupportedError("the variant with 8-bit gates is not supported")
    require(len(stated) == 5, f"it needs 5 intermediate tensors, but has {len(stated)}")
    first = stated[1] if weights.coupled else stated[0]
    gates = [first, *stated[1:4]] if weights.gains else [_GATE] * 4
    quants = [quant for quant in (*gates, stated[4]) if quant and quant.axis is None]
    require(len(quants) == 5, "an intermediate tensor has no scale")
    return quants


def _normalized(b: Builder, gate: Value, gain: Value, bias: Value) -> Value:
    require(gain.quant and gain.quant.axis is None, f"the gain {gain} must have one scale")
    bias_quant = Quantization.of(integer.quantization(gain.type).scale / _NORM_BIAS_STEPS)
    bias = b.add(ops.Reinterpret(bias.dtype, bias_quant), bias)
    gate, gain, bias = (b.add(ops.Dequantize(), value) for value in (gate, gain, bias))
    scaled = b.add(ops.Mul(), b.add(ops.Normalize(_NORM_EPSILON), gate), gain)
    return b.add(ops.Quantize(int16, _GATE), b.add(ops.Add(), scaled, bias))


def _clipped(b: Builder, x: Value, limit: float) -> Value:
    return b.add(ops.Clip(-limit, limit), x) if limit > 0 else x
