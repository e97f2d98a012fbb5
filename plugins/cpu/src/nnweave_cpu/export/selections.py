"""Gives `NonMaxSuppression` and `NonZero` room for all the rows that they could choose.

That is right if all later operators keep those rows apart. A further output counts the real ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnweave import ImportedGraph, compose, ops
from nnweave.ir import Bindings, Builder, Evaluator, Expr, Node, Value, int32, product
from nnweave_cpu.lowering.private_ops import PaddedSelection


def with_fixed_rows(imported: ImportedGraph, evaluate: Evaluator) -> ImportedGraph:
    """The graph with fixed shapes, or as it was if something depends on the number of rows."""
    graph = imported.graph
    chosen = [n for n in graph.nodes if isinstance(n.op, ops.Selection) and _is_fixed(n.inputs)]
    later = (node for node in graph.nodes if node.symbols and node not in chosen)
    if not chosen or graph.states or not all(map(_keeps_rows_apart, later)):
        return imported
    sizes = Bindings({name: _most_rows(node) for node in chosen for name in node.symbols})
    if not all(guard.holds(sizes) for guard in graph.guards):
        return imported
    b = Builder(evaluate)
    copies = {x: b.input(x.type, x.name) for x in graph.inputs}
    counts = []

    def copy_of(x: Value) -> Value:
        return copies[x] if x.data is None else b.constant(x.data, quant=x.quant)

    for node in graph.nodes:
        inputs = list(map(copy_of, node.inputs))
        with b.source(*node.origins):
            if node in chosen:
                copies[node.output], count = _select(b, node, inputs)
                counts.append(count)
            else:
                copies.update(
                    zip(node.outputs, b.add_all(node.op.resolved(sizes), *inputs), strict=True)
                )
    return replace(
        imported,
        graph=b.finish([*map(copy_of, graph.outputs), *counts]),
        output_names=(
            *imported.output_names,
            *(f"rows of {n.output.name or n.op.kind}" for n in chosen),
        ),
    )


def _select(b: Builder, node: Node, inputs: Sequence[Value]) -> tuple[Value, Value]:
    """The spare rows are zeros, so that gathers by them stay in range."""
    room = _most_rows(node)
    rows, count = b.add_all(PaddedSelection(isinstance(node.op, ops.NonZero), room), *inputs)
    numbers = b.constant(np.arange(room)[:, None], int32)
    is_used = b.add(ops.Less(), numbers, compose.cast(b, count, int32))
    return compose.apply(b, ops.Where(), is_used, rows, 0), count


def _most_rows(node: Node) -> int:
    if isinstance(node.op, ops.NonZero):
        return math.prod(node.inputs[0].type.static_shape)
    _, scores, limit, *_ = node.inputs
    batch, classes, boxes = scores.type.static_shape
    return batch * classes * (boxes if limit.data is None else int(limit.data.clip(0, boxes)))


def _is_fixed(values: Sequence[Value]) -> bool:
    return all(x.type.is_static and x.type.size for x in values)


def _row_axes(x: Value) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if isinstance(size, Expr)]


def _keeps_rows_apart(node: Node) -> bool:
    """Whether each row of the results comes from that row of the operands alone."""
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
    counts = {v.shape[axis] for v in (*node.inputs, *node.outputs) for axis in _row_axes(v)}
    if x is None or len(_row_axes(y)) != 1 or len(counts) != 1 or len(node.symbols) != 1:
        return False
    (axis,), (count,), given = _row_axes(y), counts, _row_axes(x)
    if not (isinstance(count, Expr) and count.name):
        return False
    match op := node.op:
        case ops.Reshape():
            return product(x.shape[: given[0]]) == product(y.shape[:axis])
        case ops.Slice():
            is_whole = given == [axis] and (op.starts[axis], op.steps[axis]) == (0, 1)
            return is_whole and all(isinstance(start, int) for start in op.starts)
        case ops.AlongAxis() | ops.Concat() | ops.Gather():
            return op.axis not in given
        case ops.GatherND():
            return not given
    return isinstance(op, ops.Elementwise | ops.Transpose | ops.Broadcast | ops.Reduce)
