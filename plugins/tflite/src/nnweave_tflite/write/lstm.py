"""Writes integer LSTM layers as the format's own operator, whose states are variable tensors.

Accelerators take that whole, where they would leave a loop and resource variables to the host.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnweave import compose, integer, ops
from nnweave.ir import (
    Builder,
    Evaluator,
    Graph,
    Node,
    Quantization,
    TensorType,
    Value,
    float32,
    int8,
    int16,
    int32,
)
from nnweave_tflite.read.operators.integer_lstm import build_integer_lstm
from nnweave_tflite.read.operators.lstm_weights import LstmWeights
from nnweave_tflite.write.assembly import SubgraphWriter
from nnweave_tflite.write.lowering import Native, never_evaluate
from nnweave_tflite.write.lstm_pattern import Lstm, find_lstms, unshaped
from nnweave_tflite.write.widening import bias_scales

NAME = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_GATE = Quantization.of(2.0**-12)
_ABSENT = -1
_OUTPUT = ops.Quantize(int8, Quantization.of(2.0**-7))
_CELL = ops.Quantize(int16, Quantization.of(2.0**-11))
"""It saturates at 16, long after its Tanh has."""
_LEAST_SCALE = 1e-6
_MAX_BIAS = 2**30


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
        _replace(new, lstm, _as_operator, never_evaluate)
    readers = [state.only_user for state in variables]  # another would see the state change
    return new if all(node and isinstance(node.op, Native) for node in readers) else graph


def quantize_lstms(graph: Graph, evaluate: Evaluator) -> None:
    """Give float layers with a quantized input the integer form that the operator has."""
    layers = {lstm.from_input.producer: lstm for lstm in find_lstms(graph)}
    for lstm in [layers[node] for node in graph.nodes if node in layers]:
        if isinstance(unshaped(lstm.from_input.operands[0]).op, ops.Dequantize):
            _replace(graph, lstm, _in_integers, evaluate)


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


def _replace(
    graph: Graph, lstm: Lstm, build: Callable[[Builder, Lstm], Sequence[Value]], evaluate: Evaluator
) -> None:
    """`build` gives the outputs of all steps, the last output, and if it can, the last cell."""
    first = lstm.from_input.producer
    assert first
    at = graph.nodes.index(first)
    graph.nodes, later = graph.nodes[:at], graph.nodes[at:]
    b = Builder(evaluate, graph)
    with b.source(*first.origins):
        for old, new in zip((lstm.outputs, *lstm.after), build(b, lstm), strict=False):
            graph.replace_uses(old, compose.reshape(b, new, old.shape))
    graph.nodes += later
    graph.prune()


def _sequence(b: Builder, lstm: Lstm) -> Value:
    """The input, as `[steps, batch, depth]`."""
    x, weights, _ = lstm.from_input.operands
    batch = 4 * lstm.before[1].type.size // weights.shape[0]
    return compose.reshape(b, x, (-1, batch, x.shape[-1]))


def _as_operator(b: Builder, lstm: Lstm) -> list[Value]:
    _, weights, bias = lstm.from_input.operands
    assert bias.data is not None
    x = _sequence(b, lstm)
    (steps, batch, _), width = x.shape, len(bias.data) // 4
    if batch == 1:  # as TensorFlow writes it, which is what accelerators' compilers are tested on
        x = compose.reshape(b, x, (1, steps, -1))
    gates = _by_gate(weights)
    biases = [
        b.constant(part, quant=Quantization.of(bias_scales(x, gate)))
        for part, gate in zip(np.split(bias.data, 4), gates, strict=True)
    ]
    result = lstm.before[0].type.with_shape((*x.shape[:2], width))
    options = {"activation": "TANH", "cell_clip": lstm.cell_clip, "time_major": batch != 1}
    recurrent = _by_gate(lstm.from_output.operands[1])
    y = b.add(Native(NAME, options, 1, (result,)), x, *gates, *recurrent, *biases, *lstm.before)
    y = compose.reshape(b, y, (steps, batch, width))
    return [y, compose.narrow(b, y, 0, steps - 1, 1)]


def _in_integers(b: Builder, lstm: Lstm) -> list[Value]:
    def gates(product: Value) -> list[Value]:
        parts = np.split(b.known(product.operands[1], "the weights"), 4)
        scales = [max(np.abs(part).max() / 127, _LEAST_SCALE) for part in parts]
        pairs = zip(parts, scales, strict=True)
        return [b.constant(np.rint(w / scale), int8, Quantization.of(scale)) for w, scale in pairs]

    (stored,) = unshaped(lstm.from_input.operands[0]).operands
    quant = integer.quantization(stored.type)
    quant = quant if stored.dtype == int8 else Quantization.of(256 * quant.scale)
    x = b.add(ops.Quantize(int8, quant), _sequence(b, lstm))
    from_input = gates(lstm.from_input)
    offsets = np.split(b.known(lstm.from_input.operands[2], "the bias"), 4)
    biases = [
        b.constant(np.clip(np.rint(part / bias_scales(x, gate)), -_MAX_BIAS, _MAX_BIAS), int32)
        for part, gate in zip(offsets, from_input, strict=True)
    ]
    weights = LstmWeights(
        False, from_input, gates(lstm.from_output), [None] * 4, biases, None, None, None
    )
    states = [
        b.add(quantize, compose.reshape(b, state, (x.shape[1], -1)))
        for quantize, state in zip((_OUTPUT, _CELL), lstm.before, strict=True)
    ]
    quants = [*[_GATE] * 4, _OUTPUT.quant]
    results = build_integer_lstm(b, x, weights, states, quants, (lstm.cell_clip, 0))
    return [b.add(ops.Dequantize(), y) for y in results]
