"""Walks a graph or function of the file, and hands each node to whatever can build it."""

from __future__ import annotations

import inspect
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import field, replace
from functools import cache
from typing import Self

from nnweave import CustomOperator
from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import NARROW_TYPES, Builder, ElementType, Value, require
from nnweave.lazy import dataclass
from nnweave_onnx.context import Converter, Declined, LeftToFunction, NodeContext, Results
from nnweave_onnx.declarations import declared_spec
from nnweave_onnx.elements import Tensor, constant, held_as, name_of
from nnweave_onnx.file import FALLBACK_OPTION, OnnxFile
from nnweave_onnx.operators import ALSO_FUNCTIONS, BOXED_INPUTS, OPERATORS, TAKE_ANY_ELEMENT, legacy
from nnweave_onnx.operators.control import RanksDiffer
from nnweave_onnx.ordering import Step, in_dependency_order
from nnweave_onnx.schema import Proto, opsets_of, standard_domain
from nnweave_onnx.scope import Scope


@dataclass(frozen=True, kw_only=True)
class Tracer(Scope):
    file: OnnxFile
    traced: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    """Counts nodes as they are built; the body of a loop within loops is built many times."""

    def nested(self, b: Builder, index: int, attribute: str) -> Self:
        numbers = self.file.subgraph_numbers
        number = None if self.number is None else numbers.get((self.number, index, attribute))
        return replace(self, b=b, names=self.names.new_child(), declared={}, number=number)

    def run_graph(self, graph: Proto, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Initializers that this scope has names for already are left out."""
        stored = (tensor for tensor in graph.initializer if tensor.name not in self.names.maps[0])
        arrays = {tensor.name: self.decoder.dense(tensor, packed=True) for tensor in stored}
        arrays |= {t.values.name: self.decoder.sparse(t) for t in graph.sparse_initializer}
        for name, array in arrays.items():
            weight = constant(self.b, array)
            self.define(name, weight)
            if array.ndim == 2 and ElementType.of(array.dtype) in NARROW_TYPES.values():
                self.stored[weight.value] = array
        names = [info.name for info in graph.input if info.name not in self.names.maps[0]]
        require(len(names) == len(inputs), f"the graph takes {names}, not {len(inputs)} inputs")
        self.names.update(zip(names, inputs, strict=True))
        self.declared.update((info.name, info) for info in (*graph.value_info, *graph.output))
        self.run_steps(in_dependency_order(graph.node), {info.name for info in graph.output})
        outputs = [tensor for info in graph.output if (tensor := self.find(info.name))]
        require(len(outputs) == len(graph.output), "an output is an input that was not given")
        return outputs

    def run_steps(self, steps: Sequence[Step], wanted: Set[str]) -> None:
        done = 0
        while done < len(steps):
            index, node = steps[done]
            try:
                with self.crediting(index, node):
                    self._run_node(node, index)
                done += 1
            except RanksDiffer:
                from nnweave_onnx.forks import run_forked

                done += run_forked(self, steps[done:], wanted)

    def _run_node(self, node: Proto, index: int) -> None:
        self.limits.check("nodes", next(self.traced), "building the model")
        c = NodeContext(self, node, index)
        results = self._build(c)
        if c.unread:
            raise UnsupportedError(
                f"{c.name} has no attribute {', '.join(map(repr, sorted(c.unread)))} that nnweave "
                f"knows in opset {c.opset}, and to ignore it could change the result"
            )
        produced = [results] if isinstance(results, Value | Tensor) else results
        for position, name in enumerate(node.output):
            if not name:
                continue
            if position >= len(produced) or (result := produced[position]) is None:
                raise UnsupportedError(f'{c.name} cannot give output {position}, "{name}"')
            self.define(name, result if isinstance(result, Tensor) else _like_input(result, c))

    def _build(self, c: NodeContext) -> Results:
        if (function := self.file.function(c.node)) is not None:
            return self._call_function(c, function, function.attribute_proto)
        is_replaceable = c.name not in OPERATORS or c.name in ALSO_FUNCTIONS
        if is_replaceable and (custom := self.file.custom_operator(c.node)):
            return self._call_custom(c, custom)
        try:
            return self._convert(c)
        except Declined as reason:
            if not self.file.use_reference:
                raise UnsupportedError(f"{reason}, and {FALLBACK_OPTION} is off") from reason
            from nnweave_onnx.fallback.node import through_reference

            return through_reference(c, reason)

    def _convert(self, c: NodeContext) -> Results:
        _decline_uncompiled_types(c)
        if converter := OPERATORS.get(c.name):
            with suppress(LeftToFunction):
                return self._call_converter(c, converter)
        from nnweave_onnx.standard import function_body

        return self._call_function(c, *function_body(c))

    def _call_converter(self, c: NodeContext, converter: Converter) -> Results:
        inputs = [tensor.value if tensor else None for tensor in c.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        is_legacy = c.opset < legacy.FIRST_MODERN_OPSET and not standard_domain(c.node.domain)
        if is_legacy:
            legacy.refuse_unsupported(c)
        _check_arity(converter, tuple(value is not None for value in inputs))
        try:
            return legacy.convert(c, converter, *inputs) if is_legacy else converter(c, *inputs)
        except (IndexError, OverflowError, ZeroDivisionError) as error:
            raise ModelError(f"its attributes do not fit its inputs {inputs}: {error}") from error

    def _call_function(self, c: NodeContext, function: Proto, defaults: Sequence[Proto]) -> Results:
        require(len(c.inputs) <= len(function.input), f"{c.name} has too many inputs")
        c.ignore(*function.attribute, *(attribute.name for attribute in defaults))
        given = dict(zip(function.input, c.inputs, strict=False))
        inner = replace(
            self,
            opsets={**self.opsets, **opsets_of(function)},
            names=ChainMap({name: given.get(name) for name in function.input}),
            declared={},
            arguments={attribute.name: attribute for attribute in defaults} | c.attributes,
            number=None,
        )
        inner.run_steps(in_dependency_order(function.node), set(function.output))
        return [inner.names.get(name) for name in function.output]

    def _call_custom(self, c: NodeContext, custom: CustomOperator) -> Results:
        specs = [declared_spec(self.declared.get(name)) for name in c.node.output]
        held = [spec and replace(spec, dtype=held_as(spec.dtype.name)) for spec in specs]
        attributes = {name: c.attribute(name) for name in c.attributes}
        return custom.apply(self.b, [t.value for t in c.inputs if t], attributes, held)


def _decline_uncompiled_types(c: NodeContext) -> None:
    for position, tensor in enumerate(c.inputs):
        if tensor is None:
            continue
        if tensor.boxed is not None and position not in BOXED_INPUTS.get(c.name, ()):
            raise Declined(f"{c.name} of {_kind_of_box(tensor)} is not compiled")
        if c.name not in TAKE_ANY_ELEMENT and tensor.value.dtype.kind in "Oc":
            raise Declined(f"{c.name} of strings or complex numbers is not compiled")


def _kind_of_box(tensor: Tensor) -> str:
    is_tensor = tensor.boxed is not None and tensor.boxed.HasField("tensor_type")
    return "a tensor of unknown rank" if is_tensor else "a sequence, map or optional"


def _like_input(value: Value, c: NodeContext) -> Tensor:
    """A result is as narrow in the file as the first input that is held in the same type."""
    alike = (tensor.element for tensor in c.inputs if tensor and tensor.value.dtype == value.dtype)
    return Tensor(value, next(alike, None) or name_of(value.dtype))


@cache
def _check_arity(converter: Converter, present: tuple[bool, ...]) -> None:
    """Hold the inputs to the converter's parameters; those that may be `None` are optional."""
    signature = inspect.signature(converter)
    try:
        bound = signature.bind(True, *present)
    except TypeError as error:
        raise ModelError(f"it cannot take {len(present)} inputs: {error}") from error
    for name, given in bound.arguments.items():
        parameter = signature.parameters[name]
        optional = parameter.default is None or "None" in str(parameter.annotation)
        complete = all(given) if isinstance(given, tuple) else given
        require(optional or complete, f"its input {name} is missing")
