"""Recurrent layers in floats, over `x` of `[steps, batch, depth]`.

The input's share of every gate is one matrix product ahead of the loop. Past its entry in
`lengths`, a row of the batch keeps its state and gives zeros.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from nnweave import ops
from nnweave.compose.arithmetic import apply, fully_connected
from nnweave.compose.control import scan
from nnweave.compose.shapes import unsqueeze
from nnweave.compose.slicing import split
from nnweave.ir import Builder, Operator, Value
from nnweave.lazy import dataclass
from nnweave.ops.checks import require_rank

Activation: TypeAlias = Callable[[Builder, Value], Value]
_Step: TypeAlias = Callable[..., Sequence[Value]]
LSTM_NORM_EPSILON = 1e-8


def activation(op: Operator) -> Activation:
    return lambda b, x: b.add(op, x)


_SIGMOID, _TANH = activation(ops.Sigmoid()), activation(ops.Tanh())


@dataclass(frozen=True)
class Gates:
    """The weights of all gates, stacked on the first axis."""

    input: Value
    recurrent: Value
    bias: Value | None = None


def _clipped(b: Builder, x: Value, limit: float | None) -> Value:
    return x if limit is None else b.add(ops.Clip(-limit, limit), x)


def _recur(
    b: Builder,
    step: _Step,
    projected: Value,
    states: Sequence[Value],
    reverse: bool,
    lengths: Value | None,
) -> list[Value]:
    """Every step's first state, then the last states. `step` maps a row and states to states."""
    require_rank(projected.type, 3, "the input")
    scanned = [projected]
    if lengths:
        times = unsqueeze(b, b.add(ops.Iota(projected.shape[0], lengths.dtype)), [1, 2])
        scanned.append(b.add(ops.Less(), times, unsqueeze(b, lengths, [1])))

    def body(
        b: Builder, before: list[Value], rows: list[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        after = step(b, rows[0], *before)
        if not lengths:
            return after, after[:1]
        kept = [b.add(ops.Where(), rows[1], *pair) for pair in zip(after, before, strict=True)]
        return kept, [apply(b, ops.Where(), rows[1], after[0], 0)]

    last, stacked = scan(b, body, states, scanned, reverse=reverse)
    return stacked + last


def rnn(
    b: Builder,
    x: Value,
    gates: Gates,
    h0: Value,
    *,
    reverse: bool = False,
    lengths: Value | None = None,
    activation: Activation = _TANH,
    gate_clip: float | None = None,
) -> tuple[Value, Value]:
    """Every output, and the last."""

    def step(b: Builder, row: Value, h: Value) -> list[Value]:
        total = b.add(ops.Add(), fully_connected(b, h, gates.recurrent), row)
        return [activation(b, _clipped(b, total, gate_clip))]

    projected = fully_connected(b, x, gates.input, gates.bias)
    outputs, last = _recur(b, step, projected, [h0], reverse, lengths)
    return outputs, last


def gru(
    b: Builder,
    x: Value,
    gates: Gates,
    h0: Value,
    *,
    recurrent_bias: Value | None = None,
    reset_after: bool = True,
    reverse: bool = False,
    lengths: Value | None = None,
    activations: Sequence[Activation] = (_SIGMOID, _TANH),
    gate_clip: float | None = None,
) -> tuple[Value, Value]:
    """Every output, and the last. The gates are update, reset and candidate.

    With `reset_after`, the reset gate scales the candidate's recurrent product, not its input.
    """
    require_rank(h0.type, 2, "the state")
    sizes = [2 * h0.shape[1], h0.shape[1]]
    gate, squash = activations
    if not reset_after:
        stacked = gates.recurrent
        weights = split(b, b.add(ops.Dequantize(), stacked) if stacked.quant else stacked, 0, sizes)
        biases = split(b, recurrent_bias, 0, sizes) if recurrent_bias else (None, None)

    def step(b: Builder, row: Value, h: Value) -> list[Value]:
        x_gates, x_candidate = split(b, row, 1, sizes)
        if reset_after:
            product = fully_connected(b, h, gates.recurrent, recurrent_bias)
            h_gates, h_candidate = split(b, product, 1, sizes)
        else:
            h_gates = fully_connected(b, h, weights[0], biases[0])
        opened = gate(b, _clipped(b, b.add(ops.Add(), h_gates, x_gates), gate_clip))
        update, reset = split(b, opened, 1, 2)
        if reset_after:
            recalled = b.add(ops.Mul(), reset, h_candidate)
        else:
            recalled = fully_connected(b, b.add(ops.Mul(), reset, h), weights[1], biases[1])
        candidate = squash(b, _clipped(b, b.add(ops.Add(), recalled, x_candidate), gate_clip))
        fresh = b.add(ops.Mul(), apply(b, ops.Sub(), 1, update), candidate)
        return [b.add(ops.Add(), fresh, b.add(ops.Mul(), update, h))]

    projected = fully_connected(b, x, gates.input, gates.bias)
    outputs, last = _recur(b, step, projected, [h0], reverse, lengths)
    return outputs, last


def lstm(
    b: Builder,
    x: Value,
    gates: Gates,
    h0: Value,
    c0: Value,
    *,
    reverse: bool = False,
    lengths: Value | None = None,
    activations: Sequence[Activation] = (_SIGMOID, _TANH, _TANH),
    peepholes: Sequence[Value | None] | None = None,
    coupled: Literal["input", "forget"] | None = None,
    gate_clip: float | None = None,
    cell_clip: float | None = None,
    norm_gains: Sequence[Value | None] | None = None,
    projection: tuple[Value, Value | None] | None = None,
    projection_clip: float | None = None,
) -> tuple[Value, Value, Value]:
    """Every output, the last output and the last cell. The gates are input, forget, cell, output.

    `activations` are for the gates, the candidate and the cell. `peepholes` are for the input,
    forget and output gates. A `coupled` gate is 1 less the other, and its weights are ignored.
    With `norm_gains`, each gate is normalised and scaled before it takes its bias.
    """
    sigma, squash_candidate, squash_cell = activations
    peep_input, peep_forget, peep_output = peepholes or (None, None, None)
    late_biases = split(b, gates.bias, 0, 4) if norm_gains and gates.bias else None

    def step(b: Builder, row: Value, h: Value, c: Value) -> list[Value]:
        sums = split(b, b.add(ops.Add(), fully_connected(b, h, gates.recurrent), row), 1, 4)

        def gate(index: int, function: Activation, peephole: Value | None, cell: Value) -> Value:
            total = sums[index]
            if peephole:
                total = b.add(ops.Add(), total, b.add(ops.Mul(), cell, peephole))
            if norm_gains and (gain := norm_gains[index]):
                total = b.add(ops.Mul(), b.add(ops.Normalize(LSTM_NORM_EPSILON), total), gain)
            if late_biases:
                total = b.add(ops.Add(), total, late_biases[index])
            return function(b, _clipped(b, total, gate_clip))

        write, keep = gate(0, sigma, peep_input, c), gate(1, sigma, peep_forget, c)
        if coupled == "input":
            write = apply(b, ops.Sub(), 1, keep)
        elif coupled == "forget":
            keep = apply(b, ops.Sub(), 1, write)
        written = b.add(ops.Mul(), write, gate(2, squash_candidate, None, c))
        c = _clipped(b, b.add(ops.Add(), b.add(ops.Mul(), keep, c), written), cell_clip)
        h = b.add(ops.Mul(), gate(3, sigma, peep_output, c), squash_cell(b, c))
        if projection:
            h = _clipped(b, fully_connected(b, h, *projection), projection_clip)
        return [h, c]

    projected = fully_connected(b, x, gates.input, None if late_biases else gates.bias)
    outputs, h, c = _recur(b, step, projected, [h0, c0], reverse, lengths)
    return outputs, h, c
