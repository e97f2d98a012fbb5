"""Writes a model in another format, with the types that it has."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nnweave import ImportedGraph, TensorSpec, ops
from nnweave.composites import DecodeBlocks, DequantizeBlocks, Widen
from nnweave.errors import InputError
from nnweave.formats import IModel, WithConstants
from nnweave.importing import naming, trace_declared
from nnweave.ir import (
    Array,
    Builder,
    Evaluator,
    Graph,
    Node,
    Value,
    float16,
    float32,
)
from nnweave.passes import simplify
from nnweave.state_pairs import NEXT_STATE, PairedModel
from nnweave_cli.files import ImageOptions
from nnweave_quantize.dynamic_range import restore_dynamic_range
from nnweave_quantize.image_inputs import with_image_inputs
from nnweave_quantize.models import AnyModel, Model

MIN_NARROWED = 1024
"""So few weights may fit float16 by chance, as those of a hand-made filter do."""


def convert(
    model: AnyModel,
    path: str | os.PathLike[str],
    *,
    channels_last: bool = False,
    uint8_pixels: ImageOptions | bool = False,
    constants: Mapping[str, Any] | None = None,
) -> None:
    """Write a model with the types that it has, in the format that the suffix names.

    It keeps its metadata and all its signatures, unless the `Model` was made for one of them.
    With `channels_last`, images are fed as `[batch, height, width, channels]`. With
    `uint8_pixels` they are fed as bytes, which the model scales as these options say, or else as
    its metadata does. `constants` are values for inputs, which the new model then lacks.
    """
    model = Model.of(model)
    runtime, is_alone = model.runtime, model.signature is not None
    writer = runtime.writer_for(path)
    parsed = runtime.open(model.source, signature=model.signature, standalone=is_alone)
    with naming(model.name):
        bound = WithConstants(_with_states(parsed), constants or {}, _fit_constant)
        limits, shapes = runtime.config.limits, model.shapes or {}
        keeps_whole = _is_in_blocks if writer.holds_packed_weights else None
        imported = trace_declared(bound, shapes, runtime.evaluate, limits, keeps_whole=keeps_whole)
        _quantize_edges(imported.graph)
        restore_dynamic_range(imported.graph, runtime.evaluate)
        simplify(imported.graph, runtime.evaluate, keep_quantized_weights=True)
        imported = replace(imported, model=parsed)
        imported = with_image_inputs(imported, runtime.evaluate, channels_last, uint8_pixels)
    graphs = [imported, *(() if is_alone else model.others)]
    if writer.holds_packed_weights:
        graphs = [_with_float16_weights(each, runtime.evaluate) for each in graphs]
    model.save(graphs[0], graphs[1:], path)


def _is_in_blocks(node: Node) -> bool:
    return isinstance(node.op, DequantizeBlocks | DecodeBlocks)


def _with_float16_weights(imported: ImportedGraph, evaluate: Evaluator) -> ImportedGraph:
    """Narrows again the weights of a float16 model, which were widened as it was read.

    A float32 model stays as it is though a few of its weights would fit, since runtimes for
    microcontrollers cannot read float16.
    """
    graph = imported.graph.copy()
    readers = (node for node in graph.nodes if isinstance(node.op, ops.Linear | ops.Gather))
    constants = {x: x.data for node in readers for x in node.inputs if x.data is not None}
    weights = {x: data for x, data in constants.items() if x.dtype == float32 and x.rank > 1}
    narrowed = ((x, Widen.undo(data, float16)) for x, data in weights.items())
    halves = {x: half for x, half in narrowed if half is not None}
    size = sum(half.size for half in halves.values())
    if size < MIN_NARROWED or 2 * size < sum(data.size for data in weights.values()):
        return imported
    b, nodes, graph.nodes = Builder(evaluate, graph), graph.nodes, []
    for x, half in halves.items():
        graph.replace_uses(x, b.add(Widen(), b.constant(half)))
    graph.nodes += nodes
    return replace(imported, graph=graph)


def _with_states(model: IModel) -> IModel:
    """The ONNX writer stores a state as an input `NAME` and an output `NAME.next`. Undo that."""
    outputs = {spec.name for spec in model.outputs}
    pairs = {name: NEXT_STATE.format(name) for name in model.optional_inputs}
    pairs = {name: after for name, after in pairs.items() if after in outputs}
    return PairedModel(model, pairs, {}) if pairs else model


def _fit_constant(value: Any, spec: TensorSpec) -> Array:
    """A value with fewer axes is broadcast to the input's shape."""
    try:
        array = np.array(value, spec.dtype)
        if array.dtype.kind != "f" and not np.array_equal(array, value):
            raise ValueError("the type does not hold it")
        sizes = zip(spec.shape, (*[1] * len(spec.shape), *array.shape)[array.ndim :], strict=True)
        shape = [size if isinstance(size, int) else own for size, own in sizes]
        return np.broadcast_to(array, shape).copy()
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{spec} cannot be {value!r}: {error}") from error


def _quantize_edges(graph: Graph) -> None:
    """ONNX states a scale on the operator beside an input or output. Move it to the tensor."""

    def read_as(x: Value) -> Value:
        types = {
            user.outputs[0].type if isinstance(user.op, ops.Reinterpret) else x.type
            for user in x.users
        }
        fits = len(types) == 1 and not x.is_output and (type_ := types.pop()).dtype == x.dtype
        return Value(type_) if fits and type_ != x.type and not x.quant else x

    def written_as(y: Value) -> Value:
        is_stripped = y.op == ops.Reinterpret(y.dtype) and y.operands[0].dtype == y.dtype
        return y.operands[0] if is_stripped else y

    inputs, outputs = list(map(read_as, graph.inputs)), list(map(written_as, graph.outputs))
    for back in range(-len(graph.states), 0):
        if inputs[back].type != outputs[back].type:
            inputs[back], outputs[back] = graph.inputs[back], graph.outputs[back]
    graph.set_outputs(outputs)
    for old, new in zip(graph.inputs, inputs, strict=True):
        if new is not old:
            graph.replace_uses(old, new)
    graph.inputs = inputs
