"""Where we are over a step from LiteRT, the exact result decides. `-s` prints both distances."""

import numpy as np
import pytest

from nnweave.ir import Quantization
from tests.tflite.cases import CASES
from tests.tflite.harness import Case, Operand, ints, litert, ours, out, quantized

ROUNDING = 0.52  # half a step, and a little for float32 and the softmax table


def distances(case, exact):
    """The largest distance from `exact`, in steps, of our result and of LiteRT's."""
    return [
        np.abs(runner(case.model())(*case.arrays)[0] - exact).max() for runner in (ours, litert)
    ]


def assert_within(steps, subject, found, theirs):
    print(f"\n{subject}: nnweave {found:.1f}, LiteRT {theirs:.1f}")
    assert found < steps


@pytest.mark.parametrize("kind", ["TANH", "LOGISTIC", "SOFTMAX"])
def test_int16_functions(kind):
    x = quantized(np.int16, 8000, 8, scale=2**-12)
    grown = np.exp(x.data * x.quant.scale)
    exact = {
        "TANH": np.tanh(x.data * x.quant.scale),
        "LOGISTIC": grown / (1 + grown),
        "SOFTMAX": grown / grown.sum(axis=1, keepdims=True),
    }[kind]
    options = {"beta": 1} if kind == "SOFTMAX" else {}
    case = Case(kind, [x], out(np.int16, 2**-15), **options)
    assert_within(ROUNDING, kind, *distances(case, np.minimum(exact * 2**15, 32767)))


@pytest.mark.parametrize(("old", "new"), [(6, 13), (33, 257)])
def test_bilinear_resizing(old, new):
    x = quantized(np.int8, 1, old, old, 4)
    case, in_floats = (
        Case("RESIZE_BILINEAR", [image, ints([new, new])], half_pixel_centers=True)
        for image in (x, x.data.astype(np.float32))
    )
    (exact,) = litert(in_floats.model())(*in_floats.arrays)
    assert_within(ROUNDING, f"resizing {old} to {new}", *distances(case, exact))


def _real(x, quant=None):
    quant = quant or x.quant
    return Operand(np.float32((x.data.astype(int) - quant.zero_point) * quant.scale), role=x.role)


def test_integer_lstms():
    """Those without a projection or normalisation, whose output is rounded once in each step."""
    found = []
    for case in CASES:
        if not case.intermediates or case.inputs[16] or case.inputs[-1]:
            continue
        x, operands = case.inputs[0], [x and _real(x) for x in case.inputs]
        for w, at in zip(case.inputs[1:5], range(12, 16), strict=True):
            if w:  # a bias is in the units of its gate's products
                operands[at] = _real(
                    case.inputs[at], Quantization.of(x.quant.scale * w.quant.scale)
                )
        in_floats, quant = Case(case.kind, operands, **case.options), case.outputs[0].quant
        (exact,) = litert(in_floats.model())(*in_floats.arrays)
        found.append(distances(case, exact / quant.scale + quant.zero_point))
    # The rounded output feeds the next step, which may add as much again.
    assert_within(2 * ROUNDING, "LSTM", *np.max(found, axis=0))
