"""Matrix products, and the conventions that they share with convolutions."""

from typing import Any

from nnweave import compose, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Quantization, Value, int8, int32, require, uint8
from nnweave.ops import accumulator_dtype
from nnweave_tflite.read.call import OperatorCall, Reader, require_rank

_SHUFFLED_TILES = {"SHUFFLED4x16INT8": (4, 16), "SHUFFLED16x1FLOAT32": (16, 1)}


def signed_weights(call: OperatorCall, x: Value, w: Value) -> Value:
    """Early dynamic-range models declare their symmetric int8 weights as uint8."""
    if not x.quant and w.dtype == uint8 and w.quant and not any(w.quant.zero_points):
        return call.apply(ops.Reinterpret(int8, w.quant), w)
    return w


def bias_for(call: OperatorCall, x: Value, bias: Value | None) -> Value | None:
    """The bias as a vector of the accumulator's type."""
    if bias is None or bias.type.size == 0:
        return None
    if bias.rank != 1:
        bias = compose.reshape(call.b, bias, [-1])
    if x.quant and bias.dtype.kind == "i":
        return compose.cast(call.b, call.stored(bias), accumulator_dtype(x.type))
    return bias


def result_type(call: OperatorCall, x: Value) -> dict[str, Any]:
    """The attributes that give a product the output's type."""
    quant = call.output.stated_quant if x.quant else None
    if not quant or call.output.dtype == x.dtype:
        return {"quant": quant}
    return {"quant": quant, "dtype": call.output.dtype}


def _unshuffled(call: OperatorCall, w: Value) -> Value:
    """Weights that were stored tile by tile, in row-major order."""
    rows, columns = _SHUFFLED_TILES[call["weights_format"]]
    shape, quant = w.shape, w.quant
    w = call.apply(ops.Reshape((shape[0] // rows, shape[1] // columns, rows, columns)), w)
    w = call.apply(ops.Reshape(shape), call.apply(ops.Transpose((0, 2, 1, 3)), w))
    if w.dtype != uint8:
        return w
    return call.apply(ops.Reinterpret(uint8, quant), call.apply(ops.Xor(), call.stored(w), 0x80))


def fully_connected(
    call: OperatorCall, x: Value, w: Value, bias: Value | None = None
) -> list[Value]:
    require_rank(w, 2, "the weights")
    if len(call["quant_spec"]):
        raise UnsupportedError("the option quant_spec is not supported")
    if call["weights_format"] != "DEFAULT":
        w = _unshuffled(call, w)
    if not call["keep_num_dims"] and x.shape[1:] != w.shape[1:]:
        x = compose.reshape(call.b, x, (-1, w.shape[1]))
    w = signed_weights(call, x, w)
    bias = bias_for(call, x, bias)
    y = call.activated(compose.fully_connected(call.b, x, w, bias, **result_type(call, x)))
    # Shuffled weights come with a second output, which is only the kernel's scratch space.
    return [y, x] if call["weights_format"] == "SHUFFLED4x16INT8" else [y]


def batch_matmul(call: OperatorCall, x: Value, y: Value) -> Value:
    require(min(x.rank, y.rank) >= 2, f"{x} and {y} must be matrices")
    b = call.b
    if call["adj_x"]:
        x = compose.move_axis(b, x, -1, -2)
    if y.quant and y.rank == 2 and (y.quant.axis is not None or not x.quant):
        w = y if call["adj_y"] else compose.move_axis(b, y, -1, -2)
        return compose.fully_connected(b, x, w, **result_type(call, x))
    if call["adj_y"]:
        y = compose.move_axis(b, y, -1, -2)
    if (x.dtype, call.output.dtype) == (int8, int32):  # LiteRT multiplies the stored values
        x, y = (b.add(ops.Reinterpret(v.dtype, Quantization.of(1)), v) for v in (x, y))
        return compose.matmul(b, x, y)
    return compose.matmul(b, x, y if x.quant else call.real(y), **result_type(call, x))


READERS: dict[str, Reader] = {"BATCH_MATMUL": batch_matmul, "FULLY_CONNECTED": fully_connected}
