"""The oracle: runs a graph as it stands, with no rewrite, plan or backend in between."""

import copy
from collections.abc import Container, Mapping, Sequence

import numpy as np

from nnweave import ops
from nnweave.ir import Array, Bindings, Dim, Evaluator, Expr, Graph, Node, Value
from nnweave.ir.dims import static


def interpret(
    graph: Graph,
    arrays: Sequence[Array],
    evaluate: Evaluator,
    outer_sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """The graph's outputs. Every result must have its declared type, and every guard must hold."""
    scope = _Scope(evaluate, dict(outer_sizes or {}))
    scope.define(graph.inputs, arrays, binds=[dim for x in graph.inputs for dim in x.shape])
    for node in graph.nodes:
        scope.define(node.outputs, scope.run(node), node.op.binds)
    for guard in graph.guards:
        is_unbound = not guard.symbols <= scope.sizes.keys()
        assert is_unbound or guard.holds(Bindings(scope.sizes)), guard.complaint()
    return scope.read(graph.outputs)


class _Scope:
    def __init__(self, evaluate: Evaluator, sizes: dict[str, int]) -> None:
        self.evaluate, self.sizes = evaluate, sizes
        self.arrays: dict[Value, Array] = {}

    def read(self, values: Sequence[Value]) -> list[Array]:
        return [self.arrays[value] if value.data is None else value.data for value in values]

    def define(
        self, values: Sequence[Value], arrays: Sequence[Array], binds: Container[Dim]
    ) -> None:
        for value, array in zip(values, arrays, strict=True):
            for dim, size in zip(value.shape, array.shape, strict=True):
                if isinstance(dim, Expr) and dim.name and dim in binds:
                    self.sizes[dim.name] = size
            declared = value.dtype, Bindings(self.sizes).shape(value.shape)
            assert (array.dtype, array.shape) == declared, f"{value} is {array.dtype}{array.shape}"
            self.arrays[value] = array

    def run(self, node: Node) -> Sequence[Array]:
        arrays, resolved = self.read(node.inputs), copy.copy(node)
        resolved.op = op = node.op.resolved(Bindings(self.sizes))
        match op:
            case ops.ReadDims():
                self.sizes.update(
                    zip(map(str, op.targets), arrays[0].ravel().tolist(), strict=True)
                )
                return ()
            case ops.If():
                return self._call(op.then if arrays[0] else op.otherwise, arrays[1:])
            case ops.While():
                return self._while(op, arrays)
            case ops.Scan():
                return self._scan(op, arrays)
            case ops.Custom():
                return op.function(*arrays)
        return self.evaluate(resolved, arrays)

    def _call(self, body: Graph, arrays: Sequence[Array]) -> list[Array]:
        return interpret(body, arrays, self.evaluate, self.sizes)

    def _while(self, op: ops.While, arrays: list[Array]) -> list[Array]:
        count, steps = len(op.results) - op.stacked, []
        again, *operands = arrays
        while again:
            again, *results = self._call(op.body, operands)
            operands[:count] = results[:count]
            steps.append(results[count:])
        return operands[:count] + self._stacked(steps, op.body.outputs[1 + count :])

    def _scan(self, op: ops.Scan, arrays: list[Array]) -> list[Array]:
        direction, end = -1 if op.reverse else 1, op.carried + op.scanned
        carried, steps = arrays[: op.carried], []
        for step in range(*static([op.steps]))[::direction]:
            rows = [x[step, ...] for x in arrays[op.carried : end]]
            results = self._call(op.body, [*carried, *rows, *arrays[end:]])
            carried = results[: op.carried]
            steps.append(results[op.carried :])
        return carried + self._stacked(steps[::direction], op.body.outputs[op.carried :])

    def _stacked(self, steps: list[list[Array]], rows: Sequence[Value]) -> list[Array]:
        if steps:
            return [np.stack(column) for column in zip(*steps, strict=True)]
        return [np.zeros((0, *Bindings(self.sizes).shape(row.shape)), row.dtype) for row in rows]
