"""Lowers loops of known length, and branches whose results have the same shapes."""

from dataclasses import replace

from nnweave import ops
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.program import LaunchLoop
from nnweave.compiler.views import View, fresh_view


def lower_scan(c: Context, group: Group) -> None:
    """The carried tensors stay in one place; the body writes their successors beside them."""
    node, op = group.head, group.head.op
    assert isinstance(op, ops.Scan)
    carried, stacked = node.outputs[: op.carried], node.outputs[op.carried :]
    operands = [c.view_of(value) for value in node.inputs]
    scanned = operands[op.carried : op.carried + op.scanned]
    captured = operands[op.carried + op.scanned :]
    current = [c.copy(y, x, c.destination(y)) for y, x in zip(carried, operands, strict=False)]
    following = [fresh_view(view.encoding, view.shape) for view in current]

    def row(view: View) -> View:
        return (view.flipped(0) if op.reverse else view).row_by_counter(c.counter)

    body = replace(
        c,
        graph=op.body,
        inputs=[*current, *map(row, scanned), *captured],
        outputs=[*following, *(row(c.destination(value)) for value in stacked)],
        counter=c.counter + 1,
    )
    body.lower_graph()
    body.nodes = c.nodes
    for value, source, target in zip(carried, following, current, strict=True):
        body.copy(value, source, target)
    c.steps.append(LaunchLoop(op.steps, c.counter, body.steps))


def lower_if(c: Context, group: Group) -> None:
    """Both branches are launched and write to the same places; their kernels test the flag."""
    node, op = group.head, group.head.op
    assert isinstance(op, ops.If)
    flag, *operands = map(c.view_of, node.inputs)
    results = [c.destination(value) for value in node.outputs]
    for graph, wanted in ((op.then, True), (op.otherwise, False)):
        conditions = (*c.conditions, (flag.access, wanted))
        branch = replace(c, graph=graph, inputs=operands, outputs=results, conditions=conditions)
        branch.lower_graph()
        c.steps += branch.steps
