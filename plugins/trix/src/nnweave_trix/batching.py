"""Finds what can run one sample at a time, so that a batch can be cut among the devices."""

from dataclasses import replace

from nnweave import ops
from nnweave.ir import Dim, Graph, Node, Operator, TensorType, Value


def batch_of(node: Node) -> Dim | None:
    """The size of axis 0, if each row of the result needs only that row of the computed inputs."""
    tensors = [node.output, *(value for value in node.inputs if value.data is None)]
    if len(tensors) == 1 or not all(value.rank for value in tensors):
        return None
    batch = node.output.shape[0]
    fits = all(value.shape[0] == batch and _sample(value.type).is_static for value in tensors)
    return batch if fits and _keeps_rows_apart(node) and not _sample_op(node.op).symbols else None


def one_sample(graph: Graph) -> Graph:
    """For a graph whose nodes all have the same `batch_of`."""
    copies = {value: Value(_sample(value.type)) for value in graph.inputs}
    single = Graph(graph.name, inputs=list(copies.values()))
    for node in graph.nodes:
        for value in node.inputs:
            copies.setdefault(value, Value(value.type, value.data))
        inputs = [copies[value] for value in node.inputs]
        result = _sample(node.output.type)
        single.nodes.append(Node(_sample_op(node.op), inputs, [result], node.origins))
        copies[node.output] = single.nodes[-1].output
    single.set_outputs(copies.get(value, value) for value in graph.outputs)
    return single


def _keeps_rows_apart(node: Node) -> bool:
    rank = node.output.rank
    constants = [x for x in node.inputs if x.data is not None]
    match op := node.op:
        case ops.Elementwise():
            rows_share_constants = all(x.rank < rank or x.shape[0] == 1 for x in constants)
            rows_line_up = all(x.rank == rank for x in node.inputs if x.data is None)
            return rows_share_constants and rows_line_up
        case ops.FullyConnected():
            return rank > 1
        case ops.Reduce():
            return 0 not in op.axes
        case ops.Softmax():
            return op.axis != 0
        case ops.Concat():
            return op.axis != 0 and not constants
        case ops.Transpose():
            return op.perm[0] == 0
        case ops.Pad():
            return op.pads[0] == (0, 0)
        case ops.Slice():
            return (op.starts[0], op.steps[0]) == (0, 1)
    return isinstance(op, ops.Windowed | ops.Resize2D | ops.Reshape)


def _sample(type_: TensorType) -> TensorType:
    return type_.with_shape((1, *type_.shape[1:]))


def _sample_op(op: Operator) -> Operator:
    match op:
        case ops.Reshape():
            return replace(op, shape=(1, *op.shape[1:]))
        case ops.Slice():
            return replace(op, sizes=(1, *op.sizes[1:]))
    return op
