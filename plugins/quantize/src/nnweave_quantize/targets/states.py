"""Finds the inputs that take an output of the last run, and stores each pair on one scale."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnweave import ImportedGraph, integer, ops
from nnweave.ir import Builder, Graph, Shape, TensorType, Value, int16
from nnweave_quantize.layers import is_real
from nnweave_quantize.schemes import covering


class StateGroup(NamedTuple):
    """Positions among a graph's inputs and outputs. Any of the outputs may go to any input."""

    inputs: list[int]
    outputs: list[int]


def state_groups(imported: ImportedGraph) -> list[StateGroup]:
    """The graph's own states, and those that its user is to pass back.

    A file does not mark the latter. They are the inputs that have as many outputs of their shape,
    which depend on them, provided that another input is left to bring the signal.
    """
    graph = imported.graph
    inputs, outputs = len(imported.input_names), len(imported.output_names)
    by_shape: dict[Shape, StateGroup] = defaultdict(lambda: StateGroup([], []))
    for at, x in enumerate(graph.inputs[:inputs]):
        if is_real(x):
            by_shape[x.shape].inputs.append(at)
    for shape, group in by_shape.items():
        reached = _dependents(graph, [graph.inputs[at] for at in group.inputs])
        ends = enumerate(graph.outputs[:outputs])
        group.outputs.extend(at for at, y in ends if y.shape == shape and y in reached)
    groups = [group for group in by_shape.values() if len(group.inputs) == len(group.outputs)]
    if sum(len(group.inputs) for group in groups) == inputs and groups:
        groups[0] = StateGroup(groups[0].inputs[1:], groups[0].outputs[1:])
    own = (StateGroup([inputs + n], [outputs + n]) for n in range(len(graph.states)))
    return [g for g in (*groups, *own) if g.inputs and is_real(graph.inputs[g.inputs[0]])]


def gated_cell(graph: Graph, group: StateGroup) -> set[Value]:
    """The tensors between a recurrent layer's states, whose errors add up from run to run."""
    reached = _dependents(graph, [graph.inputs[at] for at in group.inputs])
    cell = reached & {graph.outputs[at] for at in group.outputs}
    for node in reversed(graph.nodes):
        if not cell.isdisjoint(node.outputs):
            cell |= reached & {*node.inputs}
    return cell if any(isinstance(y.op, ops.Sigmoid | ops.Tanh) for y in cell) else set()


def _dependents(graph: Graph, sources: list[Value]) -> set[Value]:
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(filter(is_real, node.outputs))
    return reached


def tie_states(b: Builder, groups: list[StateGroup]) -> None:
    """Give each group of a quantized graph one integer type, which holds all its outputs."""
    graph = b.graph
    outputs, first_state = list(graph.outputs), len(graph.inputs) - len(graph.states)
    for group in groups:
        results = [_stored(outputs[at]) for at in group.outputs]
        if not all(y.quant for y in results):
            continue  # the operator that computes it in float is reported later
        type_ = _holding([y.type for y in results])
        assert type_.quant
        for at, y in zip(group.outputs, results, strict=True):
            outputs[at] = b.add(ops.Quantize(type_.dtype, type_.quant), y)
        for at in group.inputs:
            _retype_input(b, at, type_)
            if at >= first_state:
                state = graph.states[at - first_state]
                stored = integer.store(state.initial / np.float32(type_.quant.scale), type_)
                graph.states[at - first_state] = replace(state, initial=stored)
        graph.set_outputs(outputs)


def _stored(value: Value) -> Value:
    return value.operands[0] if isinstance(value.op, ops.Dequantize) else value


def _holding(types: list[TensorType]) -> TensorType:
    if len(set(types)) == 1:
        return types[0]
    ends = [
        integer.dequantize(np.array([np.iinfo(x.dtype).min, np.iinfo(x.dtype).max], x.dtype), x)
        for x in types
    ]
    quant = covering(float(np.min(ends)), float(np.max(ends)), int16)
    return replace(types[0], dtype=int16, quant=quant)


def _retype_input(b: Builder, at: int, type_: TensorType) -> None:
    graph, old = b.graph, b.graph.inputs[at]
    graph.inputs[at] = new = Value(type_, labels=old.labels)
    old.labels = []
    graph.replace_uses(old, b.add(ops.Dequantize(), new))
    graph.nodes.insert(0, graph.nodes.pop())
