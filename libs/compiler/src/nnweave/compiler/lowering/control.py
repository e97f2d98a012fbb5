"""Lowers loops and branches whose shapes do not depend on the way that they go."""

from collections.abc import Sequence
from dataclasses import replace

from nnweave import ops
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.program import LaunchLoop
from nnweave.compiler.views import Address, Encoding, View, fresh_view
from nnweave.ir import Node, Value, bool_


def lower_scan(c: Context, group: Group) -> None:
    """The carried tensors stay in one place; the body writes their successors beside them."""
    node, op = group.head, group.head.op_as(ops.Scan)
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
    _carry(body, c.nodes, carried, following, current)
    c.steps.append(LaunchLoop(op.steps, c.counter, body.steps))


def lower_while(c: Context, group: Group) -> None:
    """The flag is carried like a tensor. The body is launched at least once, so it tests it too."""
    node, op = group.head, group.head.op_as(ops.While)
    condition, *operands = node.inputs
    flag = fresh_view(Encoding(bool_), ())
    if c.conditions:  # a loop that is not reached must still end
        always = replace(c, conditions=())
        always.nodes = c.nodes
        always.fill(condition, flag, False)
        c.steps += always.steps
    c.copy(condition, c.view_of(condition), flag.broadcast(condition.shape))
    views = [c.view_of(value) for value in operands]
    current = [c.copy(y, x, c.destination(y)) for y, x in zip(node.outputs, views, strict=False)]
    again = op.body.outputs[0]
    targets = [*current, flag.broadcast(again.shape)]
    following = [fresh_view(view.encoding, view.shape) for view in targets]
    body = replace(
        c,
        graph=op.body,
        inputs=[*current, *views[len(current) :]],
        outputs=[following[-1], *following[:-1]],
        counter=c.counter + 1,
        conditions=(*c.conditions, (flag.access, True)),
    )
    body.lower_graph()
    _carry(body, c.nodes, [*node.outputs, again], following, targets)
    assert isinstance(flag.address, Address)
    c.steps.append(LaunchLoop(1, c.counter, body.steps, flag.address.buffer))


def _carry(
    body: Context, nodes: Sequence[Node], values: Sequence[Value], new: list[View], old: list[View]
) -> None:
    body.nodes = nodes
    for value, source, target in zip(values, new, old, strict=True):
        body.copy(value, source, target)


def lower_if(c: Context, group: Group) -> None:
    """Both branches are launched and write to the same places; their kernels test the flag."""
    node, op = group.head, group.head.op_as(ops.If)
    flag, *operands = map(c.view_of, node.inputs)
    results = [c.destination(value) for value in node.outputs]
    for graph, wanted in ((op.then, True), (op.otherwise, False)):
        conditions = (*c.conditions, (flag.access, wanted))
        branch = replace(c, graph=graph, inputs=operands, outputs=results, conditions=conditions)
        branch.lower_graph()
        c.steps += branch.steps
