"""Makes a model take its images as cameras and decoders give them: channels last, and in bytes."""

from copy import copy
from dataclasses import replace

import numpy as np

from nnweave import ImportedGraph, compose, ops
from nnweave.errors import InputError
from nnweave.formats import TensorSpec, spec_of
from nnweave.ir import (
    Array,
    Builder,
    Evaluator,
    Graph,
    Node,
    Quantization,
    TensorType,
    Value,
    apply_rules,
    int8,
    int32,
    rewrite,
    uint8,
)
from nnweave.passes import simplify
from nnweave_cli.files import ImageOptions, image_layout, pixel_scaling

_TO_CHANNELS_LAST = ops.Transpose((0, 2, 3, 1))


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
    specs = {spec.name: spec for spec in (model.inputs if model else ())}
    images = {
        position: axis
        for position, x in enumerate(graph.inputs[: len(imported.input_names)])
        if (axis := _channel_axis(x)) is not None
    }
    if not images:
        raise InputError(
            f"none of the inputs {graph.inputs[: len(imported.input_names)]} is a batch of images; "
            "if the channels are a dynamic dimension, fix them with --shape"
        )
    for position, axis in images.items():
        old, name = graph.inputs[position], imported.input_names[position]
        spec = specs.get(name) or spec_of(name, old)
        b = Builder(evaluate, graph)
        nodes, graph.nodes = graph.nodes, []
        shape = list(old.shape)
        if channels_last:
            shape.append(shape.pop(axis))
        scaler = _Scaler(spec, old, axis, uint8_pixels) if uint8_pixels else None
        new = Value(scaler.pixels.with_shape(shape) if scaler else old.type.with_shape(shape))
        graph.inputs[position] = new
        image = new if channels_last else compose.move_axis(b, new, axis, 3)
        real = compose.move_axis(b, scaler.real(b, image) if scaler else image, 3, axis)
        if scaler and old.quant:
            real = b.add(ops.Quantize(old.dtype, old.quant), real)
        new.labels, old.labels = old.labels, []
        graph.replace_uses(old, real)
        graph.nodes += nodes
        if scaler:
            scaler.keep_integer(graph, evaluate)
            specs[name] = replace(spec, normalization=None)
    if model:
        model.inputs = [specs[spec.name] for spec in model.inputs]
    simplify(graph, evaluate, keep_quantized_weights=True)
    return replace(imported, graph=graph, model=model)


def _channel_axis(x: Value) -> int | None:
    """If it is an image, or a convolution reads it as one."""
    if x.rank != 4 or not (x.quant or x.dtype.kind == "f" or x.dtype == uint8):
        return None
    values = [x]
    for value in values:
        for user in value.users:
            if user.op == _TO_CHANNELS_LAST or isinstance(user.op, ops.Windowed):
                return 3 if isinstance(user.op, ops.Windowed) else 1
            if isinstance(user.op, ops.Elementwise | ops.Pad) and user.output not in values:
                values += [user.output] * (user.output.rank == 4)
    spec = spec_of("", x)
    if (layout := image_layout(replace(spec, shape=spec.shape[1:]))) is None:
        return None
    return 1 if layout.channels_first else 3


class _Scaler:
    """Turns channels-last bytes into the real numbers that the model took."""

    def __init__(
        self, spec: TensorSpec, old: Value, axis: int, options: ImageOptions | bool
    ) -> None:
        channels = old.shape[axis]
        if not isinstance(channels, int) or not (old.quant or old.dtype.kind == "f"):
            raise InputError(f"{spec} must take real numbers, in a fixed number of channels")
        given = options if isinstance(options, ImageOptions) else ImageOptions()
        self._gains, self._offsets = pixel_scaling(spec, given, channels)
        self._dtype = np.dtype(np.float32) if old.quant else old.dtype
        # The input's own quantization does the scaling, if it can.
        gain, zeros = self._gains[0], -self._offsets / self._gains
        zero = np.clip(np.rint(zeros[0]), 0, 255)
        self._is_direct = (
            gain > 0 and (self._gains == gain).all() and np.allclose(zeros, zero, 0, 1e-4)
        )
        self.pixels = TensorType(
            uint8, (), Quantization.of(*(gain, zero) if self._is_direct else (1,))
        )

    def real(self, b: Builder, image: Value) -> Value:
        real = b.add(ops.Dequantize(), image)
        if not self._is_direct:
            # In this order the gains fold into a convolution even if it pads.
            real = b.add(ops.Add(), real, b.constant(self._offsets / self._gains, real.dtype))
            real = b.add(ops.Mul(), real, b.constant(self._gains, real.dtype))
        self._image, self._real = image, real
        return compose.cast(b, real, self._dtype)

    def keep_integer(self, graph: Graph, evaluate: Evaluator) -> None:
        """Where the numbers are quantized next, compute those from the bytes with no floats."""

        def integers(b: Builder, real: Value, op: ops.Quantize) -> Value | None:
            if real is self._real:
                return self._requantized(b, op)
            if not isinstance(real.op, ops.Transpose | ops.Reshape):
                return None
            inner = integers(b, real.operands[0], op)
            return inner and b.add(real.op, inner)

        @rewrite(ops.Quantize)
        def from_bytes(b: Builder, node: Node) -> Value | None:
            assert isinstance(node.op, ops.Quantize)
            return integers(b, node.inputs[0], node.op) if node.op.quant.axis is None else None

        apply_rules(graph, [from_bytes], evaluate)

    def _requantized(self, b: Builder, op: ops.Quantize) -> Value:
        """A depthwise layer is the one integer operator with a gain and offset for each channel."""
        if self._is_direct:
            return b.add(op, self._image)
        x = b.add(ops.Quantize(int8, Quantization.of(1, -128)), self._image)
        scales: Array = np.abs(self._gains) / 127
        weights = np.sign(self._gains).reshape(-1, 1, 1, 1) * 127
        w = b.constant(weights, int8, Quantization.of(scales, axis=0))
        dtype = op.dtype if op.dtype.itemsize > 1 else int8
        quant = Quantization.of(op.quant.scale, op.quant.zero_point - 128 * (op.dtype == uint8))
        layer = ops.Conv2D(groups=len(scales), quant=quant, dtype=None if dtype == int8 else dtype)
        return b.add(op, b.add(layer, x, w, b.constant(np.rint(self._offsets / scales), int32)))
