"""If, Loop and Scan."""

from collections.abc import Sequence

import numpy as np

from nnweave import compose, ops
from nnweave.compose import Values
from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import Builder, Value, require
from nnweave_onnx.context import Converter, NodeContext, Results
from nnweave_onnx.elements import Tensor

BRANCHES = "then_branch", "else_branch"


class RanksDiffer(Exception):
    """An `If` cannot be built by itself, since data decides the rank of a result."""


class _Body:
    """A subgraph, which keeps the file's types for the outputs of its last tracing."""

    def __init__(self, c: NodeContext, attribute: str) -> None:
        self._call = c
        self._attribute = attribute
        self._graph = c.graph(attribute)
        self.outputs: list[Tensor] = []

    def __call__(self, b: Builder, inputs: Sequence[Tensor] = ()) -> list[Value]:
        scope = self._call.scope.nested(b, self._call.index, self._attribute)
        self.outputs = scope.run_graph(self._graph, inputs)
        return [tensor.value for tensor in self.outputs]


def typed(values: Sequence[Value], like: Sequence[Tensor | None]) -> list[Tensor]:
    """The values under the types of `like`. What a sequence holds may differ in size each time."""
    require(len(values) == len(like), f"{len(like)} tensors are needed, not {len(values)}")
    tensors = []
    for value, other in zip(values, like, strict=True):
        if other is None:
            raise ModelError("a carried or scanned input is missing")
        boxed = other.boxed
        if boxed is not None:
            from nnweave_onnx.onnx_types import without_sizes

            boxed = without_sizes(boxed)
        tensors.append(Tensor(value, other.element, boxed))
    return tensors


def differ_in_rank(a: Tensor, b: Tensor) -> bool:
    """A rank that is unknown differs even from itself."""
    are_tensors = all(x.boxed is None or x.boxed.HasField("tensor_type") for x in (a, b))
    return are_tensors and (
        a.value.rank != b.value.rank or a.boxed is not None or b.boxed is not None
    )


def if_(c: NodeContext, condition: Value) -> Results:
    then, otherwise = (_Body(c, attribute) for attribute in BRANCHES)

    def compared(b: Builder) -> list[Value]:
        values = otherwise(b)
        if any(map(differ_in_rank, then.outputs, otherwise.outputs)):
            raise RanksDiffer
        return values

    results = compose.if_(c.b, condition, then, compared)
    return typed(results, then.outputs or otherwise.outputs)


def loop(
    c: NodeContext, limit: Value | None = None, condition: Value | None = None, *carried: Value
) -> Results:
    body = _Body(c, "body")
    count = len(carried)
    yes = c.b.constant(True)

    def proceed(b: Builder, index: Value, flag: Value) -> Value:
        flag = yes if condition is None else compose.reshape(b, flag, ())
        if limit is None:
            return flag
        return b.add(ops.And(), flag, b.add(ops.Less(), index, compose.reshape(b, limit, ())))

    def iteration(b: Builder, values: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        index, *current = values
        counters = []
        for x, info in zip((index, yes), c.graph("body").input, strict=False):
            rank = len(info.type.tensor_type.shape.dim)  # a body may take these two as vectors
            counters.append(Tensor(compose.with_rank(b, x, rank), x.dtype.name))
        outputs = body(b, [*counters, *typed(current, c.inputs[2:])])
        require(len(outputs) > count, f"the body must give at least {count + 1} outputs")
        index = compose.apply(b, ops.Add(), index, 1)
        again = outputs[0]
        after = outputs[1 : count + 1]
        rows = outputs[count + 1 :]
        return proceed(b, index, again), [index, *after], rows

    zero = c.b.constant(0, np.int64)
    start = proceed(c.b, zero, condition or yes)
    last, stacked = compose.while_(c.b, start, iteration, [zero, *carried])
    return typed([*last[1:], *stacked], body.outputs[1:])


def scan(c: NodeContext, first: Value | None, *others: Value) -> Results:
    """Before opset 9, the first input is `sequence_lens`, and all the others have a batch axis."""
    batched = c.opset < 9
    if batched and first is not None:
        raise UnsupportedError("sequence_lens is not supported; export with opset 9 or later")
    body = _Body(c, "body")
    like = c.inputs[1:] if batched else c.inputs
    operands = [x for x in (first, *others) if x is not None]
    count = len(operands) - c.integer("num_scan_inputs")
    require(0 <= count < len(operands), f"num_scan_inputs must be 1 to {len(operands)}")

    def step(b: Builder, carried: list[Value], rows: list[Value]) -> tuple[Values, Values]:
        outputs = body(b, typed([*carried, *rows], like))
        return outputs[:count], outputs[count:]

    def run(b: Builder, operands: list[Value]) -> list[Value]:
        scanned = [
            compose.flip(b, compose.move_axis(b, x, axis, 0), [0] if backwards else [])
            for x, axis, backwards in _with_layout(c, "input", operands[count:])
        ]
        last, stacked = compose.scan(b, step, operands[:count], scanned)
        return last + [
            compose.move_axis(b, compose.flip(b, y, [0] if backwards else []), 0, axis)
            for y, axis, backwards in _with_layout(c, "output", stacked)
        ]

    if batched:
        _, results = compose.scan(c.b, lambda b, _, rows: ([], run(b, rows)), [], operands)
    else:
        results = run(c.b, operands)
    return typed(results, body.outputs)


def _with_layout(c: NodeContext, side: str, values: list[Value]) -> list[tuple[Value, int, bool]]:
    """Each scanned input or output, with its axis and whether it runs backwards."""
    order = "directions" if c.opset < 9 and side == "input" else f"scan_{side}_directions"
    zeros = (0,) * len(values)
    axes = c.integers(f"scan_{side}_axes", ()) or zeros
    directions = c.integers(order, ()) or zeros
    require(len(axes) == len(directions) == len(values), f"each {side} needs an axis and direction")
    return list(zip(values, axes, map(bool, directions), strict=True))


OPERATORS: dict[str, Converter] = {"If": if_, "Loop": loop, "Scan": scan}
