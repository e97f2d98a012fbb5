"""Finds the tensors whose channels can be rescaled without changing a graph's outputs."""

import math
from collections.abc import Iterator, Sequence

from nnweave import ops
from nnweave.ir import Graph, Node, Value, bounds
from nnweave_quantize.layers import is_real


def is_self_gate(node: Node) -> bool:
    """Whether it is an image's HardSwish, or the Sigmoid of its SiLU."""
    if not isinstance(node.op, ops.HardSwish | ops.Sigmoid) or node.output.rank != 4:
        return False
    user = node.output.only_user
    is_silu = user and isinstance(user.op, ops.Mul) and node.inputs[0] in user.inputs
    return isinstance(node.op, ops.HardSwish) or bool(is_silu)


def _carriers(node: Node) -> Sequence[Value]:
    """The operands whose channels' factors, if they all have the same, the result has too."""
    if not node.inputs or len(node.outputs) != 1 or not is_real(y := node.output) or not y.rank:
        return ()
    x, last = node.inputs[0], y.rank - 1
    computed = [value for value in node.inputs if value.data is None]
    match node.op:
        case ops.Clip(low=low, high=high):
            found = computed if low in (0, -math.inf) and high in (0, math.inf) else []
        case ops.Add() | ops.Sub() | ops.Maximum() | ops.Minimum():
            found = computed
        case ops.Mul() if len(set(computed)) == 2:  # the other is a gate, as in squeeze-excite
            gated = [v for v in computed if v.shape == y.shape and not _is_gate(v)]
            found = gated[:1]
        case ops.HardSwish() if is_self_gate(node):
            found = [x]
        case ops.LeakyRelu() | ops.PRelu() | ops.MaxPool2D() | ops.AveragePool2D() | ops.Reshape():
            found = [x]
        case ops.ReduceMean() | ops.ReduceSum() | ops.ReduceExtreme() | ops.Slice():
            found = [x] if not isinstance(node.op, ops.Slice) or node.op.steps[-1] == 1 else []
        case ops.Resize2D(crop=crop):
            found = [] if crop else [x]
        case ops.Pad(pads=pads, value=value):
            found = [x] if not value and pads[-1] == (0, 0) else []
        case ops.Transpose(perm=perm):
            found = [x] if perm[-1] == last else []
        case _:
            found = []
    return found if all(v.data is None and v.shape[-1:] == y.shape[-1:] for v in found) else ()


def _is_gate(value: Value) -> bool:
    op = value.op
    return isinstance(op, ops.Sigmoid | ops.Tanh) or (isinstance(op, ops.Clip) and op.high == 1)


def absorbs(node: Node | None) -> bool:
    """Whether its constants can take factors for the channels of its operand and of its result."""
    if node is None:
        return False
    if isinstance(node.op, ops.Weighted):
        _, w, bias = node.inputs
        return w.data is not None and bias.data is not None and is_real(w) and bool(w.only_user)
    computed = [value for value in node.inputs if value.data is None]
    is_scaling = isinstance(node.op, ops.Mul) and len(computed) == 1
    return is_scaling and computed[0].shape == node.output.shape


def free_groups(graph: Graph) -> Iterator[list[Value]]:
    """Tensors that must share their factors, where all that makes or reads them can undo those."""
    groups = {value: [value] for value in graph.values() if value.data is None}
    carriers = {node: _carriers(node) for node in graph.nodes}
    for node, operands in carriers.items():
        for x in operands:
            if (group := groups[x]) is not (other := groups[node.output]):
                group += other
                groups |= dict.fromkeys(other, group)

    def is_free(x: Value) -> bool:
        if x.is_output or not (x.producer and (carriers[x.producer] or absorbs(x.producer))):
            return False
        has_channels = is_real(x) and x.rank and isinstance(x.shape[-1], int) and x.shape[-1] > 1
        is_read_freely = all(
            absorbs(user) or is_self_gate(user) or len(places) == carriers[user].count(x)
            for user, places in x.users.items()
        )
        return bool(has_channels and is_read_freely and bounds(x.type.size)[0] > 0)

    for value, group in groups.items():
        if value is group[0] and all(map(is_free, group)):
            yield group
