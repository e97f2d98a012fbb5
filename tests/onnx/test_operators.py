"""Forms of the standard's operators that its own suite leaves out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.onnx.models import Const, agree, floats, ints, load, noise, ours, single

RNG = np.random.default_rng(0)
X = noise(RNG, 2, 4, 3, 5)
CHANNELS = [Const(abs(noise(RNG, 4))) for _ in range(4)]

EARLY_FORMS = [
    ("BatchNormalization", 7, (X, *CHANNELS), {"spatial": 1, "momentum": 0.5}),
    ("BatchNormalization", 7, (X, *[Const(abs(X[0]))] * 4), {"spatial": 0}),
    ("Clip", 7, (X,), {"min": -0.5}),
    ("Clip", 11, (X, Const(np.float32(1)), Const(np.float32(-1))), {}),
    ("Dropout", 7, (X,), {"ratio": 0.3}),
    ("Flatten", 11, (X,), {"axis": -1}),
    ("Gemm", 7, (X[0, 0], Const(X[0, 1]), floats(2)), {"transB": 1, "alpha": 2.0, "beta": 0.5}),
    ("Hardmax", 11, (X,), {"axis": 2}),
    ("InstanceNormalization", 7, (X, *CHANNELS[:2]), {}),
    ("LogSoftmax", 11, (X,), {}),
    ("LRN", 7, (X,), {"size": 3, "alpha": 0.7}),
    ("OneHot", 11, (np.array([[0, -1], [7, -9]]), ints(3), floats(-1, 2)), {"axis": 1}),
    ("Pad", 7, (X,), {"pads": [0, 0, 1, 2, 0, 1, 0, 0], "value": 1.5}),
    ("ReduceL2", 11, (X,), {"axes": [-1, 1], "keepdims": 0}),
    ("ReduceMean", 13, ((X * 9).astype(np.int32),), {"axes": [2]}),
    ("ReduceSum", 11, (X,), {"axes": [0]}),
    ("Slice", 9, (X,), {"starts": [1, -2], "ends": [9, -1], "axes": [1, 3]}),
    ("Softmax", 11, (X,), {"axis": 1}),
    ("Split", 11, (X,), {"split": [1, 3], "axis": 1, "outputs": 2}),
    ("Squeeze", 11, (X[:1, :, :1],), {}),
    ("Squeeze", 11, (X[:1, :, :1],), {"axes": [-2]}),
    ("STFT", 17, (X.reshape(2, -1, 1), Const(np.array(4)), Const(X[0, 0, 0])), {}),
    ("TopK", 9, (X.round(),), {"k": 2, "outputs": 2}),
    ("Unsqueeze", 11, (X,), {"axes": [-1, 0]}),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("kind", "opset", "operands", "attributes"), EARLY_FORMS, ids=[row[0] for row in EARLY_FORMS]
)
def test_early_opsets(kind, opset, operands, attributes, symbolic):
    agree(*single(kind, *operands, opset=opset, symbolic=symbolic, **attributes))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("iij,jk->ki", [(3, 3, 2), (2, 4)]),
        ("ba,c", [(2, 3), (4,)]),
        ("abc,abc->b", [(2, 3, 4), (2, 3, 4)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("ij->", [(3, 4)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [noise(np.random.default_rng(i), *shape) for i, shape in enumerate(shapes)]
    agree(*single("Einsum", *operands, equation=equation, symbolic=True))


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("size", [(1, 1, 4, 5), (2, 3, 2, 7), (1, 2, 3, 4, 5)])
def test_affine_grid(size, aligned):
    axes = len(size) - 2
    theta = noise(np.random.default_rng(0), size[0], axes, axes + 1)
    agree(*single("AffineGrid", theta, np.array(size), align_corners=aligned, symbolic=aligned))


ACTIVATIONS = {
    "RNN": {"activations": ["LeakyRelu"], "activation_alpha": [0.3]},
    "GRU": {"activations": ["HardSigmoid", "Softsign"], "linear_before_reset": 1, "clip": 0.8},
    "LSTM": {
        "activations": ["Sigmoid", "ScaledTanh", "Tanh"],
        "activation_alpha": [1.5],
        "activation_beta": [0.5],
        "input_forget": 1,
    },
}


@pytest.mark.parametrize(
    ("kind", "direction", "unusual"),
    list(itertools.product(ACTIVATIONS, ["forward", "reverse", "bidirectional"], [False, True])),
)
def test_recurrent_layers(kind, direction, unusual):
    rng, hidden = np.random.default_rng(1), 3
    count, rows = 1 + (direction == "bidirectional"), hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    weights = (Const(noise(rng, count, *s) / 2) for s in [(rows, 4), (rows, hidden), (2 * rows,)])
    operands = [
        noise(rng, 5, 2, 4),
        *weights,
        np.array([3, 5], np.int32),
        noise(rng, count, 2, hidden),
    ]
    if kind == "LSTM":
        operands += [noise(rng, count, 2, hidden), Const(noise(rng, count, 3 * hidden))]
    options = {
        k: v * count if isinstance(v, list) else v for k, v in ACTIVATIONS[kind].items() if unusual
    }
    options |= {"hidden_size": hidden, "direction": direction, "symbolic": unusual}
    agree(*single(kind, *operands, outputs=2 + (kind == "LSTM"), **options))


def test_float16_models_compute_in_float32_and_give_float16():
    x, w = noise(RNG, 3, 64).astype(np.float16), noise(RNG, 64, 5).astype(np.float16)
    (y,) = ours(*single("MatMul", x, Const(w)))
    assert y.dtype == np.float16
    exact = x.astype(float) @ w.astype(float)
    np.testing.assert_allclose(y, exact, rtol=2**-10)  # one last rounding


@pytest.mark.parametrize(
    ("kind", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}, 2, 6 / 12**0.5),
        ("Bernoulli", {}, 0.2, 0.4),
    ],
)
def test_random_operators(kind, attributes, mean, deviation):
    model, feeds = single(kind, np.full(10_000, 0.2, np.float32), seed=1.0, **attributes)
    session = load(model)
    first, second = (session.run(feeds)["y0"] for _ in range(2))
    margin = 0.05 * deviation  # five standard errors of 10,000 samples
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=margin)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(ours(model, feeds)[0], first)


def test_multinomial_follows_the_softmax():
    chances = np.array([[0.1, 0.6, 0.3]], np.float32)
    (picks,) = ours(*single("Multinomial", np.log(chances) + 4, sample_size=10_000, seed=1.0))
    # Five standard errors of 10,000 samples.
    np.testing.assert_allclose(np.bincount(picks[0]) / picks.size, chances[0], atol=0.025)


def test_dropout_in_training_scales_what_it_keeps():
    x = np.ones(10_000, np.float32)
    y, kept = ours(
        *single("Dropout", x, Const(np.float32(0.75)), Const(np.True_), outputs=2, seed=3)
    )
    np.testing.assert_array_equal(y, kept * 4)
    assert kept.mean() == pytest.approx(0.25, abs=0.025)  # five standard errors
