"""Groups of Dequantize, an operator and Quantize become integer operators; other pairs stay."""

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.ir import Bindings, Quantization, symbol
from nnweave.ir.types import int8, uint8
from nnweave.passes import simplify
from nnweave_builtin.kernels import evaluate
from tests.support.interpreter import interpret
from tests.support.rewriting import Sketch, kinds

INPUT, OTHER = Quantization.of(0.02, 3), Quantization.of(0.031, -9)
WINDOW = compose.Window((1, 1), (1, 1), ((1, 1), (1, 1)))


def real(s, *shape, quant=INPUT):
    return s(ops.Dequantize(), s.given(s.numbers.integers(-128, 128, shape, np.int8), quant))


def weights(s, *shape, axis=0):
    quant = Quantization.of(s.numbers.uniform(0.001, 0.003, shape[axis]), 0, axis)
    return s(ops.Dequantize(), s.constant(s.numbers.integers(-127, 128, shape), int8, quant))


def stored(s, x, quant=OTHER, dtype=int8):
    return s(ops.Quantize(dtype, quant), x)


def conv(s, x=None, w=None, bias=None):
    x = compose.channels_last(s, x or real(s, 1, 4, 5, 5))
    w = compose.channels_last(s, w or weights(s, 3, 4, 3, 3))
    return compose.channels_first(s, compose.conv(s, x, w, bias or s.weights(3), WINDOW))


def dense(s):
    product = compose.matmul(s, real(s, 2, 5, 4), weights(s, 4, 3, axis=1))
    return stored(s, s(ops.Add(), product, weights(s, 3)))


def dead_channel(s):
    w = s(ops.Dequantize(), s.constant([[1, -1] * 4, [127] * 8], int8, Quantization.of(1e-8)))
    bias = s.constant([0.9999 * 2**31 * INPUT.scale * 1e-8] * 2, "f")
    return stored(s, s(ops.FullyConnected(), real(s, 50, 8), w, bias))


def shared(s):
    y = s(ops.Tanh(), real(s, 9))
    return s(ops.Concat(0), s(ops.Dequantize(), stored(s, y)), y)


def deep_product(s, depth, shape=None):
    """Each term is as large as it can be."""
    full = np.full((1, depth), 127, int8)
    x = s(ops.Dequantize(), s.given(full, Quantization.of(0.01, -128), shape))
    return stored(s, s(ops.MatMul(), x, s(ops.Transpose((1, 0)), x)), Quantization.of(4000))


CASES = {
    "product that fills the accumulator": (lambda s: deep_product(s, 33_025), "Reshape MatMul"),
    "product past the accumulator": (
        lambda s: deep_product(s, 33_026),
        "Dequantize Reshape Dequantize MatMul Quantize",
    ),
    "floor of whole numbers": (
        lambda s: stored(
            s, s(ops.Floor(), real(s, 999, quant=Quantization.of(0.7))), Quantization.of(1)
        ),
        "Floor",
    ),
    "convolution": (
        lambda s: stored(s, s(ops.Clip(0, 6), conv(s))),
        "Transpose Conv2D Clip Transpose",
    ),
    "another type out": (
        lambda s: stored(s, conv(s), Quantization.of(0.03, 120), uint8),
        "Transpose Conv2D Transpose",
    ),
    "float input": (
        lambda s: stored(s, conv(s, x=s.floats(1, 4, 5, 5))),
        "Transpose Conv2D Quantize Transpose",
    ),
    "scales by input channel": (
        lambda s: stored(s, conv(s, w=weights(s, 3, 4, 3, 3, axis=1))),
        "Transpose Dequantize Conv2D Quantize Transpose",
    ),
    "bias past the accumulator": (
        lambda s: stored(s, conv(s, bias=s.constant([1e6, 0, 0], "f"))),
        "Transpose Dequantize Conv2D Quantize Transpose",
    ),
    "bias of a dead channel": (dead_channel, "FullyConnected"),
    "matrix product and bias": (dense, "FullyConnected"),
    "add": (lambda s: stored(s, s(ops.Add(), real(s, 9), real(s, 9, quant=OTHER))), "Add"),
    "add of a float": (
        lambda s: stored(s, s(ops.Add(), real(s, 9), s.floats(9))),
        "Dequantize Add Quantize",
    ),
    "average pool": (
        lambda s: stored(s, s(ops.AveragePool2D((2, 2)), real(s, 1, 4, 4, 2))),
        "AveragePool2D",
    ),
    "max pool": (
        lambda s: stored(s, s(ops.MaxPool2D((2, 2)), real(s, 1, 4, 4, 2)), INPUT),
        "MaxPool2D",
    ),
    "zero pad": (lambda s: stored(s, s(ops.Pad(((1, 2),)), real(s, 9))), "Pad Quantize"),
    "pad past the range": (
        lambda s: stored(s, s(ops.Pad(((1, 2),), value=3.5), real(s, 9))),
        "Dequantize Pad Quantize",
    ),
    "concat": (
        lambda s: stored(s, s(ops.Concat(0), real(s, 9), real(s, 9, quant=OTHER))),
        "Quantize Concat",
    ),
    "resize to another scale": (
        lambda s: stored(s, s(ops.Resize2D((5, 5), "linear"), real(s, 1, 3, 3, 2))),
        "Dequantize Resize2D Quantize",
    ),
    "softmax": (lambda s: stored(s, s(ops.Softmax(0), real(s, 9))), "Softmax"),
    "round trip of integers": (lambda s: stored(s, real(s, 99), INPUT), ""),
    "round trip of floats": (
        lambda s: s(ops.Dequantize(), stored(s, s.floats(99))),
        "Quantize Dequantize",
    ),
    "float result needed too": (shared, "Dequantize Tanh Quantize Dequantize Concat"),
}


@pytest.mark.parametrize("case", CASES)
def test_rule(case):
    build, expected_kinds = CASES[case]
    s = Sketch()
    (expected,) = s.run(build(s))
    simplify(s.graph, evaluate, checked=True)
    assert kinds(s.graph) == expected_kinds
    (found,) = interpret(s.graph, s.feed)
    # Integer and float steps round apart only where a result lies very near a tie.
    difference = np.abs(found.astype(float) - expected)
    assert difference.max() <= 1
    assert np.mean(difference > 1e-5) < 0.02


def test_a_size_is_computed_as_the_file_says():
    """The integer form gives 127.5 steps and rounds up; the file's division gives just under."""
    s = Sketch()
    width = s(ops.Dequantize(), s.given(np.uint8([255]), Quantization.of(0.13)))
    halved = s(ops.Dequantize(), stored(s, width, Quantization.of(0.26), uint8))
    (size,) = s.dims(compose.cast(s, s(ops.Mul(), halved, 1000), "int64"))
    (expected,) = s.run(s.add(ops.Iota(size)))
    simplify(s.graph, evaluate, checked=True)
    assert interpret(s.graph, s.feed)[0].shape == expected.shape


def test_a_free_depth_is_guarded():
    s = Sketch()
    simplify(s.finish([deep_product(s, 1, (1, symbol("n")))]), evaluate)
    (guard,) = s.graph.guards
    assert [guard.holds(Bindings({"n": n})) for n in (33_025, 33_026)] == [True, False]


def test_float_inputs_get_float_weights():
    s = Sketch()
    s.finish([conv(s, x=s.floats(1, 4, 5, 5))])
    simplify(s.graph, evaluate)
    assert not any(value.quant for value in s.graph.values())
