"""Computes the end of a decoder for the last token alone, as only its logits are needed."""

from nnweave import compose, ops
from nnweave.ir import Builder, Node, Value, require

_TOKEN_AXIS = 1


def last_token(b: Builder, logits: Value, others: list[Value]) -> Value:
    """The last row of `[1, tokens, vocabulary]`. `others` are the graph's other outputs.

    The cut moves up through all that treats each token by itself and serves only the logits: the
    output layer, and most of the last block. The old nodes are left unused.
    """
    require(logits.rank == 3, f"the logits must be [batch, tokens, vocabulary], but are {logits}")
    tokens = logits.shape[_TOKEN_AXIS]
    if tokens == 1:
        return logits
    moved: dict[Node, None] = {}
    needed = set(others)
    for node in reversed(b.graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.op.binds:
            needed.update(node.inputs)
        elif any(y is logits or not moved.keys().isdisjoint(y.users) for y in node.outputs):
            if _is_per_token(node) and node.output.shape[_TOKEN_AXIS] == tokens:
                moved[node] = None
            else:
                needed.update(node.inputs)
    rows: dict[Value, Value] = {}

    def last_row(x: Value) -> Value:
        if x not in rows:
            axis = x.rank - 2  # operands broadcast from the end
            rows[x] = compose.narrow(b, x, axis, tokens - 1, 1) if x.shape[axis] == tokens else x
        return rows[x]

    for node in reversed(moved):
        with b.source(*node.origins):
            count = len(node.inputs) if isinstance(node.op, ops.Elementwise) else 1
            cut = (last_row(x) if x.rank > 1 else x for x in node.inputs[:count])
            rows[node.output] = b.add(node.op, *cut, *node.inputs[count:])
    return last_row(logits)


def _is_per_token(node: Node) -> bool:
    if len(node.outputs) != 1 or node.output.rank != 3:
        return False
    if isinstance(node.op, ops.Reduce):
        return node.op.axes == (2,)
    return isinstance(node.op, ops.Elementwise | ops.FullyConnected | ops.MatMul | ops.Normalize)
