"""Writes a model in another format, with the types that it has."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.composites import DecodeBlocks, DequantizeBlocks
from nnweave.errors import InputError
from nnweave.formats import IModel
from nnweave.hints import unknown
from nnweave.importing import naming, trace_declared
from nnweave.ir import (
    Array,
    Builder,
    Graph,
    Node,
    Operator,
    Quantization,
    Value,
    apply_rules,
    rewrite,
)
from nnweave.passes import simplify
from nnweave.state_pairs import NEXT_STATE, PairedModel
from nnweave_cli.files import ImageOptions
from nnweave_quantize.image_inputs import with_image_inputs
from nnweave_quantize.models import AnyModel, Model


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
        bound = _WithConstants(_with_states(parsed), constants or {})
        limits, shapes = runtime.config.limits, model.shapes or {}
        keeps_whole = _is_in_blocks if writer.holds_blocks else None
        imported = trace_declared(bound, shapes, runtime.evaluate, limits, keeps_whole=keeps_whole)
        _quantize_edges(imported.graph)
        apply_rules(imported.graph, [_as_dynamic_range], runtime.evaluate)
        simplify(imported.graph, runtime.evaluate, keep_quantized_weights=True)
        imported = replace(imported, model=parsed)
        imported = with_image_inputs(imported, runtime.evaluate, channels_last, uint8_pixels)
    model.save(imported, () if is_alone else model.others, path)


def _is_in_blocks(node: Node) -> bool:
    return isinstance(node.op, DequantizeBlocks | DecodeBlocks)


def _with_states(model: IModel) -> IModel:
    """Makes states again of those that a format without any holds as inputs and outputs."""
    outputs = {spec.name for spec in model.outputs}
    pairs = {name: NEXT_STATE.format(name) for name in model.optional_inputs}
    pairs = {name: after for name, after in pairs.items() if after in outputs}
    return PairedModel(model, pairs, {}) if pairs else model


class _WithConstants(IModel):
    def __init__(self, model: IModel, values: Mapping[str, Any]) -> None:
        self._model = model
        self._arrays: dict[str, Array] = {}
        specs = {spec.name: spec for spec in model.inputs}
        for name, value in values.items():
            if (spec := specs.get(name)) is None:
                raise InputError(unknown("input", name, specs))
            try:
                array = np.array(value, spec.dtype)
                if array.dtype.kind != "f" and not np.array_equal(array, value):
                    raise ValueError("the type does not hold it")
                sizes = zip(
                    spec.shape, (*[1] * len(spec.shape), *array.shape)[array.ndim :], strict=True
                )
                shape = [size if isinstance(size, int) else own for size, own in sizes]
                self._arrays[name] = np.broadcast_to(array, shape).copy()
            except (OverflowError, TypeError, ValueError) as error:
                raise InputError(f"{spec} cannot be {value!r}: {error}") from error
        self.inputs = [spec for spec in model.inputs if spec.name not in values]
        self.outputs = model.outputs

    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        given, arrays = iter(inputs), self._arrays
        values = [
            b.constant(arrays[x.name], quant=x.quantization) if x.name in arrays else next(given)
            for x in self._model.inputs
        ]
        return self._model.build(b, values)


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


@rewrite(ops.Mul)
def _as_dynamic_range(b: Builder, node: Node) -> Value | None:
    """ONNX Runtime's dynamic quantization spells out the rounding, which the IR's layer implies."""
    floats, scales = node.inputs
    sums = _before(floats, ops.Cast, ops.Sub)
    steps = sums and _before(sums, ops.FullyConnected, ops.Reinterpret)
    ratio = steps and _before(steps, ops.Cast, ops.Clip, ops.Add, ops.Round)
    if not (sums and ratio and ratio.producer and ratio.op == ops.Div() and scales.op == ops.Mul()):
        return None
    origin, (x, step) = ratio.producer.origin, ratio.operands
    _, w, bias = sums.operands
    own = next((each.data for each in scales.operands if each is not step), None)
    if not (origin and "DynamicQuantize" in origin.kind and step in scales.operands):
        return None
    if own is None or w.data is None or not w.quant or own.ndim > 1 or not (own > 0).all():
        return None
    # The zero point that is taken out of the sums must be the one that was added.
    zero = _before(floats.operands[0].operands[1], ops.Mul, ops.Cast, ops.Cast)
    if not (zero and zero.producer and zero.producer.origin == origin):
        return None
    quant = Quantization.of(own * w.quant.scales, w.quant.zero_points, axis=0)
    weights, zeros = b.constant(w.data, quant=quant), np.zeros(bias.type.static_shape, x.dtype)
    return b.add(ops.FullyConnected(), x, weights, b.constant(zeros))


def _before(value: Value, *kinds: type[Operator]) -> Value | None:
    """What these operators, from the last to the first, made it from by their first operands."""
    for kind in kinds:
        if not isinstance(value.op, kind):
            return None
        value = value.operands[0]
    return value
