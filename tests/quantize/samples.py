"""Real data for calibration, and measures of agreement, which the benchmark shares."""

import numpy as np
from PIL import Image

from tests.support import corpus

PHOTOS = "photo_astronaut.png", "photo_cat.png", "photo_coffee.png", "photo_text.png"
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def keywords():
    """Spectrograms of spoken words as the float model takes them, and their labels."""
    with np.load(corpus.corpus_file("eval_kws_speech_commands_1000.npz")) as data:
        return (data["x"].astype(np.float32) - int(data["zero_point"])) * data["scale"], data["y"]


def crops(model, count, seed, **changes):
    """Random parts of the corpus photos as inputs of a model, each with its batch axis."""
    (spec,) = corpus.manifest()[model]["inputs"]
    spec = spec | changes
    planar = spec["shape"][1] == 3
    size = spec["shape"][2:] if planar else spec["shape"][1:3]
    photos = [Image.open(corpus.corpus_file(name)).convert("RGB") for name in PHOTOS]
    rng, result = np.random.default_rng(seed), []
    for number in range(count):
        photo = photos[number % len(photos)]
        side = int(min(photo.size) * rng.uniform(0.5, 1))
        left, top = (rng.integers(0, extent - side + 1) for extent in photo.size)
        box = left, top, left + side, top + side
        pixels = np.asarray(photo.crop(tuple(map(int, box))).resize(size[::-1])) / 255
        if spec["low"] < -2:
            pixels = (pixels - IMAGENET_MEAN) / IMAGENET_STD
        else:
            pixels = spec["low"] + (spec["high"] - spec["low"]) * pixels
        pixels = np.moveaxis(pixels, -1, 0) if planar else pixels
        result.append(np.ascontiguousarray(pixels[None], np.float32))
    return result


def first_outputs(run, samples):
    """`run` is a peer's, and `samples` have their batch axis."""
    return np.concatenate([np.array(next(iter(run([sample])))) for sample in samples])


def accuracy(run, samples, labels):
    return 100 * np.mean(first_outputs(run, samples[:, None]).argmax(-1) == labels)


def sqnr(expected, found):
    expected = np.asarray(expected, float)
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(expected**2) / np.sum((expected - found) ** 2))
