"""Quantizes pretrained networks for the embedded targets, and runs the files there."""

import tempfile
from pathlib import Path

import numpy as np

import nnweave
import nnweave_quantize as nq
from benchmarks import hard_models
from tests.quantize.samples import sqnr
from tests.support import corpus
from tests.support.embedded import in_reals, left_to_the_cpu

CASES = [
    ("mobilenetv3_small_f32.onnx", "ethos-u"),
    ("mnist_lstm_f32.tflite", "ethos-u"),
    ("vit_tiny_f32.onnx", "tflite-micro"),
]


def samples(name, count, seed):
    if name in hard_models.MODELS:
        return hard_models.samples(name, count, seed)
    with np.load(corpus.find("eval_mnist_1000.npz")) as data:
        images = data["x"][500 * seed :][:count].reshape(-1, 1, 28, 28)
    return [(image / np.float32(255),) for image in images]


def measure(name, target, folder, count=20):
    """Calibrated on 100 samples, and measured by TFLite Micro on `count` others."""
    source, path = corpus.find(name), folder / "quantized.tflite"
    result = nq.quantize(source, samples(name, 100, 0), target=target)
    result.save(path)
    file, session = path.read_bytes(), nnweave.load(source)
    expected, found = [], []
    for inputs in samples(name, count, 1):
        session.reset()
        expected += session.run(*inputs).values()
        found += in_reals(file)(*inputs)
    return {
        "SQNR, dB": round(float(sqnr(expected, found)), 1),
        "multiply-adds in int8, %": round(result.multiply_adds.get("int8", 0)),
        "size": round(len(file) / source.stat().st_size, 2),
        "left to the host": left_to_the_cpu(file, folder) if target == "ethos-u" else None,
    }


if __name__ == "__main__":
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print(*case, measure(*case, Path(scratch)), flush=True)
