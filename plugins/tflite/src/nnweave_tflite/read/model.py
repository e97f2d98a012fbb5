"""A TFLite or Circle file as a model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ConfigError, UnsupportedError
from nnweave.formats import DEFAULT_SIGNATURE, FIRST_GRAPH, IModel, LoadOptions, TensorSpec
from nnweave.ir import Array, Builder, DType, TensorType, Value
from nnweave_tflite.format.flat import Record
from nnweave_tflite.format.types import DTYPES
from nnweave_tflite.read import metadata, operators
from nnweave_tflite.read.call import Reader
from nnweave_tflite.read.custom import user_reader
from nnweave_tflite.read.file import File, Operation
from nnweave_tflite.read.footprint import check_footprint
from nnweave_tflite.read.tensors import Tensor, pick
from nnweave_tflite.read.tracing import Tracer
from nnweave_tflite.read.variables import declare_variables


class FlatModel(IModel):
    """Inputs and outputs go by their tensors' names, or by a signature's if one is asked for."""

    def __init__(self, file: File, options: LoadOptions) -> None:
        self.file = file
        self._options, self._limits = options, options.limits
        self._signatures = {entry["signature_key"]: entry for entry in file.model["signature_defs"]}
        self.signatures = tuple(self._signatures)
        signature = None if options.signature is None else self._signatures.get(options.signature)
        self.index = self._subgraph_of(options.signature)
        self._entry = file.subgraph(self.index)
        self._custom = operators.CUSTOM | {
            name: user_reader(operator) for name, operator in options.custom_operators.items()
        }
        self._require_support()
        inputs = self._specs(self._entry.inputs, signature["inputs"] if signature else ())
        outputs = self._specs(self._entry.outputs, signature["outputs"] if signature else ())
        self.inputs, self.outputs = metadata.describe(file, self.index, inputs, outputs)

    def check_footprint(self) -> int:
        """The bytes that the weights and variables will take, which must be within the limits."""
        return check_footprint(self.file, self.index, self._limits)

    def other_graphs(self) -> list[IModel]:
        keys = self._other_subgraphs().values()
        return [FlatModel(self.file, replace(self._options, signature=key)) for key in keys]

    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        self.check_footprint()
        tracer = Tracer(self.file, self._reader, self._limits, b)
        others = sorted(self._other_subgraphs())
        variables = declare_variables(b, tracer, self._entry, map(self.file.subgraph, others))
        states = list(variables)
        arguments = [_enter(b, x, t) for x, t in zip(inputs, self._entry.inputs, strict=True)]
        results = tracer.trace(self.index, b, arguments, variables)
        for name in states:
            b.update_state(name, variables[name])
        return {
            spec.name: _leave(b, value, spec.dtype)
            for spec, value in zip(self.outputs, results, strict=True)
        }

    def _other_subgraphs(self) -> dict[int, str | None]:
        """Those that may run between this one's runs, each with a signature that names it."""
        keys = () if self._options.standalone else (None, *self.signatures)
        return {index: key for key in keys if (index := self._subgraph_of(key)) != self.index}

    def _subgraph_of(self, signature: str | None) -> int:
        key = DEFAULT_SIGNATURE if signature is None else signature
        if key in self._signatures:
            return int(self._signatures[key]["subgraph_index"])
        if signature in (None, FIRST_GRAPH):
            return 0
        known = ", ".join(map(repr, self.signatures)) or "none"
        raise ConfigError(f"the model has no signature {key!r}; it has {known}")

    def _specs(self, tensors: list[Tensor], signed: Sequence[Record]) -> list[TensorSpec]:
        names = defaultdict[Tensor, list[str]](list)  # a signature may give one tensor twice
        for entry in reversed(signed):
            names[pick(self._entry.tensors, entry["tensor_index"], "tensor")].append(entry["name"])
        specs = []
        for tensor in tensors:
            if tensor.type_name not in DTYPES:
                raise UnsupportedError(
                    f'the input or output "{tensor.name}" cannot be of type {tensor.type_name}'
                )
            name = names[tensor].pop() if names[tensor] else tensor.name
            specs.append(
                TensorSpec(name, DTYPES[tensor.type_name], tensor.free_shape, tensor.quant)
            )
        return distinctly_named(specs)

    def _table(self, operation: Operation) -> Mapping[str, Reader]:
        return self._custom if operation.is_custom else operators.BUILTIN

    def _reader(self, operation: Operation) -> Reader:
        return self._table(operation)[operation.origin.kind]

    def _require_support(self) -> None:
        missing = defaultdict[str, list[Operation]](list)
        for subgraph in self.file.reachable(self._entry):
            for operation in subgraph.operations:
                if operation.origin.kind not in self._table(operation):
                    missing[operation.origin.kind].append(operation)
        if not missing:
            return
        lines = []
        for first, *others in missing.values():
            line = f"  custom operator {first.origin}" if first.is_custom else f"  {first.origin}"
            lines.append(f"{line} and {len(others)} more" if others else line)
        if any(first.is_custom for first, *_ in missing.values()):
            lines.append("A custom operator can be supplied with `nnweave.custom_operator`.")
        raise UnsupportedError("\n".join(["these operators are not supported:", *lines]))


def distinctly_named(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    """A name that is empty or taken gains its position."""
    named: dict[str, TensorSpec] = {}
    for position, spec in enumerate(specs):
        name = spec.name
        while not name or name in named:
            name += f"#{position}"
        named[name] = replace(spec, name=name)
    return list(named.values())


def _as_parts(x: Array) -> list[Array]:
    return [np.stack([x.real, x.imag], axis=-1)]


def _as_complex(dtype: DType, parts: Array) -> list[Array]:
    return [np.ascontiguousarray(parts).view(dtype)[..., 0]]


def _enter(b: Builder, x: Value, tensor: Tensor) -> Value:
    """An input in the type that the IR computes it in."""
    if not tensor.is_complex:
        return compose.cast(b, x, tensor.dtype)
    results = (TensorType(tensor.dtype, (*x.shape, 2)),)
    return b.add(ops.Custom("ComplexParts", _as_parts, results=results), x)


def _leave(b: Builder, y: Value, dtype: DType) -> Value:
    if dtype.kind != "c":
        return compose.cast(b, y, dtype)
    results = (TensorType(dtype, y.shape[:-1]),)
    return b.add(ops.Custom("Complex", partial(_as_complex, dtype), results=results), y)
