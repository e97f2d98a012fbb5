"""A file that a command writes is what its suffix says."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import nnweave
from nnweave import TensorSpec
from nnweave.errors import InputError
from nnweave.ir import Quantization
from nnweave_cli.files.audio import AUDIO_FORMATS
from nnweave_cli.files.outputs import OutputFile
from nnweave_cli.files.pictures import PICTURE_SUFFIXES


def save(path, values, ends=None, **described):
    target = OutputFile(path, [TensorSpec("y", values.dtype, values.shape, **described)], ends)
    target.check()
    target.save({"y": values})
    return path


@pytest.mark.parametrize("seed", range(24))
def test_a_picture_has_the_outputs_pixels(tmp_path, seed):
    rng = np.random.default_rng(seed)
    channels = [1, 3, 4][seed % 3]
    pixels = rng.integers(0, 256, (*rng.integers(5, 9, 2), channels), np.uint8)
    pixels.flat[:2] = 0, 255
    stored, described = pixels, {}
    if kind := rng.integers(6):
        low, high = [(0, 1), (-1, 1), (0, 255), (-40, 9), (0, 1)][kind - 1]
        stored = np.float32(low + pixels / 255 * (high - low))
    if kind == 5:
        stored = (pixels - 128).view(np.int8)
        described = {"quantization": Quantization.of(1 / 255, -128)}
    stored = np.moveaxis(stored, -1, 0) if rng.random() < 0.5 else stored
    suffix = rng.choice([".png", ".PNG", ".tiff", ".webp"])
    path = save(
        tmp_path / f"y{suffix}", stored[None] if rng.random() < 0.7 else stored, **described
    )
    with Image.open(path) as image:
        got = np.atleast_3d(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]))
    np.testing.assert_array_equal(got, pixels)


def test_each_suffix_gets_its_own_format(tmp_path):
    values = np.random.default_rng(0).uniform(0, 1, (1, 6, 8)).astype(np.float32)
    for suffix in PICTURE_SUFFIXES:
        with Image.open(save(tmp_path / f"y{suffix}", values)) as image:
            assert (image.format, image.size) == (Image.registered_extensions()[suffix], (8, 6))
    stereo = np.resize(values, (1, 2, 4000))
    for suffix, kind in AUDIO_FORMATS.items():
        found = soundfile.info(save(tmp_path / f"y{suffix}", stereo, sample_rate=16000))
        assert (found.format, found.samplerate, found.channels) == (kind, 16000, 2)
    readers = {
        ".npy": np.load,
        ".bin": lambda path: np.fromfile(path, "<f4"),
        ".csv": lambda path: np.loadtxt(path, np.float32, delimiter=","),
        ".txt": lambda path: np.loadtxt(path, np.float32),
        ".json": lambda path: np.float32(json.loads(path.read_bytes())["y"]),
    }
    for suffix, read in readers.items():
        np.testing.assert_array_equal(read(save(tmp_path / f"y{suffix}", values)).flat, values.flat)


@pytest.mark.parametrize(
    ("name", "values", "complaint"),
    [
        ("y.png", np.zeros((2, 8, 8, 3)), "not one picture"),
        ("y.png", np.full((8, 8), np.nan), "NaN"),
        ("y.jpg", np.zeros((8, 8, 4)), "4 channels"),
        ("y.wav", np.zeros((49, 40)), "not a waveform"),
        ("y.flac", np.full(99, 2.0), "reach 2"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, values, complaint):
    with pytest.raises(InputError, match=complaint):
        save(tmp_path / name, values, sample_rate=8000)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    "command",
    [
        "run digits.tflite held_out.npz -o y.pdf",
        "run digits.tflite held_out.npz -o y.png",
        "run digits.tflite held_out.npz -o y.wav",
        "run digits.tflite held_out.npz --tensor logits --tensor digit -o y.npy",
        "profile digits.tflite --trace y.html",
        "profile digits.tflite --html y.png",
        "compare digits.tflite --html y.json",
        "calibrate digits.tflite held_out.npz -o y.json",
        "quantize digits.tflite held_out.npz -o y.pb",
        "convert digits.tflite -o y.zip",
        "trix compile digits.tflite -o y.tflite",
    ],
)
def test_a_wrong_suffix_is_refused_before_any_run(cli, monkeypatch, command):
    monkeypatch.setattr(nnweave.Session, "run", lambda *_: pytest.fail("it ran"))
    assert "Error: y." in cli(*command.split(), "--backends=builtin", status=1).stderr
    assert not list(Path().glob("y.*"))


def test_export_makes_no_folder_that_is_named_as_a_file(cli):
    assert "names a folder" in cli("export", "digits.tflite", "-o", "y.so", status=2).stderr
