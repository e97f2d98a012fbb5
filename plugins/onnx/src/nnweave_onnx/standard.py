"""Looks operators up in the `onnx` package's schemas, and expands those defined as functions."""

from collections.abc import Mapping
from functools import cache

import onnx
from onnx import defs

from nnweave.errors import ModelError
from nnweave.formats import Limits
from nnweave_onnx.context import Declined, NodeContext
from nnweave_onnx.fallback import worker
from nnweave_onnx.onnx_types import to_onnx, type_proto
from nnweave_onnx.operators import OPERATORS
from nnweave_onnx.schema import Proto, standard_domain


def find_schema(node: Proto, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    domain = standard_domain(node.domain)
    version = min(max(opsets.get(domain, 1), 0), 2**31 - 1)  # `onnx` takes a C int
    try:
        return defs.get_schema(node.op_type, version, domain)
    except defs.SchemaError:
        return None


def is_function(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def route(schema: defs.OpSchema, use_reference: bool = True) -> str | None:
    """How an operator without a converter can run."""
    if is_function(schema):
        return "function"
    if not use_reference:
        return None
    return "reference" if _has_kernel(schema.domain, schema.name, schema.since_version) else None


@cache
def _has_kernel(domain: str, name: str, version: int) -> bool:
    return bool(worker.ask("has_kernel", domain, name, version, limits=Limits()))


def resolved_node(c: NodeContext) -> onnx.NodeProto:
    """The node by itself, with a function's arguments filled in and inputs named by position."""
    inputs = [f"input{i}" if tensor else "" for i, tensor in enumerate(c.inputs)]
    outputs = [f"output{i}" if name else "" for i, name in enumerate(c.node.output)]
    node = onnx.helper.make_node(
        c.node.op_type, inputs, outputs, domain=standard_domain(c.node.domain)
    )
    for name, attribute in c.attributes.items():
        node.attribute.append(to_onnx(attribute, "AttributeProto"))
        node.attribute[-1].name = name
    return node


def function_body(c: NodeContext) -> tuple[onnx.FunctionProto, list[onnx.AttributeProto]]:
    """The standard's definition of the node in other operators, and its attributes' defaults."""
    schema: Proto = find_schema(c.node, c.scope.opsets)
    if schema is None or not is_function(schema):
        raise Declined(f"{c.name} is not compiled")
    if schema.has_function:
        version = _closest(schema.function_opset_versions, c.opset)
        body = schema.get_function_with_opset_version(version)
    else:
        version = _closest(schema.context_dependent_function_opset_versions, c.opset)
        types = [type_proto(t, c.scope.named_sizes) if t else onnx.TypeProto() for t in c.inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version,
                resolved_node(c).SerializeToString(),
                [type_.SerializeToString() for type_ in types],
            )
        except Exception as error:  # the C++ builders raise many kinds
            raise ModelError(f"it does not meet the standard: {error}") from error
    if not body:
        raise Declined(f"the standard has no definition of {c.name} for these inputs")
    c.ignore(*schema.attributes)
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    return onnx.FunctionProto.FromString(body), defaults


def _closest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def supported_operators() -> dict[str, str]:
    """How each operator runs, by name: "native", "function" or "reference".

    A native operator maps into the IR, and a function is expanded into native ones. The rest run
    on `onnx.reference`.
    """
    ways = dict.fromkeys(OPERATORS, "native")
    for schema in defs.get_all_schemas():
        name = f"{schema.domain}.{schema.name}" if schema.domain else schema.name
        if name not in ways and (way := route(schema)):
            ways[name] = way
    return dict(sorted(ways.items()))
