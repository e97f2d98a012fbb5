"""Published models and data, which `python -m tests.fetch` gets. Tests skip absent ones."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

REPOSITORY = Path(__file__).parents[2]
SHARED = REPOSITORY.parent / "shared"
FETCHED = REPOSITORY / ".models"
ONERT_SAMPLES = SHARED / "onert-samples"


def _existing(path: Path) -> Path:
    if not path.exists():
        pytest.skip(f"{path.name} is others' work and is not in {path.parent}")
    return path


@cache
def manifest() -> dict[str, dict]:
    """Each file's source, licence and checksum, and a model's inputs and the peers that run it."""
    entries = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return {entry["file"]: entry for entry in entries}


def model_names(*suffixes: str) -> list[str]:
    """The models, large ones included, whose names end in any of `suffixes` (default: all)."""
    models = (name for name, entry in manifest().items() if entry["format"] != "data")
    return [name for name in models if name.endswith(suffixes or "")]


def find(name: str) -> Path | None:
    """Where a corpus file is: beside the checkout, in `$NNWEAVE_LARGE_MODELS`, or fetched."""
    folders = filter(None, (SHARED / "corpus", os.environ.get("NNWEAVE_LARGE_MODELS"), FETCHED))
    return next((path for folder in folders if (path := Path(folder, name)).exists()), None)


def corpus_file(name: str) -> Path:
    """The path of a corpus file, or a skip."""
    return find(name) or _existing(FETCHED / name)


def onert_sample(name: str) -> Path:
    """The path of a file that onert wrote or runs, or a skip."""
    return _existing(ONERT_SAMPLES / name)


def sample_inputs(name: str, turn: int = 0, shapes=None) -> list[np.ndarray]:
    """Realistic arrays for a model, different for each `turn`, in the manifest's or any shapes."""
    corpus_file(name)
    rng = np.random.default_rng(turn)
    specs = manifest()[name]["inputs"]
    shapes = shapes or [spec["shape"] for spec in specs]
    return [
        np.array(_values(spec, tuple(shape), turn, rng), spec["dtype"], order="C")
        for spec, shape in zip(specs, shapes, strict=True)
    ]


def _values(spec, shape, turn, rng):
    low, high, is_float = spec["low"], spec["high"], spec["dtype"].startswith("float")
    if spec.get("source") == "photos":
        return low + (high - low) * np.stack([_photo(turn + i, shape) for i in range(shape[0])])
    if spec.get("source") == "speech" and (speech := find("eval_kws_speech_commands_1000.npz")):
        with np.load(speech) as data:
            stored = rng.choice(data["x"], shape[0])
            return (stored.astype(int) - data["zero_point"]) * data["scale"] if is_float else stored
    return rng.uniform(low, high, shape) if is_float else rng.integers(low, high + 1, shape)


def _photo(index, shape):
    photos = sorted(name for name in manifest() if name.startswith("photo_"))
    planar = shape[1] == 3
    size = shape[2:] if planar else shape[1:3]
    with Image.open(corpus_file(photos[index % len(photos)])) as image:
        pixels = np.asarray(image.convert("RGB").resize(size[::-1])) / 255
    return np.moveaxis(pixels, -1, 0) if planar else pixels
