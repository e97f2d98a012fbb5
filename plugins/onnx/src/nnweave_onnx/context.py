"""One node of the file, as a converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from nnweave import compose, ops
from nnweave.composites import Widen
from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Dim, Operator, Shape, TensorType, Value, int32, int64, require
from nnweave_onnx.attributes import REQUIRED, Attributes
from nnweave_onnx.elements import Element, Tensor
from nnweave_onnx.float_sizes import truncated_sizes
from nnweave_onnx.schema import Proto, operator_name, standard_domain
from nnweave_onnx.scope import Scope

Operand: TypeAlias = Value | float
Results: TypeAlias = Value | Tensor | Sequence[Value | Tensor | None]
Converter: TypeAlias = Callable[..., Results]
"""Takes the context and the inputs. Parameters for optional inputs default to `None`."""


class Declined(UnsupportedError):
    """This form of an operator has no place in the IR, but the reference fallback may run it."""


class LeftToFunction(Exception):
    """A converter leaves this form of its operator to the standard's definition in other ones."""


class NodeContext(Attributes):
    """A node's attributes and inputs, with shorthand for building."""

    def __init__(self, scope: Scope, node: Proto, index: int) -> None:
        super().__init__(node, scope.arguments, scope.decoder)
        self.scope, self.node, self.index = scope, node, index
        self.b = scope.b
        self.name = operator_name(node)
        self.opset = scope.opsets.get(standard_domain(node.domain), 1)
        self.inputs = [scope.find(name) if name else None for name in node.input]

    def wants(self, output: int) -> bool:
        """Whether the node names this optional output."""
        return output < len(self.node.output) and bool(self.node.output[output])

    def element(self, position: int) -> Element:
        """The file's element type for an input that is present."""
        tensor = self.inputs[position]
        assert tensor is not None
        return tensor.element

    def axis(self, x: Value, default: int = REQUIRED, name: str = "axis") -> int:
        return compose.axis_index(self.integer(name, default), x.rank)

    def known(self, value: Value, subject: str) -> Array:
        """The contents of an input that decides the graph's form."""
        if (data := self.b.try_known(value, floats=True)) is None:
            raise Declined(f"{subject} must not depend on data, but {value} does")
        return data

    def stored(self, value: Value) -> Array | None:
        """The contents of a constant, in the narrow type that the file has for it, if any."""
        if isinstance(value.op, Widen):
            return value.operands[0].data
        return self.scope.stored.get(value, value.data)

    def known_integers(self, value: Value, subject: str) -> tuple[int, ...]:
        require(value.dtype.kind in "iu", f"{subject} must be integers, but are {value}")
        return tuple(self.known(value, subject).ravel().tolist())

    def fixed(self, dim: Dim, subject: str) -> int:
        """A size that must be a number, for which the model is built again if need be."""
        return dim if isinstance(dim, int) else int(self.known(self.b.from_dims(dim), subject))

    def known_integer(self, value: Value, subject: str) -> int:
        (number,) = self.known_integers(self.reshape(value), subject)
        return number

    def dim(self, value: Value, subject: str) -> Dim:
        """The size or position that a tensor of one element holds."""
        require(value.type.size == 1, f"{subject} must be one number, but is {value}")
        return self.b.dims(value)[0]

    def axes(self, given: Value | None) -> tuple[int, ...] | None:
        """A list that was an attribute in early opsets and is an input in later ones."""
        return self.integers("axes", None) if given is None else self.known_integers(given, "axes")

    def apply(self, op: Operator, *operands: Operand) -> Value:
        return compose.apply(self.b, op, *operands)

    def in_python(
        self,
        function: Callable[..., Sequence[Array]],
        result: TensorType,
        *operands: Value,
        **options: Any,
    ) -> Value:
        """Add a node that calls one of the functions of `python_values`."""
        op = ops.Custom(self.node.op_type, function, results=(result,), **options)
        return self.b.add(op, *operands)

    def add(self, a: Operand, b: Operand) -> Value:
        return self.apply(ops.Add(), a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.apply(ops.Sub(), a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.apply(ops.Mul(), a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        return self.apply(ops.Div(), a, b)

    def less(self, a: Operand, b: Operand) -> Value:
        return self.apply(ops.Less(), a, b)

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.apply(ops.Where(), condition, a, b)

    def add_optional(self, x: Value, bias: Value | None) -> Value:
        return x if bias is None else self.add(x, bias)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        """A size that was computed in floats becomes symbolic again."""
        to_size = x.dtype.kind == "f" and x.data is None and np.dtype(dtype) in (int32, int64)
        if to_size and (dims := truncated_sizes(self.b, x)) is not None:
            return self.b.from_dims(dims, dtype)
        return compose.cast(self.b, x, dtype)

    def reshape(self, x: Value, *shape: Dim) -> Value:
        """Only a literal -1 is special; the other sizes are real ones."""
        if -1 in shape:
            return compose.reshape(self.b, x, shape)
        return compose.reshape_to(self.b, x, shape)

    def transpose(self, x: Value, *perm: int) -> Value:
        return compose.transpose(self.b, x, perm)

    def along(self, x: Value, axis: int, rank: int) -> Value:
        return compose.along(self.b, x, axis, rank)

    def positions(self, shape: Shape, axis: int) -> Value:
        """Each element's index along `axis`, shaped to broadcast over `shape`."""
        return compose.indices_along(self.b, shape, axis)


def require_rank(x: Value, rank: int, subject: str) -> None:
    require(x.rank == rank, f"{subject} must have rank {rank}, but is {x}")


def require_rank_within(x: Value, subject: str, *, least: int, most: int | None = None) -> None:
    wanted = f"{least} to {most}" if most else f"{least} or more"
    require(least <= x.rank <= (most or x.rank), f"{subject} must have rank {wanted}, but is {x}")
