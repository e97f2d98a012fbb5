"""Rules for float arithmetic: each with a match and a near miss."""

import math

import numpy as np
import pytest

from nnweave import compose, ops
from tests.support.rewriting import kinds, simplified

ADD, SUB, MUL, DIV = ops.Add(), ops.Sub(), ops.Mul(), ops.Div()


def chain(s, x, *steps):
    for op, *operands in steps:
        x = s(op, x, *operands)
    return x


def conv(s, x=None, pad=0, kind=ops.Conv2D):
    op = kind(pads=((pad, pad), (pad, pad)), groups=2)
    return s(op, x or s.floats(1, 4, 4, 4), s.weights(4, 3, 3, 2), s.weights(4))


def batch_norm(s, x):
    return chain(s, x, (SUB, s.weights(4)), (DIV, s.constant([1, 2, 3, 4], "f")), (ADD, 0.5))


def shared(s):
    y = conv(s)
    return s(MUL, y, 3), y


def dense(s, x, bias):
    return s(ADD, compose.matmul(s, x, s.weights(x.shape[-1], 3)), bias)


def gelu(s, root=2**0.5, order=0):
    x = s.floats(20)
    gate = chain(s, x, (DIV, root), (ops.Erf(),), (ADD, 1))
    factors = [(x, gate, 0.5), (x, 0.5, gate), (gate, 0.5, x)][order]
    return chain(s, factors[0], (MUL, factors[1]), (MUL, factors[2]))


def tanh_gelu(s, cubic=0.044715):
    x = s.floats(20)
    inner = chain(s, x, (ops.Pow(), 3), (MUL, cubic), (ADD, x), (MUL, math.sqrt(2 / math.pi)))
    return chain(s, inner, (ops.Tanh(),), (ADD, 1), (MUL, s(MUL, 0.5, x)))


def hard_swish(s, *gate):
    x = s.given(np.linspace(-5, 5, 21, dtype=np.float32))
    return s(MUL, x, chain(s, x, *gate))


def softmax(s, sum_axis, one=None):
    x = s.floats(3, 3)
    powers = s(ops.Exp(), s(SUB, x, s(ops.ReduceMax((1,)), x)))
    total = s(ops.ReduceSum((sum_axis,)), powers)
    return s(MUL, powers, s(DIV, s.constant(one, "f"), total)) if one else s(DIV, powers, total)


def norm(s, spelling, axis=1, keepdims=True):
    def mean(value):
        return s(DIV, compose.reduce(s, ops.ReduceSum, value, [axis], keepdims), 6)

    def reciprocal(variance):
        return s(ops.Rsqrt(), s(ADD, variance, 1e-5))

    x, gain = s.floats(6, 6), s.weights(6)
    deviation = s(SUB, x, mean(x))
    match spelling:
        case "torch":
            spread = s(ops.Sqrt(), s(ADD, mean(s(ops.Pow(), deviation, 2)), 1e-5))
            return s(MUL, s(DIV, deviation, spread), gain)
        case "rms":
            root = s(ops.Sqrt(), s(ADD, mean(s(MUL, x, x)), 1e-5))
            return s(MUL, s(MUL, x, s(DIV, 1, root)), gain)
        case "flax":
            variance = s(ops.Maximum(), 0, s(SUB, mean(s(MUL, x, x)), s(ops.Pow(), mean(x), 2)))
            return s(MUL, deviation, s(MUL, reciprocal(variance), gain))
    factor = s(MUL, reciprocal(mean(s(ops.SquaredDifference(), x, mean(x)))), gain)
    return s(ADD, s(MUL, x, factor), s(SUB, s.weights(6), s(MUL, mean(x), factor)))


def embedding(s, on):
    indices = s.given(np.array([[0, 3, 4, -1, -9, 2**31 - 1]], np.int32))
    rows = compose.one_hot(s, indices, 4, s.constant(on, "f"), s.constant(0, "f"))
    return s(ops.Tanh(), dense(s, rows, s.weights(3)))


def attention(s, queries):
    return s(DIV, s(ops.MatMul(), s(ops.Transpose((1, 0)), queries), s.floats(5, 2)), 8)


