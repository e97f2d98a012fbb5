"""The file's tensors for the IR's values, and the passages between their integers and floats."""

import numpy as np

from nnweave import integer
from nnweave.composites import Widen
from nnweave.ir import (
    Array,
    DType,
    Quantization,
    TensorType,
    Value,
    float16,
    float32,
    int8,
    int64,
    uint8,
)
from nnweave_onnx.elements import stored_as
from nnweave_onnx.write.graph import GraphWriter, Input, Operand, demand

MIN_NARROWED = 256
"""A float32 constant of this many elements is stored in 16 bits if they hold it exactly."""
MAX_COPIED_BYTES = 4096
"""Quantized weights up to this size are written once for each layer that shares them."""


def unsigned(y: TensorType) -> TensorType:
    """The same real numbers in uint8: on x86, ONNX Runtime fuses no int8 that has two readers."""
    if y.dtype != int8 or not y.quant or y.quant.axis is not None:
        return y
    return TensorType(uint8, y.shape, Quantization.of(y.quant.scale, y.quant.zero_point + 128))


class Values:
    """The tensors that hold one graph's values, quantized or dequantized as readers need them."""

    def __init__(self, g: GraphWriter) -> None:
        self._g = g
        self._defined: dict[Value, Operand] = {}
        self._converted: dict[tuple[Value, DType], Operand] = {}

    def define(self, value: Value, x: Operand) -> None:
        self._defined[value] = x
        if x.name:
            self._g.note_sizes(x.name, x.type)

    def stored(self, value: Value) -> Operand:
        """In its own element type."""
        return self.requantized(value, value.type)

    def requantized(self, value: Value, y: TensorType) -> Operand:
        if (x := self._find(value)).type == y or not y.quant:
            return x
        if y not in (value.type, unsigned(value.type)):
            return self.quantize(self.real(value), y)
        if (value, y.dtype) not in self._converted:
            self._converted[value, y.dtype] = self.quantize(self.real(value), y)
        return self._converted[value, y.dtype]

    def real(self, value: Value) -> Operand:
        """In float32, if it is quantized."""
        if not value.quant:
            return self._find(value)
        if (value, float32) not in self._converted:
            self._converted[value, float32] = self._dequantize(self._find(value))
        return self._converted[value, float32]

    def activation(self, value: Value) -> Operand:
        """As `real`, but never from int8, since a layer fuses only if it keeps to one type."""
        x, y = self._find(value), unsigned(value.type)
        if not y.quant or x.dtype == y.dtype:
            return self.real(value)
        if x.data is not None:
            return self._dequantize(Operand("", y, x.data.view(uint8) ^ 128))
        return self._dequantize(self.requantized(value, y))

    def weights(self, w: Value) -> Operand:
        """As `real`, but unshared if small: ONNX Runtime's exact mode for AVX2 needs that."""
        if w.data is None or not w.quant or w.data.nbytes > MAX_COPIED_BYTES:
            return self.real(w)
        return self._dequantize(Operand(self._g.own_constant(w.data), w.type, w.data))

    def float_weights(self, w: Value) -> Operand:
        """As `real`, for the weights of a float layer, in a form that is not redone on each run.

        ONNX Runtime fuses `DequantizeLinear` with a `MatMul`, but never folds it for a filter.
        """
        if (
            w.data is None
            or not w.quant
            or w.dtype != int8
            or any(w.quant.zero_points)
            or w.rank < 3
        ):
            return self.real(w)
        name = self._g.add("Mul", self._g.cast(w.data, float32), w.quant.arrays(w.rank)[0])
        return Operand(name, TensorType(float32, w.shape))

    def bias(self, x: Value, w: Value, bias: Value) -> Operand:
        """The real numbers that an integer layer's bias stands for."""
        g, steps = self._g, self.stored(bias)
        if not (x.quant and w.quant):
            return steps
        scales = np.float32(x.quant.scale) * np.array(w.quant.scales, float32)
        if bias.dtype == int64:
            name = g.add("Mul", g.cast(steps, float32), scales)
        elif scales.size == 1:
            name = g.add("DequantizeLinear", steps, scales.reshape(()))
        else:
            name = g.add("DequantizeLinear", steps, scales, axis=0)
        return Operand(name, TensorType(float32, bias.shape))

    def quantize(self, x: Operand, y: TensorType) -> Operand:
        demand(y.dtype.itemsize <= 2, f"ONNX cannot quantize to {y.dtype}")
        return Operand(self._linear("QuantizeLinear", x, y), y)

    def _dequantize(self, x: Operand) -> Operand:
        g, real = self._g, TensorType(float32, x.shape)
        if x.dtype.itemsize <= 2:
            return Operand(self._linear("DequantizeLinear", x, x.type), real)
        scales, zeros = integer.quantization(x.type).arrays(real.rank)
        centred = g.add("Sub", g.cast(x, int64), zeros.astype(int64))
        return Operand(g.add("Mul", g.cast(centred, float32), scales), real)

    def _linear(self, kind: str, x: Operand, stored: TensorType) -> str:
        quant = integer.quantization(stored)
        shape = () if quant.axis is None else -1
        scales = np.array(quant.scales, float32).reshape(shape)
        zeros: Input = np.array(quant.zero_points, stored.dtype).reshape(shape)
        if x.data is not None and x.data.ndim > 1:
            zeros = self._g.own_constant(np.asarray(zeros))
        return self._g.add(kind, x, scales, zeros, axis=quant.axis)

    def _find(self, value: Value) -> Operand:
        if value not in self._defined:
            assert value.data is not None
            self._defined[value] = Operand(self._narrowed(value.data), value.type, value.data)
        return self._defined[value]

    def _narrowed(self, data: Array) -> str:
        """The name of a `Cast` from 16 bits, if those hold the constant exactly, or else "".

        Runtimes fold the `Cast` as they load. A constant without a name is written on first use.
        """
        if data.dtype == float32 and data.size >= MIN_NARROWED and data.ndim > 1:
            for dtype in (float16, stored_as("bfloat16")):
                if (narrow := Widen.undo(data, dtype)) is not None:
                    return self._g.name(self._g.cast(narrow, float32))
        return ""
