"""Makes a model take its images as cameras and decoders give them: channels last, and in bytes."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from nnweave import ImportedGraph, compose, ops
from nnweave.errors import InputError
from nnweave.formats import spec_of
from nnweave.ir import (
    Array,
    Builder,
    Evaluator,
    Node,
    Quantization,
    TensorType,
    Value,
    apply_rules,
    float32,
    int8,
    int32,
    rewrite,
    static,
    uint8,
)
from nnweave.passes import simplify
from nnweave_cli.files import ImageOptions, image_layout, pixel_scaling

_TO_CHANNELS_LAST = ops.Transpose((0, 2, 3, 1))


class _Scaling(NamedTuple):
    """For each channel, `real = pixel * gain + offset`."""

    gains: Array
    offsets: Array

    @property
    def quantization(self) -> Quantization | None:
        """That of bytes which stand for the real numbers as they are, if there is one."""
        gain, zeros = self.gains[0], -self.offsets / self.gains
        zero = np.clip(np.rint(zeros[0]), 0, 255)
        fits = gain > 0 and (self.gains == gain).all() and np.allclose(zeros, zero, 0, 1e-4)
        return Quantization.of(gain, zero) if fits else None


def with_image_inputs(
    imported: ImportedGraph,
    evaluate: Evaluator,
    channels_last: bool,
    uint8_pixels: ImageOptions | bool,
) -> ImportedGraph:
    """A copy, whether the graph is float or quantized. The options are those of `convert`."""
    if not (channels_last or uint8_pixels):
        return imported
    graph, model = imported.graph.copy(), copy(imported.model)
    inputs = dict(zip(imported.input_names, graph.inputs, strict=False))
    specs = {name: spec_of(name, x) for name, x in inputs.items()}
    specs |= {spec.name: spec for spec in (model.inputs if model else ())}
    axes = _channel_axes(inputs)
    pictures = [name for name, axis in axes.items() if inputs[name].shape[axis] in (1, 3, 4)]
    if not (pictures if uint8_pixels else axes):
        raise InputError(
            f"none of the inputs {list(inputs.values())} is a batch of images; "
            "if the channels are a dynamic dimension, fix them with --shape"
        )
    options = uint8_pixels if isinstance(uint8_pixels, ImageOptions) else ImageOptions()
    for name, axis in axes.items():
        scaling = None
        if uint8_pixels and name in pictures:
            if not inputs[name].quant and inputs[name].dtype == uint8:
                raise InputError(f"{specs[name]} takes plain bytes already")
            (channels,) = static([inputs[name].shape[axis]])
            scaling = _Scaling(*pixel_scaling(specs[name], options, channels))
            specs[name] = replace(specs[name], normalization=None)
        _replace_input(Builder(evaluate, graph), inputs[name], axis, channels_last, scaling)
    if model:
        model.inputs = [specs[spec.name] for spec in model.inputs]
    simplify(graph, evaluate, keep_quantized_weights=True)
    return replace(imported, graph=graph, model=model)


def _channel_axes(inputs: Mapping[str, Value]) -> dict[str, int]:
    """Of the inputs that a convolution or pool reads, or else of those that look like images."""
    read, alike = {}, {}
    for name, x in inputs.items():
        if x.rank != 4 or not (x.quant or x.dtype.kind == "f" or x.dtype == uint8):
            continue
        reached = [x]
        for user in (user for value in reached for user in value.users):
            if isinstance(user.op, ops.Windowed) or user.op == _TO_CHANNELS_LAST:
                read[name] = 3 if isinstance(user.op, ops.Windowed) else 1
                break
            if isinstance(user.op, ops.Elementwise | ops.Pad):
                reached += [y for y in user.outputs if y.rank == 4 and y not in reached]
        spec = spec_of(name, x)
        if layout := image_layout(replace(spec, shape=spec.shape[1:])):
            alike[name] = 1 if layout.channels_first else 3
    return read or alike


def _replace_input(
    b: Builder, old: Value, axis: int, channels_last: bool, scaling: _Scaling | None
) -> None:
    graph, shape = b.graph, list(old.shape)
    if channels_last:
        shape.append(shape.pop(axis))
    pixels = scaling and TensorType(uint8, (), scaling.quantization or Quantization.of(1))
    new = Value((pixels or old.type).with_shape(shape), labels=old.labels)
    graph.inputs[graph.inputs.index(old)], old.labels = new, []
    nodes, graph.nodes = graph.nodes, []
    x = real = image = new if channels_last else compose.move_axis(b, new, axis, 3)
    if scaling:
        real = b.add(ops.Dequantize(), image)
        if not scaling.quantization:
            real = b.add(ops.Mul(), real, b.constant(scaling.gains, real.dtype))
            real = b.add(ops.Add(), real, b.constant(scaling.offsets, real.dtype))
        x = b.add(ops.Quantize(old.dtype, old.quant) if old.quant else ops.Cast(old.dtype), real)
    graph.replace_uses(old, compose.move_axis(b, x, 3, axis))
    graph.nodes += nodes

    @rewrite(ops.Quantize)
    def from_bytes(b: Builder, node: Node) -> Value | None:
        """Where the real numbers are quantized next, compute those with no floats."""
        (source,), op, moves = node.inputs, node.op, []
        while isinstance(source.op, ops.Transpose | ops.Reshape) or source.op == ops.Cast(float32):
            moves += [source.op] * source.op.rearranges
            (source,) = source.operands
        if not (scaling and source is real and isinstance(op, ops.Quantize)):
            return None
        if op.quant.axis is not None:
            return None
        y = image if scaling.quantization else _scaled(b, image, scaling, op)
        return reduce(lambda y, move: b.add(move, y), reversed(moves), b.add(op, y))

    apply_rules(graph, [from_bytes], b.evaluate)


def _scaled(b: Builder, image: Value, scaling: _Scaling, wanted: ops.Quantize) -> Value:
    """A depthwise layer is the one integer operator with a gain and an offset for each channel."""
    x = b.add(ops.Quantize(int8, Quantization.of(1, -128)), image)
    steps = np.abs(scaling.gains) / 127
    weights = np.sign(scaling.gains).reshape(-1, 1, 1, 1) * 127
    w = b.constant(weights, int8, Quantization.of(steps, axis=0))
    zero = wanted.quant.zero_point - 128 * (wanted.dtype == uint8)
    dtype = wanted.dtype if wanted.dtype.itemsize > 1 else None
    layer = ops.Conv2D(
        groups=len(steps), quant=Quantization.of(wanted.quant.scale, zero), dtype=dtype
    )
    return b.add(layer, x, w, b.constant(np.rint(scaling.offsets / steps), int32))
