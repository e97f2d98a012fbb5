"""Writes integer LSTM layers as the format's own operator, whose states are variable tensors.

Accelerators take that whole, where they would leave a loop and resource variables to the host.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnweave import compose, integer
from nnweave.ir import (
    Builder,
    Graph,
    Node,
    Quantization,
    TensorType,
    Value,
    apply_rules,
    float32,
    int8,
    int16,
    rewrite,
    static,
)
from nnweave_tflite.write.assembly import SubgraphWriter
from nnweave_tflite.write.lowering import Native, never_evaluate
from nnweave_tflite.write.lstm_pattern import Lstm, find_lstms
from nnweave_tflite.write.widening import bias_scales

NAME = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_GATE = Quantization.of(2.0**-12)
_ABSENT = -1


def with_lstm_operators(graph: Graph) -> Graph:
    """With `Native` LSTMs. Their variables are inputs, between the graph's own and its states."""
    if not any(_fits(graph, lstm) for lstm in find_lstms(graph)):
        return graph
    new = graph.copy()
    layers = [lstm for lstm in find_lstms(new) if _fits(new, lstm)]
    variables = [state for lstm in layers for state in lstm.before]
    first = len(new.inputs) - len(new.states)
    updates = new.outputs[-len(new.states) :]
    left = [at for at, state in enumerate(new.inputs[first:]) if state not in variables]
    new.inputs[first:] = [*variables, *(new.inputs[first + at] for at in left)]
    new.set_outputs([*new.outputs[: -len(updates)], *(updates[at] for at in left)])
    new.states = [new.states[at] for at in left]
    for lstm in layers:
        _replace(new, lstm)
    readers = [state.only_user for state in variables]  # another would see the state change
    return new if all(node and isinstance(node.op, Native) for node in readers) else graph


def emit_lstm(out: SubgraphWriter, node: Node, operands: Sequence[int], result: int) -> None:
    """Add the operator, with gaps for the operands of the variants that it is not."""
    assert isinstance(node.op, Native)
    x, *weights = operands[:9]
    inputs = [x, *weights, *[_ABSENT] * 3, *operands[9:13], *[_ABSENT] * 2, *operands[13:]]
    record = out.operator(NAME, inputs + [_ABSENT] * 4, [result], node.op.options)
    types = [TensorType(float32, (0,))] * 4 + [node.output.type.with_shape((0,))]
    name = f"intermediate_{result}"
    record["intermediates"] = [out.tensor(f"{name}_{n}", type_) for n, type_ in enumerate(types)]


def _fits(graph: Graph, lstm: Lstm) -> bool:
    output, cell = lstm.before
    x, *_ = lstm.from_input.operands
    if (x.dtype, output.dtype, cell.dtype) != (int8, int8, int16) or not cell.quant:
        return False
    initial = dict(zip(graph.inputs[::-1], graph.states[::-1], strict=False))
    return (
        lstm.from_input.quant == _GATE
        and math.frexp(cell.quant.scale)[0] == 0.5
        and all(_by_gate(product.operands[1]) for product in (lstm.from_input, lstm.from_output))
        and not any(integer.centred(initial[s].initial, s.type).any() for s in lstm.before)
    )


def _by_gate(weights: Value) -> list[Value]:
    """Each gate's symmetric int8 weights with their one scale, or nothing if they are not so."""
    quant = weights.quant
    if weights.data is None or weights.dtype != int8 or not quant or any(quant.zero_points):
        return []
    scales = np.broadcast_to(quant.scales, len(weights.data)).reshape(4, -1)
    if (scales != scales[:, :1]).any():
        return []
    return [
        Value(TensorType(int8, part.shape, Quantization.of(scale)), part)
        for part, scale in zip(np.split(weights.data, 4), scales[:, 0], strict=True)
    ]


def _replace(graph: Graph, lstm: Lstm) -> None:
    last = lstm.after[0]
    if lstm.after[1].users and lstm.outputs is not last:
        return  # the operator does not give its last cell

    @rewrite(type(last.op))  # type: ignore[arg-type]
    def as_operator(b: Builder, node: Node) -> list[Value] | None:
        if node is not last.producer:
            return None
        outputs = _operator(b, lstm)
        final = compose.cut(b, outputs, {0: (outputs.shape[0] - 1, 1, 1)})
        sources = {lstm.outputs: outputs, last: final}
        return [compose.reshape(b, sources.get(y, lstm.before[1]), y.shape) for y in node.outputs]

    apply_rules(graph, [as_operator], never_evaluate)


def _operator(b: Builder, lstm: Lstm) -> Value:
    x, weights, bias = lstm.from_input.operands
    assert bias.data is not None
    width = len(bias.data) // 4
    batch = math.prod(static(lstm.before[1].shape)) // width
    x = compose.reshape(b, x, (-1, batch, x.shape[-1]))
    steps = x.shape[0]
    if batch == 1:  # as TensorFlow writes it, which is what accelerators' compilers are tested on
        x = compose.reshape(b, x, (1, steps, -1))
    gates = _by_gate(weights)
    biases = [
        b.constant(part, quant=Quantization.of(bias_scales(x, gate)))
        for part, gate in zip(np.split(bias.data, 4), gates, strict=True)
    ]
    result = replace(lstm.before[0].type, shape=(*x.shape[:2], width))
    options = {"activation": "TANH", "cell_clip": lstm.cell_clip, "time_major": batch > 1}
    recurrent = _by_gate(lstm.from_output.operands[1])
    y = b.add(Native(NAME, options, 1, (result,)), x, *gates, *recurrent, *biases, *lstm.before)
    return compose.reshape(b, y, (steps, batch, width))