MULTIPLES = np.arange(49, 4900, 49, dtype=np.float32)
CASES = {
    "bias": (lambda s: dense(s, s.floats("n2", 5, 4), s.weights(1, 3)), "FullyConnected"),
    "bias that raises the rank": (
        lambda s: dense(s, s.floats(5, 4), s.weights(1, 1, 3)),
        "FullyConnected Add",
    ),
    "bias by row": (lambda s: dense(s, s.floats(3, 4), s.weights(3, 1)), "FullyConnected Add"),
    "batched constant": (
        lambda s: s(ops.MatMul(), s.floats(2, 2, 4), s.weights(2, 4, 3)),
        "MatMul",
    ),
    "batch norm after": (lambda s: batch_norm(s, conv(s)), "Conv2D"),
    "batch norm after a transposed": (
        lambda s: batch_norm(s, conv(s, kind=ops.ConvTranspose2D)),
        "ConvTranspose2D",
    ),
    "scale of a shared result": (shared, "Conv2D Mul"),
    "batch norm before": (lambda s: conv(s, batch_norm(s, s.floats(1, 4, 4, 4))), "Conv2D"),
    "scale before padding": (lambda s: conv(s, s(MUL, s.floats(1, 4, 4, 4), 3), pad=1), "Conv2D"),
    "shift before padding": (
        lambda s: conv(s, s(ADD, s.floats(1, 4, 4, 4), 3), pad=1),
        "Add Conv2D",
    ),
    "huge shift before": (lambda s: conv(s, s(SUB, s.floats(1, 4, 4, 4), 1e6)), "Sub Conv2D"),
    "affines": (lambda s: chain(s, s.floats(9), (MUL, 3), (SUB, 1), (DIV, 7), (ADD, 2)), "Mul Add"),
    "rounding trick": (lambda s: chain(s, s.floats(9), (ADD, 3 << 22), (SUB, 3 << 22)), "Add Sub"),
    "rounding trick after a layer": (
        lambda s: chain(s, conv(s), (ADD, 3 << 22), (SUB, 3 << 22)),
        "Conv2D Add Sub",
    ),
    "offset that cancels against the data": (
        lambda s: chain(s, s.given(np.float32([1e6 + 1])), (SUB, 1e6), (MUL, 1.7), (MUL, 1.3)),
        "Sub Mul",
    ),
    "narrow feature before a layer": (
        lambda s: dense(s, chain(s, s.given(np.float32([[12.5003]])), (SUB, 12.5), (MUL, 3e3)), 0),
        "Sub FullyConnected",
    ),
    "scales by row and by column": (
        lambda s: chain(s, s.floats(3, 4), (MUL, s.weights(3, 1)), (MUL, s.weights(4))),
        "Mul Mul",
    ),
    "scales that overflow": (
        lambda s: chain(s, s.given(np.float32([1e-30])), (MUL, 1e30), (MUL, 1e30)),
        "Mul Mul",
    ),
    "division": (lambda s: s(DIV, s.given(MULTIPLES), 49), "Mul"),
    "division to be floored": (
        lambda s: chain(s, s.given(MULTIPLES), (DIV, 49), (ops.Floor(),)),
        "Div Floor",
    ),
    "square": (lambda s: s(ops.Pow(), s.floats(9), 2), "Mul"),
    "root": (lambda s: s(ops.Pow(), s.floats(9), 0.5), "Sqrt"),
    "other power": (lambda s: s(ops.Pow(), s.floats(9), 2.5), "Pow"),
    "temperature": (lambda s: s(ops.Softmax(0), s(DIV, s.floats(9), 3)), "Softmax"),
    "negative temperature": (lambda s: s(ops.Softmax(0), s(MUL, s.floats(9), -3)), "Mul Softmax"),
    "gelu": (gelu, "Gelu"),
    "gelu, x halved": (lambda s: gelu(s, order=1), "Gelu"),
    "gelu, gate halved": (lambda s: gelu(s, order=2), "Gelu"),
    "almost gelu": (lambda s: gelu(s, root=1.4), "Mul Erf Add Mul Mul"),
    "tanh gelu": (tanh_gelu, "Gelu"),
    "almost tanh gelu": (lambda s: tanh_gelu(s, 0.045), "Mul Mul Mul Add Mul Mul Tanh Add Mul"),
    "hard swish": (lambda s: hard_swish(s, (ADD, 3), (ops.Clip(0, 6),), (DIV, 6)), "HardSwish"),
    "hard sigmoid gate": (
        lambda s: hard_swish(s, (MUL, 1 / 6), (ADD, 0.5), (ops.Clip(0, 1),)),
        "HardSwish",
    ),
    "steeper gate": (
        lambda s: hard_swish(s, (MUL, 0.2), (ADD, 0.5), (ops.Clip(0, 1),)),
        "Mul Add Clip Mul",
    ),
    "softmax": (lambda s: softmax(s, 1), "Softmax"),
    "softmax by a reciprocal": (lambda s: softmax(s, 1, 1), "Softmax"),
    "reciprocal that raises the rank": (
        lambda s: softmax(s, 1, [[[1]]]),
        "ReduceMax Sub Exp ReduceSum Div Mul",
    ),
    "sum on another axis": (lambda s: softmax(s, 0), "ReduceMax Sub Exp ReduceSum Div"),
    "torch's norm": (lambda s: norm(s, "torch"), "Normalize Mul"),
    "rms norm": (lambda s: norm(s, "rms"), "Normalize Mul"),
    "flax's norm": (lambda s: norm(s, "flax"), "Normalize Mul"),
    "keras's norm": (lambda s: norm(s, "keras"), "Normalize Mul Add"),
    "one-hot": (lambda s: embedding(s, 1), "Clip Gather"),
    "scaled one-hot": (lambda s: embedding(s, 2), "Reshape Equal Where FullyConnected Tanh"),
    "attention's scale": (
        lambda s: attention(s, dense(s, s.floats(5, 4), 1)),
        "FullyConnected Transpose MatMul",
    ),
    "scale with nowhere to go": (lambda s: attention(s, s.floats(5, 3)), "Transpose MatMul Mul"),
}


@pytest.mark.parametrize("case", CASES)
def test_rule(case):
    build, expected = CASES[case]
    assert kinds(simplified(build)) == expected


@pytest.mark.parametrize("spelling", ["torch", "rms", "flax", "keras"])
@pytest.mark.parametrize("change", [{"axis": 0}, {"keepdims": False}])
def test_statistics_that_line_up_otherwise_are_no_norm(spelling, change):
    assert "Normalize" not in kinds(simplified(lambda s: norm(s, spelling, **change)))
