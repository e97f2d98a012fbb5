"""Tells which nodes of a float graph are layers that can be quantized, and finds them by name."""

import fnmatch
from collections.abc import Iterable

import numpy as np

from nnweave import ops
from nnweave.errors import ConfigError
from nnweave.hints import unknown
from nnweave.ir import Array, Graph, Node, Value, float32
from nnweave.selectors import selectors

COMPUTING = (
    *(ops.Linear, ops.Add, ops.Sub, ops.Mul, ops.Concat, ops.ReduceMean, ops.ReduceSum),
    *(ops.Softmax, ops.Sigmoid, ops.Tanh, ops.HardSwish, ops.LeakyRelu, ops.PRelu, ops.Gelu),
    *(ops.Abs, ops.Exp, ops.SquaredDifference),
)
"""TFLite has integer kernels for these, whose results have a scale of their own."""
KEEPING_SCALE = (
    *(ops.Reshape, ops.Transpose, ops.Slice, ops.Gather, ops.Pad, ops.Broadcast, ops.Clip),
    *(ops.MaxPool2D, ops.AveragePool2D, ops.Resize2D, ops.ReduceExtreme),
)
"""These have integer kernels too, but their results keep the scale of their input."""
MAX_MAGNITUDE = 1e9
"""A tensor that reaches past it holds a mask's stand-in for infinity, which no scale can serve."""
MIN_TABLE_SIZE = 1024
"""Where activations stay float, smaller weights do too: they cost accuracy and save nothing."""


def is_layer(node: Node) -> bool:
    """Whether it makes new numbers, as against moving those that another has rounded."""
    return isinstance(node.op, COMPUTING) or has_large_weights(node)


def is_real(value: Value) -> bool:
    return value.dtype == float32


def layer_output(node: Node) -> Value:
    """A layer includes the clamp that follows it."""
    user = node.outputs[0].only_user
    return user.output if user and isinstance(user.op, ops.Clip) else node.outputs[0]


def select_layers(graph: Graph, patterns: Iterable[str | int]) -> list[Node]:
    """By index, name or kind in the file, or by the name of the result. `*` and `?` are wild."""
    names = {node: _names_of(node) for node in graph.nodes if node.outputs}
    chosen: list[Node] = []
    for pattern in map(str, patterns):
        found = [node for node, keys in names.items() if pattern in keys]
        if not found:  # only now, as a name may itself hold brackets or a star
            found = [node for node, keys in names.items() if fnmatch.filter(keys, pattern)]
        if not found:
            known = dict.fromkeys(key for keys in names.values() for key in keys)
            raise ConfigError(unknown("layer", pattern, known))
        chosen += found
    return chosen


def _names_of(node: Node) -> list[str]:
    in_file = [key for origin in node.origins for key in selectors(origin) if key]
    results = [*node.outputs, layer_output(node)]
    return [*in_file, *(label.name for value in results for label in value.labels), node.op.kind]


def has_large_weights(node: Node) -> bool:
    """Whether it is a layer for the schemes that leave activations in float."""
    if isinstance(node.op, ops.Weighted) and node.inputs[2].data is not None:
        table = node.inputs[1]
    elif isinstance(node.op, ops.Gather):
        table = node.inputs[0]
    else:
        return False
    if table.data is None or not is_real(table):
        return False
    return table.data.size >= MIN_TABLE_SIZE and is_bounded(table.data)


def is_bounded(numbers: Array) -> bool:
    return bool(np.abs(numbers).max(initial=0) < MAX_MAGNITUDE)
