"""A builder whose graphs hold only the format's own operators.

Each IR operator that is added goes through its rule, which adds either `Native` operators or
simpler IR operators.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np

from nnweave import compose, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Builder, Dim, Expr, Graph, Node, Operator, TensorType, Value, operator
from nnweave.ir.types import float32, int32
from nnweave.ir.verify import infer
from nnweave_tflite.write.kernels import is_offset_int16, kernel_version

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


def _never_evaluate(node: Node, arrays: Sequence[Array]) -> NoReturn:
    raise AssertionError(f"{node} was to be written, not folded")


class Lowering(Builder):
    """`refusals` collects what cannot be written, and is shared with subgraphs."""

    def __init__(self, rules: Mapping[type[Operator], Rule], refusals: list[str]) -> None:
        super().__init__(_never_evaluate)
        self.rules, self.refusals = rules, refusals

    def add_all(self, op: Operator, *inputs: Value) -> tuple[Value, ...]:
        if isinstance(op, Native):
            return super().add_all(op, *inputs)
        with self.guarding():
            types = infer(op, [value.type for value in inputs])
        demand(not isinstance(op, ops.ReadDims), "a shape depends on data")
        demand(not isinstance(op, ops.DimValues), _FREE_SIZE)
        demand(type(op) in self.rules, f"the format has nothing like {op.kind}")
        if all(type_.is_static and type_.size == 0 for type_ in types):  # kernels crash on these
            return tuple(Value(type_, np.empty(type_.static_shape, type_.dtype)) for type_ in types)
        is_undefined = isinstance(op, ops.Reduce | ops.Windowed) and inputs[0].type.size == 0
        demand(not is_undefined, "its input is empty")
        try:
            results = self.rules[type(op)](
                self, op, types[0] if len(types) == 1 else types, *inputs
            )
        except Inexpressible:
            if not (results := self._in_wider_types(op, types, inputs)):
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
        self, types: Sequence[TensorType], body: Callable[[Lowering, list[Value]], Sequence[Value]]
    ) -> Graph:
        """A graph of its own, whose outputs are all distinct and computed."""
        inner = Lowering(self.rules, self.refusals)
        outputs: list[Value] = []
        for value in body(inner, [inner.input(type_) for type_ in types]):
            is_own = value.producer and value not in outputs
            outputs.append(value if is_own else inner.copy(value))
        return inner.finish(outputs)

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
                values[old], new.labels = new, new.labels or list(old.labels)
        return list(map(lowered, graph.outputs))

    def _in_wider_types(
        self, op: Operator, types: Sequence[TensorType], inputs: Sequence[Value]
    ) -> list[Value]:
        """Compute quantized tensors in float32, and narrow integers and booleans in int32."""
        if isinstance(op, ops.Opaque | ops.Scan | ops.Quantize | ops.Dequantize | ops.Reinterpret):
            return []
        if any(x.quant for x in inputs):
            if isinstance(op, ops.Linear) and inputs[0].quant and not op.quant:
                return []  # float32 cannot hold every sum
            results = self.add_all(*self._dequantized(op, inputs))
            return [
                self.add(ops.Quantize(type_.dtype, type_.quant), y) if type_.quant else y
                for y, type_ in zip(results, types, strict=True)
            ]
        kept = 1 if isinstance(op, ops.Where) else 0  # its condition stays a boolean
        narrow = [x.dtype.kind in "biu" and x.dtype.itemsize < 4 for x in inputs[kept:]]
        if not any(narrow) or isinstance(op, ops.Cast | ops.NonZero | ops.Pow):
            return []
        wide = [
            compose.cast(self, x, int32) if is_narrow else x
            for x, is_narrow in zip(inputs[kept:], narrow, strict=True)
        ]
        results = self.add_all(op, *inputs[:kept], *wide)
        return [compose.cast(self, y, t.dtype) for y, t in zip(results, types, strict=True)]

    def _dequantized(self, op: Operator, inputs: Sequence[Value]) -> tuple[Any, ...]:
        x = inputs[0]
        real = [self.add(ops.Dequantize(), value) if value.quant else value for value in inputs]
        changes: dict[str, Any] = {key: None for key in ("quant", "dtype") if key in op.attributes}
        if isinstance(op, ops.Weighted) and x.quant:
            steps, bias = bias_scales(x, inputs[1]), compose.cast(self, inputs[2], float32)
            if bias.data is None:
                real[2] = self.add(ops.Mul(), bias, self.constant(steps, float32))
            else:
                real[2] = self.constant(bias.data * steps, float32)
        if isinstance(op, ops.Pad) and x.quant:
            changes["value"] = (op.value - x.quant.zero_point) * x.quant.scale
        return replace(op, **changes), *real


def bias_scales(x: Value, w: Value) -> Array:
    assert x.quant and w.quant
    return np.multiply(x.quant.scale, w.quant.scales)
