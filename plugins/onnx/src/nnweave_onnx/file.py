"""A parsed ONNX file with the options it was loaded under."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from nnweave import CustomOperator
from nnweave.errors import ConfigError, UnsupportedError
from nnweave.formats import LoadOptions, ModelSource
from nnweave.ir import Array, require
from nnweave_onnx.declarations import inputs_with_defaults
from nnweave_onnx.decoding import external_file
from nnweave_onnx.operators import NEWEST_OPSET, OPERATORS
from nnweave_onnx.schema import (
    Proto,
    operator_name,
    opsets_of,
    parse_model,
    standard_domain,
    subgraphs,
)
from nnweave_onnx.wire import EXTERNAL, without_large_tensors

Place: TypeAlias = tuple[int, int, str]
"""Where a subgraph lies: the number of the graph around it, the node's index and the attribute."""

FALLBACK_OPTION = "reference_fallback"


class OnnxFile:
    """Knows the file's functions and subgraphs, and that its operators can run."""

    def __init__(self, source: ModelSource, options: LoadOptions) -> None:
        self.source, self.options = source, options
        self.use_reference, self.replaced = _checked_options(options)
        model = parse_model(without_large_tensors(source.view().data))
        self.graph, self.optional_inputs = model.graph, inputs_with_defaults(model)
        self.properties = {p.key.decode(errors="replace"): p.value for p in model.metadata_props}
        self.opsets = opsets_of(model)
        require(self.opsets, "the ONNX file names no operator set; it may be cut short")
        if (version := self.opsets.get("", 0)) > NEWEST_OPSET:
            raise UnsupportedError(
                f"the model uses opset {version}, but the newest supported is {NEWEST_OPSET}; "
                "export it for an earlier one"
            )
        self._functions = {
            (standard_domain(f.domain), f.name, f.overload): f for f in model.functions
        }
        self.subgraph_numbers: dict[Place, int] = {}
        self._number_subgraphs(self.graph, 0)
        self._check_operators()
        if source.path:  # bytes and pickles have all the files that they will ever have
            self._read_external_data(model)

    def function(self, node: Proto) -> Proto | None:
        """The file's own definition of the node's operator."""
        return self._functions.get((standard_domain(node.domain), node.op_type, node.overload))

    def custom_operator(self, node: Proto) -> CustomOperator | None:
        known = self.options.custom_operators
        return known.get(operator_name(node)) or known.get(node.op_type)

    def _number_subgraphs(self, graph: Proto, number: int) -> None:
        for index, node in enumerate(graph.node):
            for attribute, body in subgraphs(node):
                inner = len(self.subgraph_numbers) + 1
                self.subgraph_numbers[number, index, attribute] = inner
                self._number_subgraphs(body, inner)

    def _read_external_data(self, model: Proto) -> None:
        """Read it all now. A tensor that only some shapes need may be gone or replaced later."""
        for tensor in external_tensors(model):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if "location" in entries and tensor.name not in self.replaced:
                external_file(self.source, entries["location"])

    def _check_operators(self) -> None:
        """Refuse at once whatever cannot run, and a file whose functions expand without bound."""
        missing: dict[str, None] = {}
        sizes: dict[int, int] = {}

        def count(nodes: Iterable[Proto], opsets: dict[str, int], depth: int) -> int:
            self.options.limits.check("depth", depth, "a function or subgraph")
            total = 0
            for node in nodes:
                total += 1 + sum(count(g.node, opsets, depth + 1) for _, g in subgraphs(node))
                if (function := self.function(node)) is not None:
                    if id(function) not in sizes:
                        inner = opsets | opsets_of(function)
                        sizes[id(function)] = count(function.node, inner, depth + 1)
                    total += sizes[id(function)]
                elif operator_name(node) not in missing and not self._can_run(node, opsets):
                    missing[operator_name(node)] = None
            return total

        self.options.limits.check("nodes", count(self.graph.node, self.opsets, 0), "the model")
        if missing:
            also = "" if self.use_reference else f", or leave {FALLBACK_OPTION} on"
            raise UnsupportedError(
                f"unsupported operators: {', '.join(sorted(missing))}; "
                f"define each with nnweave.custom_operator{also}"
            )

    def _can_run(self, node: Proto, opsets: dict[str, int]) -> bool:
        if operator_name(node) in OPERATORS or self.custom_operator(node):
            return True
        from nnweave_onnx.standard import find_schema, route

        schema = find_schema(node, opsets)
        return schema is not None and route(schema, self.use_reference) is not None


def external_tensors(model: Proto) -> list[Proto]:
    return [tensor for tensor in stored_tensors(model) if tensor.data_location == EXTERNAL]


def stored_tensors(model: Proto) -> list[Proto]:
    tensors = [*_graph_tensors(model.graph)]
    for function in model.functions:
        tensors += _attribute_tensors(function.attribute_proto)
        tensors += _attribute_tensors(a for node in function.node for a in node.attribute)
    return tensors


def _graph_tensors(graph: Proto) -> Iterator[Proto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _attribute_tensors(attribute for node in graph.node for attribute in node.attribute)


def _attribute_tensors(attributes: Iterable[Proto]) -> Iterator[Proto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _graph_tensors(attribute.g)


def _checked_options(options: LoadOptions) -> tuple[bool, dict[str, Array]]:
    """Whether to use the fallback, and the initializers that replace the file's."""
    given = dict(options.options)
    use_reference, replaced = given.pop(FALLBACK_OPTION, True), given.pop("initializers", {})
    if given or not (isinstance(use_reference, bool) and isinstance(replaced, Mapping)):
        raise ConfigError(
            f"the options for ONNX are {FALLBACK_OPTION}, true or false, and initializers, "
            f"arrays by name, but the options are {dict(options.options)}"
        )
    return use_reference, {name: np.array(x) for name, x in replaced.items()}
