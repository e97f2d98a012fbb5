"""Building and simplifying take linear work, in the forms that tempt a rule to look far."""

import cProfile

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.ir import Quantization, fresh_symbol
from nnweave.ir.types import int8
from nnweave.passes import simplify
from nnweave_builtin.kernels import evaluate
from tests.support.rewriting import Sketch

FLIP, JOIN = ops.Transpose((1, 0)), ops.Concat(0)


def requantized_parts(s, count):
    parts = (s(ops.Dequantize(), s.given(np.int8([1]), Quantization.of(2))) for _ in range(count))
    return [s(ops.Quantize(int8, Quantization.of(3)), s(JOIN, *parts))]


def reshaped_parts(s, count):
    return [s(JOIN, *(s(ops.Reshape((4, 2, 3)), s(FLIP, s.floats(6, 4))) for _ in range(count)))]


def selected_parts(s, count):
    return [s(JOIN, *(s(ops.NonZero(fresh_symbol()), s.given([True])) for _ in range(count)))]


def fan_in_and_out(s, count):
    joined = s(JOIN, *(s(ops.Div(), s.floats(1, 4), 3) for _ in range(count)))
    return [s(ops.Softmax(1, 1 + turn), joined) for turn in range(count)]


def shared_bias(s, count):
    bias = s.floats(4)
    return [s(FLIP, s(ops.Add(), s(FLIP, s.floats(4, 3)), bias)) for _ in range(count)]


def slices_of_nested_parts(s, count):
    x = s.floats(1)
    return [compose.narrow(s, x := s(JOIN, x, s.floats(1)), 0, 0, 1) for _ in range(count)]


def branches_off_a_chain(s, count):
    x, outputs = s.floats(1), []
    for _ in range(count):
        x = s(ops.Tanh(), s(ops.Tanh(), x))
        outputs += compose.if_(s, s(ops.Less(), x, 0), lambda b: [], lambda b: [])
    return [x, *outputs]


@pytest.mark.parametrize(
    "form",
    [
        requantized_parts,
        reshaped_parts,
        selected_parts,
        fan_in_and_out,
        shared_bias,
        slices_of_nested_parts,
        branches_off_a_chain,
    ],
)
def test_work_is_linear(form):
    def calls(count):
        with cProfile.Profile() as profile:
            s = Sketch()
            simplify(s.finish(form(s, count)), evaluate)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # imports
    assert calls(210) < 3.3 * calls(70)
