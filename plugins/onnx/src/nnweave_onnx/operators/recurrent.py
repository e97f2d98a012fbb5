"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nnweave import compose
from nnweave.compose import Activation
from nnweave.ir import Value, require, require_equal
from nnweave.lazy import dataclass
from nnweave_onnx.context import Converter, NodeContext, Results, require_rank
from nnweave_onnx.operators.activations import find_activation, named_activation
from nnweave_onnx.operators.quantization import dequantize

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Direction:
    """One direction's share of the inputs, time-major."""

    x: Value
    w: Value
    r: Value
    biases: Sequence[Value]
    """For the input and for the state, or none."""
    states: Sequence[Value]
    peepholes: Value | None
    activations: Sequence[Activation]
    options: dict[str, Any]


_Cell: TypeAlias = Callable[[NodeContext, _Direction], Sequence[Value]]


def _activations(c: NodeContext, defaults: list[str]) -> list[Activation]:
    """Each function takes the next alpha and beta only if it has a use for them."""
    supplies = iter(c.reals("activation_alpha", ())), iter(c.reals("activation_beta", ()))
    names = c.texts("activations", ()) or defaults
    require(len(names) >= len(defaults), f"{len(defaults)} activations are needed, not {names}")
    functions = []
    for name in names:
        _, parameters = find_activation(name)
        own = zip(supplies, parameters.values(), strict=False)
        functions.append(named_activation(name, [next(supply, usual) for supply, usual in own]))
    return functions


def _layer(cell: _Cell, activations: list[str], has_cell_state: bool = False) -> Converter:
    def converter(
        c: NodeContext,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        h0: Value | None = None,
        c0: Value | None = None,
        peepholes: Value | None = None,
    ) -> Results:
        require(has_cell_state or not (c0 or peepholes), "it takes at most 6 inputs")
        for subject, value in (("X", x), ("W", w), ("R", r)):
            require_rank(value, 3, subject)
        directions = c.choice("direction", _DIRECTIONS, "forward")
        hidden = r.shape[2]
        require_equal(c.integer("hidden_size", hidden), hidden, "hidden_size")
        require_equal(w.shape[0], len(directions), "the number of directions of W")
        batch_axis, direction_axis = (0, 1) if c.flag("layout") else (1, 0)  # of the states
        x = compose.move_axis(c.b, x, batch_axis, 1)
        functions = _activations(c, activations * len(directions))
        count = len(activations)
        zeros = compose.full(c.b, (x.shape[1], hidden), 0, x.dtype)
        initial = [h0, c0] if has_cell_state else [h0]
        results = []
        for i, reverse in enumerate(directions):
            direction = _Direction(
                x=x,
                w=compose.take(c.b, w, 0, i),
                r=compose.take(c.b, r, 0, i),
                biases=compose.split(c.b, compose.take(c.b, bias, 0, i), 0, 2) if bias else (),
                states=[
                    compose.take(c.b, state, direction_axis, i) if state else zeros
                    for state in initial
                ],
                peepholes=peepholes and compose.take(c.b, peepholes, 0, i),
                activations=functions[i * count : (i + 1) * count],
                options={"reverse": reverse, "lengths": lengths, "gate_clip": c.real("clip", None)},
            )
            results.append(cell(c, direction))
        outputs, *states = zip(*results, strict=True)
        y = compose.stack(c.b, outputs, 1)  # [time, direction, batch, hidden]
        if batch_axis == 0:
            y = compose.move_axis(c.b, y, 2, 0)
        return [y, *(compose.stack(c.b, state, direction_axis) for state in states)]

    return converter


def _rnn(c: NodeContext, d: _Direction) -> Sequence[Value]:
    gates = compose.Gates(d.w, d.r, c.add(*d.biases) if d.biases else None)
    return compose.rnn(c.b, d.x, gates, *d.states, activation=d.activations[0], **d.options)


def _gru(c: NodeContext, d: _Direction) -> Sequence[Value]:
    input_bias, recurrent_bias = d.biases or (None, None)
    return compose.gru(
        c.b,
        d.x,
        compose.Gates(d.w, d.r, input_bias),
        *d.states,
        recurrent_bias=recurrent_bias,
        reset_after=c.flag("linear_before_reset"),
        activations=d.activations,
        **d.options,
    )


def _lstm(c: NodeContext, d: _Direction) -> Sequence[Value]:
    def reordered(stacked: Value, count: int = 4) -> list[Value]:
        """The file has the output gate second, and the IR's helper last."""
        first, output, *rest = compose.split(c.b, stacked, 0, count)
        return [first, *rest, output]

    stacks = (d.w, d.r, c.add(*d.biases)) if d.biases else (d.w, d.r)
    return compose.lstm(
        c.b,
        d.x,
        compose.Gates(*(compose.concat(c.b, reordered(stack), 0) for stack in stacks)),
        *d.states,
        activations=d.activations,
        peepholes=reordered(d.peepholes, 3) if d.peepholes else None,
        coupled="forget" if c.flag("input_forget") else None,
        **d.options,
    )


lstm = _layer(_lstm, ["Sigmoid", "Tanh", "Tanh"], has_cell_state=True)


def quantized_lstm(
    c: NodeContext,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h0: Value | None,
    c0: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
) -> Results:
    """The weights are stored transposed. Unlike ONNX Runtime, this does not round activations."""

    def weights(steps: Value, *parameters: Value) -> Value:
        require_rank(steps, 3, "the weights")
        scale, zero = (c.reshape(p, steps.shape[0], -1, 1) for p in parameters)
        return dequantize(c, c.transpose(steps, 0, 2, 1), scale, zero)

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return lstm(c, x, w, r, bias, lengths, h0, c0, peepholes)


OPERATORS: dict[str, Converter] = {
    "GRU": _layer(_gru, ["Sigmoid", "Tanh"]),
    "LSTM": lstm,
    "RNN": _layer(_rnn, ["Tanh"]),
    "com.microsoft.DynamicQuantizeLSTM": quantized_lstm,
}
