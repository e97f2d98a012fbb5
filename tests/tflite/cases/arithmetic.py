"""Element-wise operators, conversions and reductions."""

import itertools

import numpy as np
from numpy import float32, int8, int16, int32, int64, uint8

from tests.tflite.harness import Case, bools, const, floats, integers, ints, like, out, quantized

SPECIAL = np.array([np.nan, np.inf, -np.inf, -0.0, 0.5, 1.5, 2.5, -2.5], float32)
# LiteRT's int16 nonlinearities interpolate in tables of 256 or 512 entries.
COARSE_TABLE = 12


def unary():
    for kind in ["ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG",
                 "ROUND", "SIGN", "SIN", "SQUARE", "TANH", "RELU", "RELU6", "RELU_N1_TO_1",
                 "RELU_0_TO_1", "ZEROS_LIKE"]:  # fmt: skip
        yield Case(kind, [floats(3, 5, low=-7, high=7)])
    for kind in ("LOG", "SQRT", "RSQRT"):
        yield Case(kind, [floats(7, low=0.01)])
    for kind in ("ABS", "CEIL", "FLOOR", "ROUND", "NEG", "SQRT", "RELU"):
        yield Case(kind, [SPECIAL])
    for kind in ("ABS", "NEG", "SIGN"):
        yield Case(kind, [integers(9)])
    yield Case("LOGICAL_NOT", [bools(9)])
    for approximate in (False, True):
        yield Case("GELU", [floats(40, low=-5, high=5)], approximate=approximate)
    yield Case("LEAKY_RELU", [floats(9)], alpha=0.3)
    yield Case("FAKE_QUANT", [floats(40)], min=-1.1, max=1.4, num_bits=6)
    yield Case("FAKE_QUANT", [floats(40)], min=0.3, max=1.4, num_bits=8)
    for limit, bits in itertools.product((1, 3, 6), (4, 8)):  # zero is midway between two steps
        yield Case("FAKE_QUANT", [floats(40)], min=-limit, max=limit, num_bits=bits)
    yield Case("BUCKETIZE", [floats(4, 5)], out(int32), boundaries=[-1, 0, 0.5])
    yield Case("BUCKETIZE", [integers(20, dtype=int64)], out(int32), boundaries=[-1, 0, 4])


def quantized_unary():
    for dtype in (int8, uint8):
        x, middle = quantized(dtype, 200), 128 * (dtype is uint8)
        for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU"):
            yield Case(kind, [x], like(x, 0.8, -20))
        yield Case("LEAKY_RELU", [x], like(x, 0.8, -20), alpha=0.2)
        yield Case("LOGISTIC", [x], out(dtype, 1 / 256, middle - 128))
        yield Case("TANH", [x], out(dtype, 1 / 128, middle))
        yield Case("SOFTMAX", [quantized(dtype, 4, 9)], out(dtype, 1 / 256, middle - 128), beta=1.5)
        yield Case("LOG_SOFTMAX", [quantized(dtype, 4, 9)], out(dtype, 1 / 16, middle + 127))
        yield Case("L2_NORMALIZATION", [quantized(dtype, 4, 9)], out(dtype, 1 / 128, middle))
    x = quantized(int8, 200)
    for kind in ("ABS", "ELU", "EXP"):
        yield Case(kind, [x], like(x, 1.5, -20))
    yield Case("RSQRT", [quantized(int8, 99, zero_point=-128)], out(int8, 0.02, -128))
    yield Case("SOFTMAX", [quantized(int8, 4, 9)], out(int16, 1 / 65536, -32768), beta=1)
    x = quantized(int16, 200)
    for kind in ("ABS", "RELU", "RELU6"):
        yield Case(kind, [x], like(x, 1.5))
    for kind in ("LOGISTIC", "TANH"):
        yield Case(
            kind, [quantized(int16, 99, scale=2**-12)], out(int16, 2**-15), steps=COARSE_TABLE
        )
    x = quantized(int16, 4, 9)
    yield Case("SOFTMAX", [x], out(int16, 2**-15), beta=1, steps=COARSE_TABLE)


