"""Recovery, the verdict, and the raising of layers."""

from pathlib import Path

import numpy as np
import pytest

import nnweave
import nnweave_quantize as nq
from nnweave import compose, ops
from nnweave_quantize.equalization import equalize
from nnweave_quantize.moments import Moments, measure_moments, weights_key
from nnweave_quantize.rounding import nearest_results
from tests.quantize.models import built, dense, noise
from tests.quantize.samples import first_outputs, sqnr
from tests.quantize.test_quantizer import is_all_integer, operators, results_of
from tests.support.peers import start_litert

GAINS = np.float32([100, 30, 1, 1, 1, 1, 1, 1])


def on_builtin(body, *shapes, **options):
    return nq.Model(built(body, *shapes, **options), backends=["builtin"])


def litert_sqnr(model, result, samples, path):
    result.save(path)
    return sqnr(
        results_of(model.load(), samples), first_outputs(start_litert(path), samples[:, None])
    )


def conv(b, x, weights, **options):
    return b.add(ops.Conv2D(**options), x, b.constant(weights), b.constant(noise(len(weights)) / 9))


def relu(b, x):
    return b.add(ops.Clip(0), x)


def squeeze_excite(b, x):
    pooled = b.add(ops.ReduceMean((1, 2)), x := relu(b, x))
    return b.add(ops.Mul(), b.add(ops.Sigmoid(), conv(b, pooled, noise(8, 1, 1, 8) / GAINS)), x)


BETWEEN = {
    "relu": relu,
    "depthwise": lambda b, x: conv(b, relu(b, x), noise(8, 3, 3, 1) / 3, groups=8),
    "squeeze-excite": squeeze_excite,
    "residual": lambda b, x: b.add(ops.Add(), x, conv(b, x, noise(8, 1, 1, 1), groups=8)),
    "pools": lambda b, x: b.add(ops.MaxPool2D((2, 2)), b.add(ops.LeakyRelu(0.1), x)),
    "constants": lambda b, x: b.add(
        ops.Mul(), b.constant(1 + noise(8) / 9), b.add(ops.Sub(), b.constant(noise(8)), relu(b, x))
    ),
    "hard swish": lambda b, x: b.add(ops.HardSwish(), x),
    "silu": lambda b, x: b.add(ops.Mul(), x, b.add(ops.Sigmoid(), x)),
    "relu6": lambda b, x: b.add(ops.Clip(0, 60), x),
    "square": lambda b, x: b.add(ops.Mul(), x, x),
    "channels reversed": lambda b, x: compose.flip(b, relu(b, x), [3]),
}


def uneven(between):
    """Two channels are far wider than the others, and the last layer undoes that."""

    def body(b, x):
        wide = conv(b, x, noise(8, 1, 1, 4) * GAINS.reshape(8, 1, 1, 1))
        return conv(b, BETWEEN[between](b, wide), noise(4, 1, 1, 8, seed=1) / GAINS)

    return on_builtin(body, (1, 6, 6, 4))


@pytest.mark.parametrize("between", BETWEEN)
def test_equalizing_keeps_the_outputs(between):
    model, samples = uneven(between), noise(6, 6, 6, 4)
    imported = model.in_float
    equalized, rescaled = equalize(model, imported, imported.graph.nodes, nq.Dataset(samples))
    assert bool(rescaled) == (between not in ("relu6", "square", "channels reversed"))
    others = noise(4, 6, 6, 4, seed=1)
    assert sqnr(*(results_of(model.start(each), others) for each in (imported, equalized))) > 100


