import io
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from PIL import Image

import nnweave
import nnweave_quantize as nq
from nnweave import TensorSpec, ops
from nnweave.ir.types import float32, int32
from nnweave_cli.files import ImageOptions
from tests.quantize.models import built, noise

X = TensorSpec("x", float32, ("batch", 2, 3))
ROWS = noise(4, 2, 3)


def read(source, specs=(X,), **options):
    samples = nq.Dataset(source, **options).samples(specs)
    columns = zip(*(sample.fitted(specs) for sample in samples), strict=True)
    return [np.concatenate(column) for column in columns]


@pytest.mark.parametrize(
    "save",
    [
        np.save,
        lambda file, x: np.save(file, np.asfortranarray(x)),
        lambda file, x: np.save(file, x.astype(">f8")),
        lambda file, x: np.save(file, x[:, None]),
        np.savez,
        lambda file, x: np.savez(file, pictures=x, y=np.arange(4), scale=1.0),
        lambda file, x: np.savez_compressed(file, other=-x, x=np.asfortranarray(x)),
    ],
)
def test_an_array_file_gives_its_rows(tmp_path, save):
    with (path := tmp_path / "données.NPY").open("wb") as file:
        save(file, ROWS)
    np.testing.assert_array_equal(read(path)[0], ROWS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: {"x": ROWS},
        lambda: list(ROWS),
        ROWS.tolist,
        lambda: (row[None] for row in ROWS),
        lambda: ({"x": row} for row in ROWS),
        lambda: [[row] for row in ROWS],
    ],
)
def test_any_iterable_gives_its_items(make):
    np.testing.assert_array_equal(read(make())[0], ROWS)


def test_batches_are_split_for_a_model_that_takes_one_sample():
    samples = nq.Dataset([ROWS[:3], ROWS[3:]]).samples([TensorSpec("x", float32, (1, 2, 3))])
    np.testing.assert_array_equal([sample.arrays[0] for sample in samples], ROWS)


def test_several_inputs_go_by_name_or_in_order():
    specs, numbers = (X, TensorSpec("n", int32, (1,))), np.arange(4)
    for source in ({"n": numbers, "x": ROWS}, zip(ROWS, numbers, strict=True)):
        np.testing.assert_equal(read(source, specs), [ROWS, numbers])
    with pytest.raises(nnweave.Error, match="first axes must count samples"):
        read({"n": numbers[1:], "x": ROWS}, specs)
    with pytest.raises(nnweave.Error, match=r'sample 0: it has 1 array.*"n" int32'):
        read(list(ROWS), specs)


def test_a_folder_is_read_in_order_and_its_strays_are_counted(tmp_path):
    (tmp_path / "more").mkdir()
    for name, row in zip(["a.npy", "b.npy", "c.npy", "more/a.npy"], ROWS, strict=True):
        np.save(tmp_path / name, row)
    for stray in (".DS_Store", "README", "._a.npy", "more/labels.txt"):
        (tmp_path / stray).write_bytes(b"\0\5\26\7 not a sample")
    data = nq.Dataset(tmp_path)
    np.testing.assert_array_equal([sample.arrays[0] for sample in data.samples([X])], ROWS)
    assert (data.skipped, data.first_skipped) == (4, ["README", "labels.txt"])


def test_links_in_a_folder_are_followed_unless_they_lead_back(tmp_path):
    for name, row in zip(["data", "elsewhere"], ROWS, strict=False):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", row)
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/up").symlink_to(tmp_path)
    np.testing.assert_array_equal(read(tmp_path / "data")[0], ROWS[:2])


def test_images_and_sounds_are_fitted_to_the_input(tmp_path):
    Image.new("RGB", (9, 9), "white").save(tmp_path / "a.png")
    picture = TensorSpec("x", float32, (1, 4, 4, 3))
    (found,) = read(tmp_path, [picture], images=ImageOptions(range=(-1, 2)))
    np.testing.assert_array_equal(found, np.full((1, 4, 4, 3), 2))
    (tmp_path / "a.png").unlink()
    soundfile.write(tmp_path / "a.wav", np.full(160, 0.5), 16000)
    (found,) = read(tmp_path, [TensorSpec("x", float32, (1, 160))])
    np.testing.assert_array_equal(found, np.full((1, 160), 0.5))


def test_a_broken_sample_is_named(tmp_path, digits, images):
    np.save(path := tmp_path / "all.npy", images[:3])
    path.write_bytes(path.read_bytes()[:-5])
    np.save(pickled := tmp_path / "objects.npy", np.array([{}]))
    for folder in ("empty", "photos"):
        (tmp_path / folder).mkdir()
    (tmp_path / "photos/cut.png").write_bytes(b"\x89PN")
    for data, complaint in [
        (path, r"all\.npy: .*cut short: it declares float32\[3, 16, 16, 1\]"),
        (pickled, "pickled"),
        (tmp_path / "photos", r"cut\.png"),
        (tmp_path / "empty", "no samples"),
        (tmp_path / "absent", "absent: No such file"),
        (images[:0], "no samples"),
        (np.empty((10**15, 0)), "no samples"),
        ([images[0], images[1, 1:]], "sample 1: .*15"),
        ([images[0], images[1] * np.nan], "sample 1: .*no finite value"),
        (images[:2].astype(np.uint8), "sample 0: .*must be float32"),
        (7, "a path or an iterable"),
    ]:
        with pytest.raises(nnweave.Error, match=complaint):
            nq.calibrate(digits, data)


def test_memory_does_not_grow_with_the_samples(tmp_path):
    model, peaks = nq.Model(built(lambda b, x: b.add(ops.Abs(), x), (1, 4096))), []
    for count in (1, 50, 400):
        np.savez(tmp_path / "x.npz", noise(count, 4096))
        tracemalloc.start()
        assert nq.calibrate(model, tmp_path / "x.npz").samples == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 350 * 4096 * 4 / 20  # a twentieth of the added data


def test_state_is_reset_between_samples_unless_they_are_one_stream():
    def running_total(b, x):
        total = b.add(ops.Add(), b.state("total", np.zeros((1, 2), np.float32)), x)
        b.update_state("total", total)
        return b.add(ops.Abs(), total)

    model, ones = built(running_total, (1, 2)), np.ones((5, 2), np.float32)
    for continuous, most in ((False, 1), (True, 5)):
        ranges = nq.calibrate(model, nq.Dataset(ones, continuous=continuous)).ranges("minmax")
        assert ranges["output0"] == (1, most)


def test_a_terminal_shows_progress(monkeypatch, digits, images):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    nq.calibrate(digits, images[:2])
    assert "Calibrating" in terminal.getvalue()
