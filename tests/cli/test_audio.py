"""Recordings of any format and rate, in every command that reads them."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnweave import TensorSpec
from nnweave.errors import InputError
from nnweave_cli.files import ImageOptions, read_input
from nnweave_tflite.format.packing import pack
from nnweave_tflite.format.schemas import METADATA
from tests.tflite.harness import Net

FORMATS = ["WAV", "RF64", "AIFF", "FLAC", "OGG", "MP3"]
LOSSY = {"OGG", "MP3"}


def tone(pitch, rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


def read(path, rate):
    spec = TensorSpec("x", np.dtype(np.float32), ("n",), sample_rate=rate)
    return read_input(path, spec, ImageOptions())


def doubler(length, rate=None):
    net = Net()
    x = net.input(np.zeros((1, length), np.float32))
    net.returns(net.apply("ADD", x, x))
    if rate:
        note = {"content": {"properties": {"kind": "AudioProperties", "sample_rate": rate}}}
        data = np.frombuffer(pack(METADATA, {"subgraphs": [{"inputs": [note]}]}), np.uint8)
        net.file.record["metadata"] = [{"name": "TFLITE_METADATA", "buffer": net.file.buffer(data)}]
    return net.model()


@pytest.mark.parametrize("container", FORMATS)
def test_a_tone_keeps_its_pitch_at_any_rate(tmp_path, container):
    rng = np.random.default_rng(FORMATS.index(container))
    for _ in range(3):
        given, wanted = rng.choice([8000, 16000, 22050, 44100, 48000], 2).tolist()
        pitch = rng.uniform(200, 2000)
        # Above half of the model's rate, a tone must be filtered out, not folded down.
        whistle = 0.3 * tone(0.6 * wanted, given) * (given >= 2 * wanted)
        soundfile.write(
            path := tmp_path / "a", tone(pitch, given) + whistle, given, format=container
        )
        got, want = read(path, wanted), tone(pitch, wanted)
        assert got.shape == want.shape
        # 16-bit samples, or a codec's loss; a tone at another rate would be off by up to 1.
        # The filter rings at the two ends.
        np.testing.assert_allclose(
            got[1200:-1200], want[1200:-1200], atol=0.1 if container in LOSSY else 2e-4
        )


@pytest.mark.parametrize("container", FORMATS)
def test_a_recording_that_is_cut_short_is_refused(tmp_path, container):
    rng = np.random.default_rng(0)
    soundfile.write(path := tmp_path / "a", rng.uniform(-0.5, 0.5, 32000), 16000, format=container)
    whole = path.read_bytes()
    for size in rng.integers(16, len(whole) - 8, 12):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError):
            read(path, 16000)


@pytest.mark.parametrize("in_metadata", [True, False])
def test_every_command_resamples(cli, in_metadata):
    Path("m.tflite").write_bytes(doubler(8000, 16000 if in_metadata else None))
    Path("sounds").mkdir()
    soundfile.write("sounds/a.flac", tone(440, 48000), 48000)
    options = ["--backends=builtin", *([] if in_metadata else ["--rate=16000"])]
    for command in (
        "run m.tflite sounds/a.flac -o y.wav",
        "bench m.tflite sounds/a.flac --runs 1",
        "profile m.tflite sounds/a.flac --seconds 0",
        "calibrate m.tflite sounds",
        "quantize m.tflite sounds -o q.tflite",
        "compare m.tflite q.tflite sounds --html p.html",
        "compare m.tflite sounds/a.flac",
        "run q.tflite sounds/a.flac",
    ):
        assert "was fed" not in cli(*command.split(), *options).stderr
    samples, rate = soundfile.read("y.wav")
    assert rate == 16000
    np.testing.assert_allclose(samples[500:-500], 2 * tone(440, 16000)[500:-500], atol=4e-4)


def test_a_rate_that_nothing_confirms_is_said(cli):
    Path("m.tflite").write_bytes(doubler(8000))
    soundfile.write("a.wav", np.zeros(8000), 48000)
    for command in "run", "calibrate":
        assert "own 48,000 Hz" in cli(command, "m.tflite", "a.wav", "--backends=builtin").stderr


def test_an_mp3_whose_length_is_only_estimated_is_read_whole_or_refused(tmp_path):
    noise, path = np.random.default_rng(0).uniform(-0.5, 0.5, 60000), tmp_path / "a.mp3"
    outcomes = set()
    for mode, level in ("CONSTANT", 0.5), ("VARIABLE", 0.1), ("VARIABLE", 0.9):
        soundfile.write(path, noise, 16000, bitrate_mode=mode, compression_level=level)
        path.write_bytes(re.sub(b"Xing|Info", bytes(4), path.read_bytes()))
        try:
            outcomes.add(len(read(path, 16000)) >= len(noise))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
