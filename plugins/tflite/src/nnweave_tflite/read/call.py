"""What the reader of one operator works with."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeAlias

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ModelError
from nnweave.formats import Limits
from nnweave.ir import (
    Builder,
    Dim,
    Expr,
    NeedsSpecialization,
    Operator,
    Quantization,
    Value,
    float32,
    require,
)
from nnweave.lazy import dataclass
from nnweave_tflite.read.file import File, Operation
from nnweave_tflite.read.tensors import Tensor
from nnweave_tflite.rows import ACTIVATIONS

Reader: TypeAlias = Callable[..., Value | Sequence[Value]]
"""Takes the call and its inputs. Only a parameter with a default may be left out."""

Variables: TypeAlias = dict[str, Value]
"""The present value of everything that lasts between runs, by name."""

_MAX_FORM_INTEGERS = 64  # a slice has at most one index for each old axis and each new one


class ITracer(ABC):
    """What a reader may ask of the walk that it is part of."""

    file: File
    limits: Limits
    root: Builder
    unchanging: Variables
    """The variables that nothing assigns after their initializer."""
    resized: dict[Tensor, str]
    """The state that stands in for each variable that the batch does not fit."""

    @abstractmethod
    def trace(
        self, index: int, b: Builder, arguments: Sequence[Value], variables: Variables
    ) -> list[Value]:
        """The outputs of a subgraph. Its assignments are made in `variables`."""


@dataclass(frozen=True)
class OperatorCall:
    """One operator of the file being written into the IR. Index it for its options."""

    b: Builder
    operation: Operation
    variables: Variables
    tracer: ITracer

    def __getitem__(self, option: str) -> Any:
        return self.operation.options[option]

    @property
    def output(self) -> Tensor:
        """The first output as the file declares it."""
        require(self.operation.outputs, "it has no output")
        return self.operation.outputs[0]

    @property
    def quant(self) -> Quantization | None:
        return self.output.quant

    def declared(self, position: int) -> Tensor:
        """An input as the file declares it."""
        tensor = self.operation.inputs[position]
        assert tensor
        return tensor

    def read(self, reader: Reader, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """Call a reader, once the inputs are known to fit its parameters."""
        least, most = _arity(reader)
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        if not least <= len(given) <= most:
            raise ModelError(f"it cannot take {len(given)} inputs")
        require(None not in given[:least], "an input that it needs is left out")
        results = reader(self, *given)
        return [results] if isinstance(results, Value) else results

    def apply(self, op: Operator, *operands: Value | float) -> Value:
        """Apply an operator; Python numbers take the tensors' type."""
        return compose.apply(self.b, op, *operands)

    def rank(self, x: Value) -> int:
        """The rank of the first input `x`, without the axis of a complex number's parts."""
        return x.rank - 1 if self.declared(0).is_complex else x.rank

    def ints(self, x: Value, subject: str) -> tuple[int, ...]:
        """Integers that decide the graph's form, such as axes."""
        require(x.dtype.kind in "iu", f"{subject} must be integers, but are {x}")
        require(fixed(x.type.size) <= _MAX_FORM_INTEGERS, f"{subject} cannot be as many as {x}")
        return tuple(self.b.known(x, subject).ravel().tolist())

    def axis(self, x: Value) -> int:
        values = self.ints(x, "the axis")
        require(len(values) == 1, f"the axis must be one number, but is {x}")
        return values[0]

    def dims(self, x: Value, count: int, subject: str) -> tuple[Dim, ...]:
        """Exactly `count` sizes or positions."""
        require(fixed(x.type.size) == count, f"{subject} must be {count} numbers, but is {x}")
        return self.b.dims(x)

    def shape(self, x: Value) -> tuple[Dim, ...]:
        """The shape that a tensor holds."""
        self.tracer.limits.check("rank", fixed(x.type.size), f"the shape in {x}")
        return self.b.dims(x)

    def pairs(self, x: Value, count: int, subject: str) -> tuple[tuple[Dim, Dim], ...]:
        """An amount before and after each of `count` axes."""
        dims = self.dims(x, 2 * count, subject)
        return tuple(zip(dims[::2], dims[1::2], strict=True))

    def stored(self, x: Value) -> Value:
        """The stored integers, without their quantization."""
        return self.b.add(ops.Reinterpret(x.dtype), x) if x.quant else x

    def real(self, x: Value) -> Value:
        """The real numbers that a tensor stands for."""
        return self.b.add(ops.Dequantize(), x) if x.quant else x

    def real_input(self, position: int, x: Value) -> Value:
        """As `real`, for an input that may be a wide integer with a scale, such as a bias."""
        if not x.quant and (quant := self.declared(position).stated_quant) and x.dtype.kind != "f":
            x = self.b.add(ops.Reinterpret(x.dtype, quant), x)
        return self.real(x)

    def indices(self, x: Value) -> Value:
        """Any integers as plain int32 or int64."""
        require(x.dtype.kind in "iu", f"indices must be integers, but are {x}")
        x = self.stored(x)
        return x if x.dtype == np.int64 else compose.cast(self.b, x, np.dtype(np.int32))

    def requantized(self, x: Value, like: Tensor | Value) -> Value:
        """The same real numbers under another tensor's quantization."""
        if not like.quant or x.quant == like.quant or not (x.quant or x.dtype == float32):
            return x
        return self.b.add(ops.Quantize(like.dtype, like.quant), x)

    def activation(self, b: Builder, x: Value) -> Value:
        """Apply the operator's fused activation, in the graph of `b`, such as a loop's body."""
        name = self.operation.options.get("activation", "NONE")
        if name in ACTIVATIONS:
            return b.add(ACTIVATIONS[name], x)
        if name == "TANH":
            return b.add(ops.Tanh(quant=x.quant), x)
        if name == "SIGN_BIT":
            return compose.cast(b, compose.apply(b, ops.Less(), x, 0), x.dtype)
        return x

    def activated(self, x: Value) -> Value:
        return self.activation(self.b, x)


def in_float(reader: Reader) -> Reader:
    """Run a reader on real numbers. Its results are quantized as the file declares them."""

    @wraps(reader)
    def read(call: OperatorCall, *inputs: Value | None) -> Value | Sequence[Value]:
        return reader(call, *(x and call.real_input(at, x) for at, x in enumerate(inputs)))

    return read


def fixed(dim: Dim) -> int:
    """A size that decides the graph's form."""
    if isinstance(dim, Expr):
        raise NeedsSpecialization(sizes=True)
    return dim


def present(inputs: Sequence[Value | None], subject: str = "an input") -> list[Value]:
    require(None not in inputs, f"{subject} is left out")
    return [value for value in inputs if value]


def require_rank(x: Value, rank: int, subject: str) -> None:
    require(x.rank == rank, f"{subject} must have rank {rank}, but is {x}")


@cache
def _arity(reader: Reader) -> tuple[int, float]:
    """The least and the most inputs that a reader takes."""
    _, *parameters = inspect.signature(reader).parameters.values()
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in named), math.inf if variadic else len(named)