def binary():
    shapes = [((2, 3), (2, 3)), ((2, 1, 4), (3, 1)), ((), (5,)), ((2, 1, 3, 1, 2), (4, 1, 2, 1))]
    for kind, (a, b) in itertools.product(("ADD", "SUB", "MUL", "DIV", "MAXIMUM"), shapes):
        yield Case(kind, [floats(*a), floats(*b, low=0.5)])
    yield Case("ADD", [floats(2, 1, 2, 1, 3, 2), floats(2, 1, 2, 1, 2)])
    for activation in ("RELU", "RELU6", "RELU_N1_TO_1"):
        for kind in ("ADD", "SUB", "MUL", "DIV"):
            yield Case(kind, [floats(20, high=9), floats(20, low=0.5)], activation=activation)
        yield Case("ADD", [integers(20), integers(20)], activation=activation)
    for kind in ("MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "PRELU"):
        yield Case(kind, [floats(1, 2, 3, 4), floats(4)])
    yield Case("ATAN2", [floats(20), floats(20)])
    yield Case("POW", [floats(9, low=0.1), floats(9)])
    yield Case("POW", [integers(9), integers(9, low=0, high=4)])
    divisors = np.array([-4, -3, 2, 5], int32)
    for kind in ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MINIMUM", "BITWISE_XOR"):
        yield Case(kind, [integers(9, 4), divisors])
    for kind in ("ADD", "SUB", "MUL", "FLOOR_MOD", "MAXIMUM"):
        yield Case(kind, [integers(9, 4, dtype=int64) << 33, divisors.astype(int64)])
    yield Case("RIGHT_SHIFT", [integers(6, low=-999, high=999), np.int32([-1, 0, 1, 5, 31, 40])])
    for kind in ("LOGICAL_AND", "LOGICAL_OR"):
        yield Case(kind, [bools(4, 5), bools(5)])
    yield Case("ADD_N", [floats(2, 3), floats(2, 3), floats(2, 3)])
    yield Case("SELECT", [bools(3), floats(3, 3), floats(3, 3)], out(float32))
    yield Case("SELECT", [bools(3, 2), integers(3, 2), integers(3, 2)], out(int32))
    yield Case("SELECT_V2", [bools(3), floats(3, 3), floats(3, 1)], out(float32))


def quantized_binary():
    for dtype, kind in itertools.product((int8, uint8, int16), ("ADD", "SUB", "MUL")):
        x, y = quantized(dtype, 2, 9, 4), quantized(dtype, 9, 1)
        y.quant = like(y, 0.7, 11).quant
        yield Case(kind, [x, y], like(x, 1.7, 5))
        yield Case(kind, [x, const(y)], like(x, 1.7, 5), activation="RELU")
    x, y = quantized(int8, 1, 2, 9, 4), quantized(int8, 4, scale=0.004)
    yield Case("PRELU", [x, const(y)], like(x, 0.9))
    yield Case("SQUARED_DIFFERENCE", [x, y], out(int8, 0.06, -128))
    yield Case("MAXIMUM", [x, quantized(int8, 4)])


def comparisons():
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield Case(kind, [SPECIAL[:, None], SPECIAL], out(bool))
        yield Case(kind, [integers(6, 1, high=-6), integers(5, high=-6)], out(bool))
        yield Case(kind, [quantized(int8, 30), quantized(int8, 30, scale=0.05)], out(bool))


def conversions():
    for old, new in itertools.permutations((bool, uint8, int16, int32, int64, float32), 2):
        yield Case("CAST", [floats(9, low=0, high=3).astype(old)], out(new))
    yield Case("CAST", [floats(9, low=-99, high=99)], out(int32))
    for dtype in (uint8, int16):
        yield Case("CAST", [float32([-1.5, 255.9, 300, -4e4, 1e10])], out(dtype))
    yield Case("CAST", [floats(9)], out(np.float16))
    yield Case("CAST", [floats(9).astype(np.float16)], out(float32))
    for dtype in (int8, uint8, int16):
        x = quantized(dtype, 50)
        yield Case("QUANTIZE", [floats(50, low=-4, high=4)], like(x))
        yield Case("QUANTIZE", [x], like(x, 1.3, 9))
        yield Case("DEQUANTIZE", [x], out(float32))
    yield Case("QUANTIZE", [quantized(uint8, 50)], like(quantized(int8)))
    yield Case("QUANTIZE", [quantized(int16, 50)], like(quantized(int8)))
    by_channel = quantized(int8, 3, 4, axis=1)
    yield Case("DEQUANTIZE", [by_channel], out(float32))
    yield Case("DEQUANTIZE", [const(floats(9).astype(np.float16))], out(float32))
    yield Case("BITCAST", [floats(5)], out(int32))
    yield Case("BITCAST", [integers(5, low=-(10**9), high=10**9)], out(uint8))
    yield Case("BITCAST", [integers(5, 2, dtype=int16)], out(np.uint32))


def reductions():
    kinds = ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
    for kind, axes, keep in itertools.product(kinds, ([1, 2], [-1, 0, 3], []), (False, True)):
        yield Case(kind, [floats(2, 3, 4, 2), ints(axes)], keep_dims=keep)
    for kind in kinds:
        yield Case(kind, [integers(3, 4), ints(1)])
        x = quantized(int8, 1, 2, 2, 5)
        yield Case(kind, [x, ints([1, 2])], like(x, 2, 9) if kind in kinds[:3] else None)
    for dtype in (uint8, int16):
        x = quantized(dtype, 1, 4, 3, 5)
        yield Case("MEAN", [x, ints([1, 2])], like(x, 0.6, 4), keep_dims=True)
    for kind in ("REDUCE_ANY", "REDUCE_ALL"):
        yield Case(kind, [bools(9, 2), ints([1])])
    for kind, dtype in itertools.product(("ARG_MAX", "ARG_MIN"), (int32, int64)):
        name = np.dtype(dtype).name.upper()
        yield Case(kind, [integers(4, 9, high=-7), ints([-1])], out(dtype), output_type=name)
        yield Case(kind, [quantized(uint8, 4, 9), ints(0)], out(dtype), output_type=name)
    yield Case("TOPK_V2", [floats(3, 9), ints(4)], [out(float32), out(int32)])
    yield Case("TOPK_V2", [integers(3, 9, high=-6), np.int32(5)], [out(int32), out(int32)])
    for exclusive, reverse in itertools.product((False, True), repeat=2):
        yield Case("CUMSUM", [floats(3, 4), ints(-2)], exclusive=exclusive, reverse=reverse)
    yield Case("SOFTMAX", [floats(2, 3, 5)], beta=0.7)
    yield Case("LOG_SOFTMAX", [floats(2, 5)])
    yield Case("L2_NORMALIZATION", [floats(3, 5) * np.float32([[1], [0], [1e-8]])])
    for radius in (1, 20):
        x = floats(1, 2, 2, 6)
        yield Case("LOCAL_RESPONSE_NORMALIZATION", [x], radius=radius, bias=2, alpha=0.3, beta=0.75)
    window = [ints(row, int64) for row in ([2, 3], [2, 1], [1, 2])]
    for function in (1, 2, 3, 4):
        inputs = [floats(5, 7), const(float32(0.5)), *window]
        yield Case("REDUCE_WINDOW", inputs, reduce_function=function)


def complex_numbers():
    z = (floats(2, 3) + 1j * floats(2, 3)).astype(np.complex64)
    for kind in ("REAL", "IMAG", "COMPLEX_ABS", "CAST"):
        yield Case(kind, [z], out(float32))
    yield Case("CAST", [floats(3)], out(np.complex64))
    yield Case("MUL", [z, z[:1] * 2])
    yield Case("RESHAPE", [z, ints([-1, 1])])
    yield Case("SHAPE", [z], out(int32), out_type="INT32")
    for lengths in ([4, 8], [2, 4], [1, 16]):
        yield Case("RFFT2D", [floats(2, 3, 6), ints(lengths)], out(np.complex64))


FAMILIES = [
    *(unary, quantized_unary, binary, quantized_binary),
    *(comparisons, conversions, reductions, complex_numbers),
]