@pytest.mark.parametrize("between", ["depthwise", "squeeze-excite", "hard swish", "silu"])
def test_uneven_channels_are_recovered_in_int8(tmp_path, between):
    model, samples, others = uneven(between), noise(20, 6, 6, 4), noise(8, 6, 6, 4, seed=1)
    plain, recovered = (
        litert_sqnr(model, nq.quantize(model, samples, **options), others, tmp_path / "q.tflite")
        for options in ({"recovery": False, "min_sqnr": 0}, {})
    )
    assert is_all_integer(tmp_path / "q.tflite")
    assert recovered > max(plain + 10, 22)
    assert nq.compare(model, tmp_path / "q.tflite", others[:2]).first_divergence is None


@pytest.mark.parametrize("between", ["depthwise", "constants", "hard swish", "silu"])
@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_compare_pairs_equalized_tensors(tmp_path, between, suffix):
    model, samples, path = uneven(between), noise(20, 6, 6, 4), tmp_path / f"q{suffix}"
    nq.quantize(model, samples, min_sqnr=0).save(path)
    other = nq.Model(path, backends=["builtin"])
    written = {x.name for x in other.imported().graph.values() if x.name.endswith("/equalized")}
    layers = {each.name: each for each in nq.compare(model, other, samples[:4]).layers}
    assert written and written <= layers.keys()
    assert min(layers[name].own_sqnr for name in written) > 25  # wrong factors give under 10


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": 2, "strides": (2, 1)},
        {"groups": 4, "dilations": (1, 2), "pads": ((1, 0), (2, 1))},
    ],
)
def test_moments_give_the_mean_and_variance_of_a_layers_results(options):
    weights = noise(4, 2, 3, 4 // options.get("groups", 1))
    model = on_builtin(lambda b, x: conv(b, x, weights, **options), (1, 6, 7, 4))
    samples, (node,) = 2 + noise(5, 6, 7, 4).cumsum(axis=2), model.in_float.graph.nodes
    found = measure_moments(model, model.in_float, [node], nq.Dataset(samples))[weights_key(node)]
    results = results_of(model.load(), samples).reshape(-1, 4) - node.inputs[2].data
    w = weights.reshape(len(found.mean), -1, found.mean.shape[1])
    assert np.einsum("gci,gi->gc", w, found.mean).ravel() == pytest.approx(
        results.mean(0), rel=1e-3
    )
    variances = np.einsum("gci,gij,gcj->gc", w, found.covariance, w).ravel()
    assert variances == pytest.approx(results.var(0), rel=1e-3)


def test_rounding_by_effect_beats_nearest_on_other_inputs():
    seen, unseen = (
        noise(2000, 8, seed=n) @ noise(8, 100) + noise(2000, 100, seed=n + 2) / 9 for n in (1, 2)
    )
    weights, scales = noise(1, 6, 100), np.full((1, 6, 1), 0.05, np.float32)
    moments = Moments(np.zeros((1, 100)), np.cov(seen.T)[None].astype(np.float32), len(seen))
    nearest, aware = (
        sqnr(
            unseen @ weights[0].T,
            unseen @ (0.05 * nearest_results(weights, scales, (-127, 127), m)[0]).T,
        )
        for m in (None, moments)
    )
    assert aware > nearest + 5


def test_a_range_ends_where_its_reader_saturates(tmp_path):
    def body(b, x):
        return b.add(ops.HardSwish(), dense(b, x, "wide", np.eye(8), [-200] * 4 + [0] * 4))

    model, samples = on_builtin(body, (1, 8)), noise(40, 8)
    result = nq.quantize(model, samples)
    assert not result.raised_layers
    assert litert_sqnr(model, result, samples, tmp_path / "q.tflite") > 30
    assert nq.compare(model, tmp_path / "q.tflite", samples[:4]).first_divergence is None


@pytest.fixture(scope="module")
def fragile():
    """Small differences ride on a large offset between "up" and "down". No rescaling helps."""

    def body(b, x):
        for n, name in enumerate(["first", "up", "down", "last"]):
            weights = np.linalg.qr(noise(32, 32, seed=n))[0]
            bias = {"up": np.full(32, 200), "down": -200 * weights.sum(axis=1)}.get(name)
            x = dense(b, x, name, weights, bias)
        return x

    return on_builtin(body, (1, 32))


@pytest.mark.parametrize(("fallback", "to"), [("float", "weights"), ("int16", "int16")])
def test_only_the_layers_that_ruin_it_are_raised(tmp_path, fragile, fallback, to):
    result = nq.quantize(fragile, noise(40, 32), fallback=fallback)
    assert result.raised_layers == {"up": to, "down": to}
    assert result.multiply_adds == {"int8": 50, to: 50}
    found = litert_sqnr(fragile, result, noise(40, 32, seed=1), path := tmp_path / "q.tflite")
    assert min(found, result.verdict.sqnr) > 20
    assert is_all_integer(path) == (fallback == "int16")
    assert path.stat().st_size < 2.5 * 4 * 32 * 32  # all weights are int8


def test_int16_can_be_given_by_layer(tmp_path, fragile):
    result = nq.quantize(fragile, noise(40, 32), keep_int16=["up", "down"], fallback="none")
    result.save(path := tmp_path / "q.tflite")
    read = [read for name, read, _ in operators(path) if name == "FULLY_CONNECTED"]
    assert read == ["int8", "int16", "int16", "int8"]


def test_a_ruined_model_is_not_written(cli, fragile):
    nq.convert(fragile, "m.tflite")
    np.save("x.npy", noise(40, 32))
    command = "quantize", "m.tflite", "x.npy", "-o", "q.tflite", "--backends=builtin"
    said = cli(*command, "--fallback=none", status=1).stderr
    assert "not at least 20" in said and "--scheme weights gives" in said
    assert not Path("q.tflite").exists()
    verdict = cli.json(*command, "--min-sqnr=0")["verdict"]
    assert verdict["sqnr"] < 15 and verdict["agreement"] < 100
    said = cli(*command).stdout
    assert "calibrated on 32 sample(s)" in said and "on 8 held-out sample(s)" in said
    assert [line.split() for line in said.splitlines()[-2:]] == [
        ["up", "weights"],
        ["down", "weights"],
    ]


@pytest.mark.filterwarnings("ignore:.*all the same")
@pytest.mark.parametrize("continuous", [False, True])
def test_the_verdict_is_of_samples_that_calibration_did_not_see(continuous):
    """An outlier is clipped only if it was held out, and then the verdict must show that."""
    model = on_builtin(lambda b, x: dense(b, x, "y", np.eye(2)), (1, 2))
    seen = []
    for outlier in range(10):
        data = np.ones((10, 2), np.float32)
        data[outlier] = 100
        result = nq.quantize(model, nq.Dataset(data, continuous=continuous), min_sqnr=0)
        assert (result.samples, result.verdict.samples) == (8, 2)
        is_clipped = result.load().run(data[outlier, None])["y"].max() < 50
        assert is_clipped == (result.verdict.sqnr < 3)
        seen.append(is_clipped)
    assert sum(seen) == 2 and (seen[-2:] == [True, True] or not continuous)


def test_without_samples_the_verdict_says_what_it_rests_on(fragile):
    with pytest.warns(UserWarning, match="may be ruined"):
        assert nq.quantize(fragile, scheme="weights").verdict.source == "made-up"
    statistics = nq.calibrate(fragile, noise(9, 32))
    assert nq.quantize(fragile, statistics, min_sqnr=0).verdict.source == "made-up"
    assert nq.quantize(fragile, statistics, validation=noise(9, 32, seed=1)).raised_layers
    assert nq.quantize(fragile, noise(9, 32)).verdict.source == "calibration"
    with pytest.raises(nnweave.Error, match="needs samples"):
        nq.quantize(fragile, statistics, min_sqnr=10)


def test_a_transformers_products_round_each_row_and_its_table_has_a_scale_for_each(tmp_path):
    table = noise(50, 64) * np.geomspace(1, 300, 50, dtype=np.float32)[:, None]

    def body(b, ids):
        x = b.add(ops.Normalize(1e-6), b.add(ops.Gather(0), b.constant(table), ids))
        x = b.add(ops.Add(), x, b.constant(np.float32([60] + [0] * 63)))  # an outlier channel
        y = b.add(ops.Gelu(), dense(b, x, "up", noise(64, 64) * np.float32([0] + [1] * 63) / 8))
        return [dense(b, y, "down", noise(64, 64, seed=1) / 8), x]

    model = on_builtin(body, (1, 12), dtypes=["int32"])
    samples = np.random.default_rng(0).integers(50, size=(30, 12), dtype=np.int32)
    result = nq.quantize(model, samples[:20])
    assert result.multiply_adds == {"dynamic": 100} and not result.raised_layers
    assert litert_sqnr(model, result, samples[20:], tmp_path / "q.tflite") > 32


@pytest.mark.parametrize(("scheme", "size", "least"), [("float16", 0.55, 60), ("int4", 0.19, 17)])
def test_narrow_weights_stay_narrow_and_run_in_litert(tmp_path, scheme, size, least):
    def body(b, x):
        return dense(
            b, dense(b, x, "a", noise(128, 64), noise(128), relu=True), "b", noise(64, 128)
        )

    source, samples = built(body, (1, 3, 64)), noise(20, 3, 64)
    result = nq.quantize(model := nq.Model(source), samples, scheme=scheme, min_sqnr=least)
    assert result.multiply_adds == {scheme: 100}
    assert litert_sqnr(model, result, samples, path := tmp_path / "q.tflite") > least
    assert path.stat().st_size < size * 4 * 2 * 128 * 64
    assert sqnr(*(results_of(each, samples) for each in (result.load(), nnweave.load(path)))) > 35
    if scheme == "int4":
        assert {*nq.quantize(model, samples, scheme=scheme, min_sqnr=30).raised_layers} == {
            "a",
            "b",
        }


def test_a_model_that_a_minmax_file_ruins_is_refused(tmp_path, fragile):
    nq.record_minmax(fragile, noise(9, 32), path := tmp_path / "minmax.bin")
    with pytest.raises(nnweave.Error, match=r"may be ruined.*made-up"):
        nq.quantize(fragile, path)


@pytest.mark.parametrize(("fault", "words"), [(0, "all the same"), ([np.nan, 1], "gives NaN")])
def test_samples_that_prove_nothing_are_warned_of(fault, words):
    model = on_builtin(lambda b, x: dense(b, x, "y", np.eye(2)), (1, 2))
    with pytest.warns(UserWarning, match=words):
        nq.quantize(model, noise(10, 2), min_sqnr=0, validation=noise(4, 2) * np.float32(fault))


def test_a_minmax_file_is_judged_within_its_inputs_range(tmp_path):
    model = on_builtin(lambda b, x: conv(b, x, noise(4, 1, 1, 3)), (1, 8, 8, 3))
    samples = 1e3 * noise(8, 8, 8, 3)  # so that noise from 0 to 1 would all round to zero
    nq.record_minmax(model, samples, path := tmp_path / "minmax.bin")
    verdict = nq.quantize(model, path).verdict
    assert verdict.source == "made-up" and 20 < verdict.sqnr < 50  # 8 bits give no more


def test_the_verdict_takes_the_labels_that_eval_takes():
    def body(b, x):
        return b.add(ops.Transpose((0, 3, 1, 2)), conv(b, x, noise(3, 1, 1, 4)))

    model, samples = on_builtin(body, (1, 5, 6, 4)), noise(4, 5, 6, 4)
    by_pixel = np.random.default_rng(0).integers(3, size=(4, 5, 6))
    result = nq.quantize(model, samples, labels=by_pixel)
    assert result.accuracy == pytest.approx(nq.evaluate(model, samples, by_pixel).top1)
