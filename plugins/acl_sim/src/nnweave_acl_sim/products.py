"""Convolution and fully connected layers: gather rows in scratch memory, and let BLAS multiply."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnweave import integer, ops
from nnweave.backend import IExecutable
from nnweave.ir import Array, Bindings, Node, float32, float64
from nnweave_acl_sim.memory import DeviceMemory
from nnweave_acl_sim.tensors import AclTensor
from nnweave_acl_sim.workloads import Kernel, Layer
from nnweave_builtin.kernels import evaluate, overlaps

BAND_BYTES = 1 << 20
"""An image is unrolled in bands of about this size, so scratch does not grow with its height."""


class Product(Layer):
    """A `Conv2D` or `FullyConnected`, and perhaps the `Clip` after it."""

    def __init__(self, nodes: Sequence[Node], memory: DeviceMemory) -> None:
        super().__init__(nodes, memory, operands=1)
        node, *fused = nodes
        x, weights, bias = node.inputs
        self._clips = [Node(n.op, self.node.outputs, [n.output.type]) for n in fused]
        self.groups = node.op.groups if isinstance(node.op, ops.Conv2D) else 1
        # In float64, BLAS adds products of bytes without rounding.
        self.dtype = float64 if x.quant else float32
        self.zero_point = self.dtype.type(x.quant.zero_point if x.quant else 0)
        self._ratios = (
            integer.product_ratio(x.type, weights.type, node.output.type) if x.quant else None
        )
        self._weights = memory.repack(weights, self._pack, self)
        self._bias = memory.hold(bias, self)

    def bind(self, sizes: Bindings) -> IExecutable:
        kind = _Convolution if isinstance(self.node.op, ops.Conv2D) else _FullyConnected
        return kind(self, sizes)

    def multiply(self, rows: Array, target: Array) -> None:
        """`rows` holds, for each pixel of `target` and each group, what its filters meet."""
        weights = self._weights.read()
        rows = rows.reshape(math.prod(target.shape[:-1]), *weights.shape[:2])
        with np.errstate(all="ignore"):
            sums = (rows.swapaxes(0, 1) @ weights).swapaxes(0, 1).reshape(target.shape)
            if self._ratios is None:
                result = sums + self._bias.read()
            else:
                accumulator = (sums.astype(np.int64) + self._bias.read()).astype(np.int32)
                steps = accumulator.astype(float32) * self._ratios
                result = integer.store(steps, self.node.output.type)
        for clip in self._clips:
            (result,) = evaluate(clip, [result])
        target[...] = result

    def _pack(self, weights: Array) -> Array:
        """To `[groups, taps and input channels, output channels]`, less the zero points."""
        if (type_ := self.node.inputs[1].type).quant:
            weights = integer.centred(weights, type_)
        grouped = weights.reshape(self.groups, len(weights) // self.groups, -1)
        return grouped.swapaxes(1, 2).astype(self.dtype)


class _FullyConnected(Kernel):
    def __init__(self, layer: Product, sizes: Bindings) -> None:
        super().__init__(layer, sizes)
        self._product = layer
        self.scratch_bytes = sizes(layer.node.inputs[0].type.size) * layer.dtype.itemsize

    def run(self, operands: Sequence[AclTensor], output: AclTensor, scratch: Any) -> None:
        x = operands[0].read()
        y = output.write()
        product = self._product
        if y.size:
            rows = scratch.write().view(product.dtype).reshape(x.shape)
            product.multiply(np.subtract(x, product.zero_point, out=rows), y)


class _Convolution(Kernel):
    def __init__(self, layer: Product, sizes: Bindings) -> None:
        super().__init__(layer, sizes)
        op = layer.node.op.resolved(sizes)
        assert isinstance(op, ops.Conv2D)
        self._product = layer
        self._op = op
        _, height, width, _ = sizes.shape(layer.node.output.shape)
        self._row_shape = (width, layer.groups, *sizes.shape(layer.node.inputs[1].shape)[1:])
        row_bytes = math.prod(self._row_shape) * layer.dtype.itemsize
        self._band = max(1, min(height, BAND_BYTES // row_bytes))
        self.scratch_bytes = self._band * row_bytes

    def run(self, operands: Sequence[AclTensor], output: AclTensor, scratch: Any) -> None:
        unrolled = scratch.write().view(self._product.dtype).reshape(-1, *self._row_shape)
        for image, result in zip(operands[0].read(), output.write(), strict=True):
            for top in range(0, len(result), self._band):
                band = result[top : top + self._band]
                self._unroll(image, top, unrolled[: len(band)])
                self._product.multiply(unrolled[: len(band)], band)

    def _unroll(self, image: Array, top: int, unrolled: Array) -> None:
        """im2col for the output's rows from `top`. Taps in the padding hold a real zero."""
        height, width, groups, down, across, depth = unrolled.shape
        (above, below), sides = self._op.pads
        op = replace(self._op, pads=((above - top * self._op.strides[0], below), sides))
        pixels = image.reshape(*image.shape[:2], groups, depth)
        unrolled.fill(0)
        vertical = overlaps(op, 0, image.shape[0], down, height)
        horizontal = overlaps(op, 1, image.shape[1], across, width)
        for (i, to_rows, rows), (j, to_columns, columns) in itertools.product(vertical, horizontal):
            target = unrolled[to_rows, to_columns, :, i, j]
            np.subtract(pixels[rows, columns], self._product.zero_point, out=target)
