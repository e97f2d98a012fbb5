"""A minmax.bin is added to only on request, and none is ever lost."""

from pathlib import Path

import numpy as np
import pytest

import nnweave
import nnweave_quantize as nq
from nnweave_builtin.observers import MinMaxRecorder
from nnweave_builtin.observers.minmax_file import MinMaxFile
from tests.quantize.models import built, dense, noise

pytestmark = pytest.mark.filterwarnings("ignore:.*starts anew")


def trained(scale):
    return built(lambda b, x: dense(b, x, "y", scale * noise(4, 8)), (1, 8))


def by_command(model, data, append):
    nq.record_minmax(nq.Model(model, backends=["builtin"]), data, "minmax.bin", append=append)


def by_observer(model, data, append):
    observer = MinMaxRecorder("minmax.bin", append=True) if append else "minmax"
    with nnweave.load(model, observers=[observer], backends=["builtin"]) as session:
        for row in data:
            session.run(row[None])


@pytest.mark.parametrize("seed", range(3))
def test_a_file_holds_one_models_runs_and_every_run_is_kept(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    rng, counts = np.random.default_rng(seed), []
    for turn in range(6):
        if not (append := turn and rng.random() < 0.4):
            model, seen = trained(10.0**-turn), noise(0, 8)
            counts.append(0)
        data = noise(rng.integers(1, 4), 8, seed=turn)
        rng.choice([by_command, by_observer])(model, data, append)
        seen, counts[-1] = np.concatenate([seen, data]), counts[-1] + len(data)
        want = nq.calibrate(nq.Model(model, backends=["builtin"]), seen).ranges("minmax")["y"]
        assert nq.read_minmax(model, "minmax.bin").ranges()["y"] == pytest.approx(want)
    names = [*(f"minmax.{n}.bin" for n in range(1, len(counts))), "minmax.bin"]
    assert [len(list(MinMaxFile(name))) for name in names] == counts


def test_the_earlier_file_is_named_and_whole(cli, images):
    np.save("few.npy", images[:2])
    command = "calibrate", "digits.tflite", "few.npy", "--backends=builtin"
    cli(*command)
    earlier = Path("minmax.bin").read_bytes()
    with pytest.warns(match="kept in .*minmax.1.bin"):
        nq.record_minmax(nq.Model("digits.tflite", backends=["builtin"]), images[:1], "minmax.bin")
    assert Path("minmax.1.bin").read_bytes() == earlier
    assert cli.json(*command)["runs_in_file"] == 2
    assert cli.json(*command, "--append")["runs_in_file"] == 4
