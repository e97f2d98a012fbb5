import pickle

import numpy as np
import pytest

import nnweave
import nnweave_quantize as nq
from nnweave import ops
from nnweave.ir import symbol
from nnweave_quantize.extremes import RunExtremes
from nnweave_quantize.histograms import BINS, count_elements
from nnweave_quantize.statistics import METHODS, Statistics
from tests.quantize.models import built, noise
from tests.support.corpus import onert_sample


def of_runs(runs):
    extremes, histograms = RunExtremes(1), np.zeros((1, BINS))
    for run in runs:
        extremes.add(bounds := np.float32([[run.min(), run.max()]]))
        count_elements(histograms, run[None], bounds, np.array([run.size]))
    return Statistics(["x"], extremes, {}, {"x": histograms[0]})


def test_percentiles_interpolate_over_the_runs_extremes():
    runs = noise(37, 10)
    expected = np.percentile(runs.min(1), 5), np.percentile(runs.max(1), 95)
    assert of_runs(runs).ranges("percentile", 95)["x"] == pytest.approx(expected)


def test_percentiles_of_many_runs_stay_close_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("nnweave_quantize.extremes.EXACT_RUNS", 256)
    runs = noise(5000, 4)
    parts = [of_runs(part) for part in np.split(runs, 5)]
    for whole in (of_runs(runs), sum(parts)):
        _, high = whole.ranges("percentile", 90)["x"]
        assert np.mean(runs.max(1) < high) == pytest.approx(0.9, abs=2 / 256)
        assert len(pickle.dumps(whole.extremes)) < 256 * 100


def test_the_moving_average_follows_the_extremes_of_batches():
    runs = noise(16 * 5 + 3, 10)
    batches = [runs[first : first + 16] for first in range(0, len(runs), 16)]
    average = np.array([batches[0].min(), batches[0].max()])
    for batch in batches[1:]:
        average = 0.9 * average + 0.1 * np.array([batch.min(), batch.max()])
    assert of_runs(runs).ranges("moving_average")["x"] == pytest.approx(average)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_least_squared_error_is_near_that_of_a_full_search(symmetric):
    runs = np.random.default_rng(0).laplace(0.5, size=(8, 4000)).astype(np.float32)

    def error(low, high):
        step = (high - low) / 15
        return np.mean((np.round((np.clip(runs, low, high) - low) / step) * step + low - runs) ** 2)

    ends = np.linspace(2, 9, 15)
    best = min(error(-a, b) for a in ends for b in ([a] if symmetric else ends))
    found = error(*of_runs(runs).ranges("mse", steps=15, symmetric=symmetric)["x"])
    assert found < 1.05 * best < error(runs.min(), runs.max()) / 2


@pytest.mark.parametrize("rows", [5000, symbol("rows")], ids=str)
def test_a_histogram_stands_for_every_channel_and_keeps_a_lone_peak(rows):
    model = built(lambda b, x: b.add(ops.Neg(), x), (rows, 4))
    tensor = np.zeros((5000, 4), np.float32) + np.float32([1, 2, 4, 8])
    tensor[8, 1] = 20
    statistics = nq.calibrate(model, [tensor])
    counts = statistics.histograms["x0"]
    assert counts[counts > 0] == pytest.approx([5000] * 4 + [1], rel=0.1)
    assert 17 < statistics.ranges()["x0"][1] <= 20


def test_statistics_from_separate_processes_merge(digits, images):
    whole = nq.calibrate(digits, images[:80])
    parts = (nq.calibrate(digits, part) for part in (images[:32], images[32:80]))
    merged = sum(pickle.loads(pickle.dumps(part)) for part in parts)
    assert merged.samples == 80
    for method in METHODS:
        expected = whole.ranges(method)
        assert merged.ranges(method) == {name: pytest.approx(expected[name]) for name in expected}
    for name, sums in whole.channel_sums.items():
        assert merged.channel_sums[name] == pytest.approx(sums)
    with pytest.raises(nnweave.Error, match="same model"):
        whole + of_runs(noise(2, 2))


def test_a_minmax_file_stands_in_for_its_data(tmp_path, digits, images):
    for part in (images[:16], images[16:40]):
        nq.record_minmax(digits, part, tmp_path / "m", append=True)
    stored, direct = nq.read_minmax(digits, tmp_path / "m"), nq.calibrate(digits, images[:40])
    for method in ("minmax", "percentile", "moving_average"):
        found = stored.ranges(method)
        for name, span in direct.ranges(method).items():
            assert found[name] == pytest.approx(span, rel=1e-5, abs=1e-9)
    with pytest.raises(nnweave.Error, match="needs histograms"):
        nq.quantize(digits, tmp_path / "m", method="mse")


def test_onerts_minmax_file_serves_its_own_model_and_no_other(tmp_path, digits, images):
    chain, theirs = onert_sample("chain.tflite"), onert_sample("minmax.bin")
    assert nq.read_minmax(chain, theirs).ranges()["x"] == (-8, 40)
    assert not nq.quantize(chain, theirs).float_layers
    nq.record_minmax(digits, images[:1], ours := tmp_path / "m")
    for model, path in ((digits, theirs), (chain, ours)):
        with pytest.raises(nnweave.Error, match=r"not recorded from .* operator 3"):
            nq.quantize(model, path)
    with pytest.raises(nnweave.Error, match="not recorded from"):
        nq.record_minmax(chain, noise(1, 4), ours, append=True)
    with pytest.raises(nnweave.Error, match="of another model"):
        nq.quantize(digits, nq.read_minmax(chain, theirs))
