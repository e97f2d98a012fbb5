"""A builder whose graphs hold only the format's own operators.

Each IR operator that is added goes through its rule, which adds either `Native` operators or
simpler IR operators.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, NoReturn, TypeAlias

import numpy as np

from nnweave import ops
from nnweave.errors import UnsupportedError
from nnweave.ir import (
    Array,
    Builder,
    Composite,
    Dim,
    Expr,
    Graph,
    Node,
    Operator,
    TensorType,
    Value,
    infer,
    int32,
    operator,
)
from nnweave_tflite.write.kernels import is_offset_int16, kernel_version
from nnweave_tflite.write.widening import in_wider_types

Rule: TypeAlias = Callable[..., Value | Sequence[Value]]
"""Takes the `Lowering`, the operator, its output type (a tuple if several) and its inputs."""

_FREE_SIZE = "it depends on a size that is free; fix the inputs' shapes"


@operator
class Native(Operator):
    """An operator of the file. An option that is a `Graph` becomes the index of a subgraph."""

    folds = False
    name: str
    options: dict[str, Any] = field(hash=False)
    version: int
    results: tuple[TensorType, ...]

    def infer(self, *_: TensorType) -> tuple[TensorType, ...]:
        return self.results


def is_native(value: Value, name: str) -> bool:
    return isinstance(value.op, Native) and value.op.name == name


def is_dequantized_constant(value: Value) -> bool:
    return is_native(value, "DEQUANTIZE") and value.operands[0].data is not None


class Inexpressible(Exception):
    """The format has no such operator, or no kernel for these types."""


def demand(condition: object, lack: str) -> None:
    if not condition:
        raise Inexpressible(lack)


def numbers(dims: Sequence[Dim]) -> list[int]:
    """Sizes that the file must state."""
    fixed = [dim for dim in dims if not isinstance(dim, Expr)]
    demand(len(fixed) == len(dims), _FREE_SIZE)
    return fixed


def never_evaluate(node: Node, arrays: Sequence[Array]) -> NoReturn:
    raise AssertionError(f"{node} was to be written, not folded")


class Lowering(Builder):
    """`refusals` collects what cannot be written, and is shared with subgraphs."""

    def __init__(self, rules: Mapping[type[Operator], Rule], refusals: list[str]) -> None:
        super().__init__(never_evaluate)
        self.rules, self.refusals = rules, refusals

    def add_all(self, op: Operator, *inputs: Value) -> tuple[Value, ...]:
        if isinstance(op, Native):
            return super().add_all(op, *inputs)
        with self.guarding():
            types = infer(op, [value.type for value in inputs])
        if isinstance(op, Composite):
            with self.guarding():
                return (op.decompose(self, *inputs),)
        demand(not isinstance(op, ops.ReadDims), "a shape depends on data")
        demand(not isinstance(op, ops.DimValues), _FREE_SIZE)
        demand(type(op) in self.rules, f"the format has nothing like {op.kind}")
        if all(type_.is_static and type_.size == 0 for type_ in types):  # kernels crash on these
            return tuple(Value(type_, np.empty(type_.static_shape, type_.dtype)) for type_ in types)
        is_undefined = isinstance(op, ops.Reduce | ops.Windowed) and inputs[0].type.size == 0
        demand(not is_undefined, "its input is empty")
        rule = self.rules[type(op)]
        try:
            results = rule(self, op, types[0] if len(types) == 1 else types, *inputs)
        except Inexpressible:
            if not (results := in_wider_types(self, op, types, inputs)):
                raise
        return (results,) if isinstance(results, Value) else tuple(results)

    def native(
        self, name: str, result: TensorType, *inputs: Value, version: int = 1, **options: Any
    ) -> Value:
        """Add an operator whose kernel is chosen by the type of its first input."""
        return self.native_all(name, [result], inputs, inputs[0].type, options, version)[0]

    def native_all(
        self,
        name: str,
        results: Sequence[TensorType],
        inputs: Sequence[Value],
        typed_by: TensorType | None,
        options: dict[str, Any],
        version: int = 1,
    ) -> tuple[Value, ...]:
        """Add an operator that must have a kernel for `typed_by`, if that is given."""
        if typed_by is not None:
            least = kernel_version(name, typed_by)
            demand(least, f"{name} cannot take {typed_by}")
            types = [*results, *(x.type for x in inputs)]
            demand(not any(map(is_offset_int16, types)), "int16 has no zero point")
            version = max(version, least or 1)
        return self.add_all(Native(name, options, version, tuple(results)), *inputs)

    def ints(self, dims: Sequence[Dim], shape: Sequence[int] = (-1,)) -> Value:
        return self.constant(np.array(numbers(dims), int32).reshape(shape))

    def function(
        self,
        types: Sequence[TensorType],
        body: Callable[[Lowering, list[Value]], Sequence[Value]],
        states: int = 0,
        is_branch: bool = False,
    ) -> Graph:
        """A graph of its own, whose outputs are distinct and computed, except the last `states`.

        A branch gives constants as they are. LiteRT would fold a copy of one ahead of the run, and
        then lose it as it points the branch's outputs to those of the IF.
        """
        inner = Lowering(self.rules, self.refusals)
        outputs: list[Value] = []
        results = body(inner, [inner.input(type_) for type_ in types])
        for value in results[: len(results) - states]:
            if is_branch and value.data is not None:
                outputs.append(Value(value.type, value.data))
            else:
                is_own = value.producer and value not in outputs
                outputs.append(value if is_own else inner.copy(value))
        return inner.finish([*outputs, *results[len(outputs) :]])

    def copy(self, x: Value) -> Value:
        return self.reshaped(x, x.type)

    def reshaped(self, x: Value, result: TensorType) -> Value:
        """The same bytes under another shape or quantization. One size may be free."""
        free = [axis for axis, dim in enumerate(result.shape) if isinstance(dim, Expr)]
        shape = numbers([-1 if [axis] == free else dim for axis, dim in enumerate(result.shape)])
        return self.native("RESHAPE", result, x, self.ints(shape), new_shape=shape)

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Lower a graph's nodes, keeping the names of its tensors, and return its outputs."""
        values = dict(zip(graph.inputs, arguments, strict=True))

        def lowered(old: Value) -> Value:
            if old not in values:
                values[old] = Value(old.type, old.data, labels=list(old.labels))
            return values[old]

        for node in graph.nodes:
            inputs = list(map(lowered, node.inputs))
            try:
                results = self.add_all(node.op, *inputs)
            except (Inexpressible, UnsupportedError) as lack:
                self.refusals.append(f"{node}: {lack}")
                results = tuple(Value(old.type) for old in node.outputs)
            for old, new in zip(node.outputs, results, strict=True):
                values[old] = new
                new.labels = new.labels or list(old.labels)
        return list(map(lowered, graph.outputs))
