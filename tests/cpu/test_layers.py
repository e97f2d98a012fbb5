"""Layers with kernels or rewrites of their own, against float64 and ONNX Runtime."""

import math
from itertools import product

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.composites import LogSoftmax
from nnweave_builtin.kernels import evaluate
from tests.cpu.test_functions import ULPS, run_all
from tests.onnx.models import (
    Const,
    agree,
    assert_same,
    floats,
    ints,
    load,
    noise,
    ours,
    parse,
    peer,
    single,
)
from tests.support.kernel_cases import FLOAT, Case, group_norm

CPU = {"backends": ["cpu"], "strict": True, "threads": 2}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("length", [1, 2, 63, 66, 127, 254, 257, 400, 514, 729, 1031, 4096, 65536])
@pytest.mark.parametrize("inverse", [False, True])
def test_fourier_transform(rng, length, inverse):
    x = noise(rng, 2, length, 2, 2)
    exact = (np.fft.ifft if inverse else np.fft.fft)(x.astype(np.float64) @ [1, 1j], axis=1)
    (found,) = run_all(ops.Fft(1, inverse), x)
    # Rounding follows the size of the whole spectrum, over sums of up to 512 terms.
    assert np.abs(found @ [1, 1j] - exact).max() <= 2e-6 * np.abs(exact).max()


@pytest.mark.parametrize("size", [20, 150, 400, 1024])
def test_a_real_signals_end_bins_are_real(rng, size):
    """Otherwise their phase would be pi or -pi by chance."""
    window = Const(np.hanning(size).astype(np.float32))
    model, feeds = single("STFT", noise(rng, 2, 3000, 1), Const(np.array(97)), window)
    (found,) = ours(model, feeds, **CPU)
    ends = found[:, :, [0, -1], 1]
    assert not ends.any() and not np.signbit(ends).any()
    frames = np.lib.stride_tricks.sliding_window_view(feeds["x0"][..., 0], size, 1)[:, ::97]
    exact = np.fft.rfft(frames * window.array.astype(np.float64))
    assert np.abs(found @ [1, 1j] - exact).max() <= 2e-6 * np.abs(exact).max()  # as above


@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [
        ((3, 5000), 1, 1),
        ((2, 5000), 1, 300),
        ((2, 700), 1, 700),
        ((40, 50), 1, 8),
        ((90, 37), 0, 9),
    ],
)
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_is_a_stable_sort_with_nan_on_top(rng, shape, axis, count, largest):
    x = rng.choice(
        np.array([*range(-9, 9), -0.0, math.inf, -math.inf, math.nan, -math.nan], "f"), shape
    )
    x[0] = np.arange(shape[1]) * (1 if largest else -1)  # each beats all before it
    keys = np.where(np.isnan(x), 1e9, np.clip(x, -1e8, 1e8))
    order = np.argsort(-keys if largest else keys, axis, kind="stable").take(range(count), axis)
    values, positions = run_all(ops.TopK(axis, count, largest), x)
    np.testing.assert_array_equal(positions, order)
    assert values.tobytes() == np.take_along_axis(x, order, axis).tobytes()


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_keeps_the_digits_of_a_sure_class(rng, axis):
    x = (noise(rng, 45, 45) * 4).round()  # whole numbers subtract exactly, and tie
    x += np.diag(np.arange(45, dtype=np.float32))
    x[3, 5], x[7, 9], x[11, 13] = -math.inf, math.nan, math.inf
    with np.errstate(all="ignore"):
        shifted = x.astype(np.float64) - x.max(axis, keepdims=True)
        exact = shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)
    # An exponential, a sum and a logarithm each add their error.
    np.testing.assert_allclose(*run_all(LogSoftmax(axis), x), exact, rtol=2 * ULPS * 2.0**-24)


@pytest.mark.parametrize("place", [0, 20000, -1])
@pytest.mark.parametrize("kind", [ops.ReduceMin, ops.ReduceMax, ops.ReduceSum])
def test_a_long_reduction_sees_every_element(kind, place):
    x = np.zeros((3, 40001), np.float32)
    x[:, place] = -2, 3, math.nan
    exact = {ops.ReduceMin: np.min, ops.ReduceMax: np.max, ops.ReduceSum: np.sum}[kind]
    np.testing.assert_array_equal(*run_all(kind((1,)), x), exact(x, 1, keepdims=True))


def resized(shape, size, **attributes):
    return lambda rng: (
        "Resize",
        [noise(rng, *shape), None, None, ints(*shape[:2], *size)],
        attributes,
    )


def pooled(kind, **attributes):
    return lambda rng: (kind, [noise(rng, 2, 5, 21, 39)], attributes)


