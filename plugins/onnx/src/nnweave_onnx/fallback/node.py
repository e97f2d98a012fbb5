"""Builds a node of the fallback as a custom operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from nnweave import ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Dim, Expr, TensorType, fresh_symbol
from nnweave.limits import Limits
from nnweave_onnx.call import Call, Declined
from nnweave_onnx.elements import Element, Tensor, box, element_of, held_as, stored_as
from nnweave_onnx.fallback import lists
from nnweave_onnx.fallback.worker import Program, borrowed
from nnweave_onnx.onnx_types import to_onnx, type_proto, without_sizes
from nnweave_onnx.ordering import names_read
from nnweave_onnx.schema import Proto
from nnweave_onnx.standard import find_schema, resolved_node
from nnweave_onnx.tensors import EXTERNAL, Decoder

_MAX_SHOWN_ELEMENTS = 64
"""Constants up to this size may decide a shape, so inference is shown their contents."""

_PREDICTORS = {
    f"ai.onnx.ml.{method}{task}"
    for method in ("Linear", "SVM", "TreeEnsemble")
    for task in ("Classifier", "Regressor")
}
"""Inference may miss that they give a matrix of scores, after any vector of labels."""


@dataclass(frozen=True, eq=False)
class _Adapter:
    """Calls a function of the file's types with arrays as the IR holds them.

    An element type of `None` marks what is boxed.
    """

    function: Callable[[list[Any]], Sequence[Any]]
    inputs: Sequence[Element | None]
    outputs: Sequence[Element | None]
    limits: Limits

    def __call__(self, *arrays: Array) -> list[Array]:
        feeds = [
            array.astype(stored_as(element), copy=False) if element else array.item()
            for array, element in zip(arrays, self.inputs, strict=True)
        ]
        results = self.function(feeds)
        for result in results:
            items = result if isinstance(result, list) else [result]
            size = sum(getattr(item, "nbytes", 0) for item in items)
            self.limits.check("tensor_bytes", size, "its result")
        with np.errstate(all="ignore"):
            return [
                np.asarray(result).astype(held_as(element), copy=False) if element else box(result)
                for result, element in zip(results, self.outputs, strict=True)
            ]


def _in_worker(program: Program, feeds: list[Any]) -> Any:
    with borrowed() as worker:
        return worker.run(program, feeds)


def _on_list(name: str, feeds: list[Any]) -> list[Any]:
    return [lists.OPERATORS[name](*feeds)]


def through_reference(c: Call, reason: Declined) -> list[Tensor | None]:
    schema = find_schema(c.node, c.scope.opsets)
    if schema is None:
        raise UnsupportedError(str(reason)) from reason
    c.ignore(*schema.attributes)
    node = resolved_node(c)
    _inline_external_data(node, c.decoder)
    inputs = dict(zip(node.input, c.inputs, strict=True))
    inputs |= {name: c.scope.find(name) for name in names_read(node) if name not in inputs}
    present = {name: tensor for name, tensor in inputs.items() if tensor}
    model, limits = _model_of(c, node, present), c.scope.file.options.limits
    types = _infer(c, model, present)
    if c.name in lists.OPERATORS:
        name, function = c.name, partial(_on_list, c.name)
    else:
        program = Program(model.SerializeToString(), limits)
        with borrowed() as worker:
            worker.prepare(program)  # so that damaged attributes fail the load
        name, function = f"onnx.reference.{c.name}", partial(_in_worker, program)
    free: list[Expr] = []
    results = [_result(c, type_, free) for type_ in types]
    adapter = _Adapter(
        function,
        [tensor.element if tensor.boxed is None else None for tensor in present.values()],
        [element for element, _ in results],
        limits,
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


def _model_of(c: Call, node: onnx.NodeProto, inputs: dict[str, Tensor]) -> onnx.ModelProto:
    graph = onnx.helper.make_graph(
        [node],
        "node",
        [
            onnx.helper.make_value_info(n, type_proto(t, c.scope.named_sizes))
            for n, t in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    opsets = [onnx.helper.make_opsetid(*entry) for entry in c.scope.opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=opsets)


def _infer(c: Call, model: onnx.ModelProto, inputs: dict[str, Tensor]) -> list[onnx.TypeProto]:
    """The outputs' types, by inference or, where that finds no rank, as the file declares."""
    shown = to_onnx(model, "ModelProto")
    for name, (value, element, *_) in inputs.items():
        if value.data is not None and value.data.size <= _MAX_SHOWN_ELEMENTS:
            array = value.data.astype(stored_as(element))
            shown.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    with borrowed() as worker:
        inferred = worker.ask(c.scope.file.options.limits, "infer", shown.SerializeToString())
    types = []
    named = [(position, name) for position, name in enumerate(c.node.output) if name]
    for (position, name), serialised in zip(named, inferred, strict=True):
        type_ = onnx.TypeProto.FromString(serialised)
        if c.name in _PREDICTORS and not _has_rank(type_):
            rank = 1 if c.name.endswith("Classifier") and position == 0 else 2
            code = type_.tensor_type.elem_type or onnx.TensorProto.FLOAT
            type_ = onnx.helper.make_tensor_type_proto(code, [None] * rank)
        vague = type_.WhichOneof("value") in (None, "tensor_type") and not _has_rank(type_)
        declared = c.scope.declared.get(name)
        types.append(without_sizes(declared.type) if vague and declared is not None else type_)
    return types


def _has_rank(type_: onnx.TypeProto) -> bool:
    return bool(type_.tensor_type.elem_type and type_.tensor_type.HasField("shape"))


def _result(c: Call, type_: onnx.TypeProto, free: list[Expr]) -> tuple[Element | None, TensorType]:
    if not _has_rank(type_):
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
