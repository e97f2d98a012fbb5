"""Nearest resizing picks the right side of a tie."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnxruntime
import pytest

from tests.onnx.models import floats, ints, load, ours, single
from tests.tflite import harness

HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
}
PLACES = {
    "asymmetric": lambda i, old, new, scale: i / scale,
    "half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda i, old, new, scale: (i + HALF) / scale - HALF if new > 1 else 0,
    "half_pixel_symmetric": lambda i, old, new, scale: (
        (i + HALF - new * HALF) / scale + (old - 1) * HALF
    ),
    "tf_half_pixel_for_nn": lambda i, old, new, scale: (i + HALF) / scale,
    "align_corners": lambda i, old, new, scale: Fraction(i * (old - 1), max(new - 1, 1)),
}


def line(size):
    return np.arange(size, dtype=np.float32).reshape(1, 1, 1, size)


def exact_picks(coordinates, rounding, old, new, scale):
    places = (PLACES[coordinates](i, old, new, scale) for i in range(new))
    return [min(max(ROUNDINGS[rounding](place), 0), old - 1) for place in places]


def resize(coordinates, rounding, *target):
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    return single("Resize", line(2), None, *target, symbolic=True, **options)[0]


@pytest.mark.parametrize(("coordinates", "rounding"), list(itertools.product(PLACES, ROUNDINGS)))
def test_onnx_against_rational_arithmetic(coordinates, rounding):
    rng = np.random.default_rng(0)
    for new, backend in ((6, "cpu"), (28, "builtin"), (39, "builtin")):
        session = load(resize(coordinates, rounding, None, ints(1, 1, 1, new)), backends=[backend])
        for old in set(range(2, 60)) - {new}:
            expected = exact_picks(coordinates, rounding, old, new, Fraction(new, old))
            assert session.run(line(old))["y0"].ravel().tolist() == expected, (old, new)
    for scale in (0.375, 1.75, 3, 7):
        session = load(resize(coordinates, rounding, floats(1, 1, 1, scale)))
        for old in rng.integers(3, 60, 5).tolist():
            expected = exact_picks(coordinates, rounding, old, int(old * scale), Fraction(scale))
            assert session.run(line(old))["y0"].ravel().tolist() == expected, (old, scale)


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_rounded_scale_has_onnx_runtimes_ties(coordinates, rounding):
    for scale in (0.4, 0.6, 2 / 3, 1.2, 4 / 3, 2.4):
        model = resize(coordinates, rounding, floats(1, 1, 1, scale))
        peer = onnxruntime.InferenceSession(model.SerializeToString())
        feeds = {"x0": line(60)}
        np.testing.assert_array_equal(ours(model, feeds), peer.run(None, feeds))


def test_a_kept_aspect_ratio_is_exact():
    for height, new_height in itertools.product((6, 14, 22, 26), (3, 9, 15, 19)):
        scale, width = Fraction(new_height, height), height * 3 // 2
        x = np.repeat(line(width), height, axis=2)
        options = {"keep_aspect_ratio_policy": "not_larger", "axes": [2, 3]}
        (y,) = ours(*single("Resize", x, None, None, ints(new_height, 999), **options))
        new = math.floor(width * scale + HALF)
        assert y[0, 0, 0].tolist() == exact_picks(
            "half_pixel", "round_prefer_floor", width, new, scale
        )


@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_tflite_has_literts_ties(options):
    """LiteRT's float32 steps define the operator, and models are trained with the same."""
    for old, new in np.random.default_rng(0).integers(1, 60, (40, 2, 2)):
        x = np.arange(old.prod(), dtype=np.float32).reshape(1, *old, 1)
        model = harness.Case("RESIZE_NEAREST_NEIGHBOR", [x, harness.ints(new)], **options).model()
        harness.assert_close(harness.ours(model)(x), harness.litert(model)(x), tolerance=0)