def regions(**attributes):
    def draw(rng):
        corners = rng.uniform((-2, -2, 6, 6), (6, 6, 15, 15), (9, 4)).astype(np.float32)
        operands = [noise(rng, 2, 70, 13, 14), corners, rng.integers(0, 2, 9)]
        return "RoiAlign", operands, {"output_height": 3, "output_width": 2} | attributes

    return draw


LAYERS = {
    "antialiased": resized((2, 3, 61, 45), (9, 20), mode="linear", antialias=1),
    "antialiased cubic": resized((1, 19, 17, 37), (9, 5), mode="cubic", antialias=1),
    "cubic by scales": lambda rng: (
        "Resize",
        [noise(rng, 1, 3, 40, 32), None, floats(1, 1, 0.25, 0.5)],
        {"mode": "cubic", "antialias": 1},
    ),
    "linear": resized((2, 9, 7, 11), (20, 35), mode="linear"),
    "linear signal": resized((2, 9, 37), (74,), mode="linear"),
    "nearest": resized((2, 9, 7, 11), (21, 33)),
    "dilated maximum": pooled("MaxPool", kernel_shape=[2, 3], strides=[1, 3], dilations=[3, 2]),
    "average": pooled("AveragePool", kernel_shape=[3, 5], strides=[2, 4], pads=[1, 2, 2, 1]),
    "regions": regions(sampling_ratio=2),
    "peaks of regions": regions(sampling_ratio=2, mode="max"),
    "grid": lambda rng: (
        "GridSample",
        [noise(rng, 2, 19, 7, 9), noise(rng, 2, 5, 21, 2)],
        {"padding_mode": "reflection"},
    ),
    "grid over colours": lambda rng: (
        "GridSample",
        [noise(rng, 2, 3, 7, 9), noise(rng, 2, 5, 21, 2)],
        {},
    ),
    "overlapping frames": lambda rng: (
        "Col2Im",
        [noise(rng, 2, 40, 9), ints(1, 97), ints(1, 40)],
        {"strides": [1, 7]},
    ),
    "dilated blocks": lambda rng: (
        "Col2Im",
        [noise(rng, 2, 12, 20), ints(9, 13), ints(3, 2)],
        {"strides": [2, 3], "dilations": [2, 3], "pads": [1, 2, 2, 1]},
    ),
    "scattered rows": lambda rng: (
        "ScatterND",
        [noise(rng, 9, 768), rng.integers(0, 9, (40, 1)), noise(rng, 40, 768)],
        {"reduction": "add"},
    ),
    "mirrored": lambda rng: (
        "Pad",
        [noise(rng, 2, 5, 37), ints(0, 2, 3, 0, 1, 0)],
        {"mode": "reflect"},
    ),
    "range": lambda rng: ("DynamicQuantizeLinear", [noise(rng, 1, 191, 177)], {"outputs": 3}),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", LAYERS)
def test_against_onnx_runtime(rng, name, symbolic):
    kind, operands, attributes = LAYERS[name](rng)
    agree(*single(kind, *operands, symbolic=symbolic, **attributes), **CPU)


NESTED_LOOPS = """g (int64 n, int64 m, bool go, float[k] x) => (float[k] y) {
    y = If(go) <else_branch = e () => (same) { same = Neg(x) }, then_branch = t () => (z) {
        z = Loop(n, "", x) <body = outer (int64 i, bool a, float[k] v) => (bool a, w) {
            u = Loop(m, "", v) <body = inner (int64 j, bool b, float[k] p) => (bool b, q) {
                q = Add(p, x)
            }>
            w = Sin(u)
        }>
    }>
}"""


def test_loops_that_data_ends_are_compiled_also_where_they_are_not_entered(rng):
    model = parse(NESTED_LOOPS)
    session = load(model, **CPU)
    for n, m, go in product((3, 0, 1), (0, 2), (True, False)):
        feeds = {"n": np.array(n), "m": np.array(m), "go": np.array(go), "x": noise(rng, 5 + n)}
        assert_same(list(session.run(feeds).values()), peer(model, feeds))


@pytest.mark.parametrize("groups", [1, 5])
def test_groups_of_channels_far_from_zero(rng, groups):
    x = noise(rng, 3, 31, 37, 35) + 100
    x[1] = 1234.567
    x[2, 3, 4, 34] = math.nan
    lines = x.astype(np.float64).reshape(3, -1, groups, 35 // groups)
    exact = (lines - lines.mean((1, 3), keepdims=True)) / np.sqrt(
        lines.var((1, 3), keepdims=True) + 1e-3
    )
    graph = Case("groups", "", FLOAT, x.shape, group_norm(groups)).sample(evaluate).graph
    (found,) = nnweave.load(nnweave.GraphModel(graph), **CPU).run(x).values()
    assert not found[1].any()
    # A mean near 100 is rounded to float32, by up to 4e-6.
    np.testing.assert_allclose(found, np.tanh(exact).reshape(x.shape), rtol=0, atol=5e-6)
