"""Builds a node of the fallback as a custom operator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from nnweave import ops
from nnweave.errors import UnsupportedError
from nnweave.formats import Limits
from nnweave.ir import Array, Dim, Expr, TensorType, fresh_symbol
from nnweave.lazy import dataclass
from nnweave_onnx.context import Declined, NodeContext
from nnweave_onnx.decoding import Decoder
from nnweave_onnx.elements import Element, Tensor, element_of, held_as, stored_as
from nnweave_onnx.fallback import lists
from nnweave_onnx.fallback.inference import has_rank, output_types
from nnweave_onnx.fallback.trust import require_trusted
from nnweave_onnx.fallback.worker import NodeModel
from nnweave_onnx.onnx_types import type_proto
from nnweave_onnx.python_values import box
from nnweave_onnx.schema import Proto
from nnweave_onnx.standard import find_schema, resolved_node
from nnweave_onnx.wire import EXTERNAL


@dataclass(frozen=True, eq=False)
class _Adapter:
    """Calls a function of the file's types with arrays as the IR holds them.

    An element type of `None` marks what is boxed.
    """

    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Element | None]
    outputs: Sequence[Element | None]
    limits: Limits

    def __call__(self, *arrays: Array) -> list[Array]:
        feeds = [
            array.astype(stored_as(element), copy=False) if element else array.item()
            for array, element in zip(arrays, self.inputs, strict=True)
        ]
        results = self.function(*feeds)
        for result in results:
            items = result if isinstance(result, list) else [result]
            size = sum(getattr(item, "nbytes", 0) for item in items)
            self.limits.check("tensor_bytes", size, "its result")
        with np.errstate(all="ignore"):
            return [
                np.asarray(result).astype(held_as(element), copy=False) if element else box(result)
                for result, element in zip(results, self.outputs, strict=True)
            ]


def through_reference(c: NodeContext, reason: Declined) -> list[Tensor | None]:
    """Build a node that no converter took, for the given `reason`."""
    schema = find_schema(c.node, c.scope.opsets)
    if schema is None:
        raise UnsupportedError(str(reason)) from reason
    require_trusted(c.node, c.opset, reason)
    c.ignore(*schema.attributes)
    node = resolved_node(c)
    _inline_external_data(node, c.decoder)
    inputs = dict(zip(node.input, c.inputs, strict=True))
    present = {name: tensor for name, tensor in inputs.items() if tensor}
    model = _model_of(c, node, present)
    limits = c.scope.limits
    types = output_types(c, model, present)
    if c.name in lists.OPERATORS:
        name = c.name
        function = lists.OPERATORS[c.name]
    else:
        program = NodeModel(model.SerializeToString(), limits)
        program.prepare()  # so that damaged attributes fail the load
        name = f"onnx.reference.{c.name}"
        function = program.run
    free: list[Expr] = []
    results = [_result(c, type_, free) for type_ in types]
    adapter = _Adapter(
        function,
        inputs=[tensor.element if tensor.boxed is None else None for tensor in present.values()],
        outputs=[element for element, _ in results],
        limits=limits,
    )
    op = ops.Custom(name, adapter, results=tuple(type_ for _, type_ in results), free=tuple(free))
    values = c.b.add_all(op, *(tensor.value for tensor in present.values()))
    tensors = (
        Tensor(value, element) if element else Tensor(value, "object", type_)
        for value, (element, _), type_ in zip(values, results, types, strict=True)
    )
    return [next(tensors) if name else None for name in node.output]


def _inline_external_data(message: Proto, decoder: Decoder) -> None:
    """`onnx` would look for the files in the working directory, and not in the model's folder."""
    if isinstance(message, onnx.TensorProto) and message.data_location == EXTERNAL:
        message.CopyFrom(onnx.numpy_helper.from_array(decoder.dense(message), message.name))
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                _inline_external_data(inner, decoder)


def _model_of(c: NodeContext, node: onnx.NodeProto, inputs: dict[str, Tensor]) -> onnx.ModelProto:
    declared = [
        onnx.helper.make_value_info(name, type_proto(tensor, c.scope.named_sizes))
        for name, tensor in inputs.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = onnx.helper.make_graph([node], "node", declared, outputs)
    opsets = [onnx.helper.make_opsetid(*entry) for entry in c.scope.opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=opsets)


def _result(
    c: NodeContext, type_: onnx.TypeProto, free: list[Expr]
) -> tuple[Element | None, TensorType]:
    """The file's element type and the IR's type. Sizes that only a run knows join `free`."""
    if not has_rank(type_):
        return None, TensorType(np.dtype(object), ())

    def size(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value"):
            return dim.dim_value
        if dim.dim_param in c.scope.named_sizes:
            return c.scope.named_sizes[dim.dim_param]
        free.append(fresh_symbol())
        return free[-1]

    element = element_of(type_.tensor_type.elem_type)
    return element, TensorType(held_as(element), tuple(map(size, type_.tensor_type.shape.dim)))
