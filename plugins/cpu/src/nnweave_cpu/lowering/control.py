"""Lowers loops of known length, and branches whose results have the same shapes."""

from collections.abc import Callable
from dataclasses import replace

from nnweave import ops
from nnweave.compiler import LaunchLoop, View, fresh_view
from nnweave.ir import Node
from nnweave_cpu.lowering.context import Context


def lower_scan(c: Context, node: Node, lower: Callable[[Context], None]) -> None:
    """The carried tensors stay in one place; the body writes their successors beside them."""
    op = node.op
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
    lower(body)
    body.nodes = c.nodes
    for value, source, target in zip(carried, following, current, strict=True):
        body.copy(value, source, target)
    c.steps.append(LaunchLoop(op.steps, c.counter, body.steps))


def lower_if(c: Context, node: Node, lower: Callable[[Context], None]) -> None:
    """Both branches are in the table and write to the same places; their kernels test the flag."""
    op = node.op
    assert isinstance(op, ops.If)
    flag, *operands = map(c.view_of, node.inputs)
    results = [c.destination(value) for value in node.outputs]
    for graph, wanted in ((op.then, True), (op.otherwise, False)):
        conditions = (*c.conditions, (flag.access, wanted))
        branch = replace(c, graph=graph, inputs=operands, outputs=results, conditions=conditions)
        lower(branch)
        c.steps += branch.steps
