"""If, Loop and Scan. A body reads the tensors that do not change from the graph around it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx import helper

from nnweave import ops
from nnweave.ir import Graph, Operator, TensorType, bool_, int64
from nnweave_onnx.schema import Proto
from nnweave_onnx.write.graph import GraphWriter, Input, Operand, value_info

WriteGraph: TypeAlias = Callable[[GraphWriter, Graph, Sequence[str]], list[Operand]]
"""Writes a graph's nodes for the inputs of these names, and returns its outputs."""

_COUNTER, _FLAG = TensorType(int64, ()), TensorType(bool_, ())


def control_flow(
    g: GraphWriter, op: Operator, operands: Sequence[Operand], write: WriteGraph
) -> list[str]:
    def body(
        graph: Graph,
        outer: Sequence[Operand],
        before: Sequence[TensorType] = (),
        after: Sequence[TensorType] = (),
    ) -> Proto:
        """`before` and `after` are inputs that ONNX passes beside the graph's own."""
        inner, count = GraphWriter(g), len(graph.inputs) - len(outer)
        types = [*before, *(value.type for value in graph.inputs[:count]), *after]
        names = [g.tensor_names.unique("input") for _ in types]
        results = write(inner, graph, [*names[len(before) :][:count], *map(g.name, outer)])
        if isinstance(op, ops.While):
            results[0] = Operand(inner.add("Reshape", results[0], g.ints(())), _FLAG)
        # Each output must be a tensor of its own, which the body computes.
        outputs = [value_info(inner.add("Identity", y), y.type, sized=False) for y in results]
        inputs = [value_info(*each, sized=False) for each in zip(names, types, strict=True)]
        return helper.make_graph(inner.nodes, graph.name or "body", inputs, outputs)

    if isinstance(op, ops.If):
        then, otherwise = (body(branch, operands[1:]) for branch in (op.then, op.otherwise))
        return g.add_all(
            "If", operands[:1], len(op.results), then_branch=then, else_branch=otherwise
        )
    if isinstance(op, ops.While):
        end = 1 + len(op.results) - op.stacked
        step = body(op.body, operands[end:], before=[_COUNTER, _FLAG])
        flag = g.add("Reshape", operands[0], g.ints(()))
        return g.add_all("Loop", ["", flag, *operands[1:end]], len(op.results), body=step)
    assert isinstance(op, ops.Scan)
    end, scanned, rows = op.carried + op.scanned, op.scanned or 1, len(op.body.outputs) - op.carried
    given: list[Input] = [*operands[:end]]
    if not op.scanned:  # only a scanned input can say how many steps there are
        given.append(g.add("Range", *map(g.scalar, (0, op.steps, 1))))
    return g.add_all(
        "Scan",
        given,
        op.carried + rows,
        body=body(op.body, operands[end:], after=[] if op.scanned else [_COUNTER]),
        num_scan_inputs=scanned,
        scan_input_directions=[1] * scanned if op.reverse else None,
        scan_output_directions=[1] * rows if op.reverse and rows else None,
    )
