"""ONNX has no atan2. Each exporter's spelling gives the angles that its framework does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.onnx.models import noise, parse, single

ANGLE_TOLERANCE = 1e-6
"""A few float32 roundings near pi."""
CONSTANTS = """zero = Constant<value_float=0.0>() one = Constant<value_float=1.0>()
    pi = Constant<value_float=3.14159265>() quarter = Constant<value_float=-1.57079633>()"""
QUADRANTS = """slope = Div(y, x) a = Atan(slope) up = Add(a, pi) down = Sub(a, pi)
    above = Greater(y, zero) turned = Where(above, up, down)
    left = Less(x, zero) angle = Where(left, turned, a)"""
EXPORTERS = {
    "torchscript": QUADRANTS + " z = Identity(angle)",
    "dynamo": QUADRANTS + " lost = IsNaN(angle) z = Where(lost, zero, angle)",
    "tf2onnx": """sx = Sign(x) sy = Sign(y) xx = Mul(sx, sx) yy = Mul(sy, sy)
        no_x = Sub(xx, one) no_y = Sub(yy, one) on_axis = Mul(sx, no_y) side = Add(sy, on_axis)
        left = Sub(sx, one) turns = Mul(side, left) offset = Mul(turns, quarter)
        safe = Add(x, no_x) slope = Div(y, safe) a = Atan(slope) kept = Mul(xx, a)
        z = Add(kept, offset)""",
}


def model(body):
    return parse(f"g (float[n] y, float[n] x) => (float[n] z) {{ {CONSTANTS} {body} }}")


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_angles_on_and_off_the_axes(run, exporter):
    rng = np.random.default_rng(0)
    y, x = np.where(rng.random((2, 200)) < 0.3, 0, rng.standard_normal((2, 200))).astype("f")
    (found,) = run(model(EXPORTERS[exporter]), {"y": y, "x": x})
    assert_allclose(found, np.arctan2(y, x), atol=ANGLE_TOLERANCE)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [("Sub(a, pi)", "Sub(a, one)", -1), ("Greater(y, zero)", "Greater(x, zero)", -np.pi)],
)
def test_another_formula_is_taken_literally(run, old, new, expected):
    feeds = {"y": np.float32([0]), "x": np.float32([-1])}
    (found,) = run(model(EXPORTERS["torchscript"].replace(old, new)), feeds)
    assert_allclose(found, expected, atol=ANGLE_TOLERANCE)


@pytest.mark.parametrize("size", [2, 20, 22, 400, 2 * 509])
def test_the_real_bins_of_a_spectrum_have_a_phase_of_0_or_pi(run, size):
    signals = noise(np.random.default_rng(size), 30, size, 1)
    (spectra,) = run(*single("DFT", signals, onesided=1))
    real, imaginary = spectra[:, [0, -1]].T
    assert_array_equal(np.arctan2(imaginary, real), np.float32(np.pi) * (real < 0))
