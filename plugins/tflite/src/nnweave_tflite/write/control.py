"""Rules for branches, loops and the one custom operator that the format's runtimes know."""

from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Graph, Operator, TensorType, Value, int32
from nnweave_tflite.read.operators.control import if_assigned
from nnweave_tflite.suppression import PostProcess
from nnweave_tflite.write.lowering import Inexpressible, Lowering, Rule, demand, numbers

Step = Callable[[Lowering, list[Value]], Sequence[Value]]


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def if_(
    w: Lowering, op: ops.If, _results: object, condition: Value, *operands: Value
) -> Sequence[Value]:
    def branch(graph: Graph) -> Graph:
        return w.function(
            _types(operands), lambda inner, xs: inner.inline(graph, xs), is_branch=True
        )

    options = {"then_subgraph_index": branch(op.then), "else_subgraph_index": branch(op.otherwise)}
    return w.native_all("IF", op.results, [condition, *operands], condition.type, options)


def _loop(
    w: Lowering, types: list[TensorType], inputs: Sequence[Value], test: Step, step: Step
) -> Sequence[Value]:
    """`step` gives the first few tensors anew; the format wants the rest passed on too."""

    def body(inner: Lowering, before: list[Value]) -> list[Value]:
        after = step(inner, before)
        return [*after, *before[len(after) :]]

    options = {
        "cond_subgraph_index": w.function(types, test),
        "body_subgraph_index": w.function(types, body),
    }
    return w.native_all("WHILE", types, inputs, typed_by=None, options=options)


def while_(
    w: Lowering, op: ops.While, _results: object, condition: Value, *operands: Value
) -> Sequence[Value]:
    demand(not op.stacked, "WHILE cannot collect a row from each iteration")

    def step(inner: Lowering, before: list[Value]) -> list[Value]:
        again, *carried = inner.inline(op.body, before[1:])
        return [compose.reshape(inner, again, condition.shape), *carried]

    types = [condition.type, *_types(op.body.inputs)]
    results = _loop(w, types, [condition, *operands], lambda _, inputs: inputs[:1], step)
    return results[1 : 1 + len(op.results)]


def scan(w: Lowering, op: ops.Scan, _results: object, *operands: Value) -> Sequence[Value]:
    """A counted loop. Rows are gathered from the inputs, and joined to the outputs so far."""
    (steps,) = numbers([op.steps])
    scanned = range(op.carried, op.carried + op.scanned)

    def run(inner: Lowering, values: Sequence[Value], row: Callable[[Value], Value]) -> list[Value]:
        arguments = [row(x) if at in scanned else x for at, x in enumerate(values)]
        results = inner.inline(op.body, arguments)
        rows = [compose.unsqueeze(inner, y, [0]) for y in results[op.carried :]]
        return [*results[: op.carried], *rows]

    if steps == 1:
        return run(w, operands, lambda x: compose.squeeze(w, x, [0]))
    stacks = [
        compose.full(w, (steps, *row.shape), 0, row.dtype, row.quant)
        for row in op.body.outputs[op.carried :]
    ]
    if steps == 0:
        return [*operands[: op.carried], *stacks]

    def test(inner: Lowering, inputs: list[Value]) -> list[Value]:
        return [compose.apply(inner, ops.Less(), inputs[0], steps)]

    def step(inner: Lowering, inputs: list[Value]) -> list[Value]:
        count = inputs[0]
        stacked = inputs[1 : 1 + len(stacks)]
        values = inputs[1 + len(stacks) :]
        index = compose.apply(inner, ops.Sub(), steps - 1, count) if op.reverse else count

        def row_of(x: Value) -> Value:
            return inner.native("GATHER", x.type.with_shape(x.shape[1:]), x, index)

        results = run(inner, values, row_of)
        filled = [
            _set_row(inner, stack, row, index)
            for stack, row in zip(stacked, results[op.carried :], strict=True)
        ]
        return [compose.apply(inner, ops.Add(), count, 1), *filled, *results[: op.carried]]

    inputs = [w.constant(0, int32), *stacks, *operands]
    _, *results = _loop(w, _types(inputs), inputs, test, step)
    return [*results[len(stacks) :][: op.carried], *results[: len(stacks)]]


def _set_row(w: Lowering, stack: Value, row: Value, index: Value) -> Value:
    start = w.add(ops.Mul(), index, w.constant(np.arange(stack.rank) == 0, int32))
    return w.native("DYNAMIC_UPDATE_SLICE", stack.type, stack, row, start)


def custom(w: Lowering, op: ops.Custom, _results: object, *inputs: Value) -> Sequence[Value]:
    if getattr(op.function, "func", None) is if_assigned:
        return inputs[1:]  # in the new file, a variable that nothing has assigned holds zeros
    if not isinstance(op.function, PostProcess):
        raise Inexpressible("it runs as a Python function")
    real = [w.add(ops.Dequantize(), x) if x.quant else x for x in inputs[:3]]
    options = asdict(op.function.options)
    return w.native_all(op.name, op.results, real, typed_by=None, options=options)


RULES: dict[type[Operator], Rule] = {
    ops.Custom: custom,
    ops.If: if_,
    ops.Scan: scan,
    ops.While: while_,
}
