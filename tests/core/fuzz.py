"""Damages a warm cache, after which a load must still give the right answer."""

import os
import random
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import nnweave
from nnweave.cache import CacheMissWarning, mark_shipped
from nnweave_cli.main import main
from tests.support.corpus import REPOSITORY

DIGITS = REPOSITORY / "examples/digits/digits.tflite"
IMAGES = np.load(DIGITS.with_name("held_out.npz"))["image"]


def change_bytes(path, rng, others):
    data = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 2, 50])):
        data[rng.randrange(min(rng.choice([32, len(data)]), len(data)))] ^= rng.randrange(1, 256)
    path.write_bytes(data)


def zero_a_block(path, rng, others):
    """What a power cut leaves."""
    with path.open("r+b") as file:
        file.seek(rng.randrange(path.stat().st_size) // 512 * 512)
        file.write(bytes(512))


def resize(path, rng, others):
    size = path.stat().st_size
    os.truncate(path, rng.choice([0, rng.randrange(32), rng.randrange(size), size + 1, 1 << 33]))


def swap(path, rng, others):
    path.write_bytes(rng.choice(others).read_bytes())


def splice(path, rng, others):
    cut = rng.choice([8, 12, rng.randrange(path.stat().st_size)])
    path.write_bytes(path.read_bytes()[:cut] + rng.choice(others).read_bytes()[cut:])


def replace_by_no_file(path, rng, others):
    path.unlink()
    makers = [Path.mkdir, os.mkfifo, lambda link: link.symlink_to(rng.choice([link, *others]))]
    rng.choice(makers)(path)


DAMAGES = [change_bytes, zero_a_block, resize, swap, splice, replace_by_no_file]


def answers(folder, backend):
    """For the declared shape and for another, which has a prepared model of its own."""
    options = {"backends": [backend], "cache_dir": folder, "threads": 1}
    with nnweave.load(DIGITS, shapes={"image": IMAGES[:1].shape}, **options) as session:
        return [session.run(IMAGES[:count])["digit"].tobytes() for count in (1, 3)]


@cache
def warm_cache(backend):
    folder = tempfile.TemporaryDirectory()
    return folder, answers(Path(folder.name), backend)


def attempt(seed, backend):
    """No damage excuses a refusal, so an `nnweave.Error` is a fault too."""
    rng, (sound, expected) = random.Random(seed), warm_cache(backend)
    entries = sorted(path for path in Path(sound.name).glob("*/*"))
    models = [path for path in entries if path.parent.name == "models"]
    # Kernels are read only for a model that must be prepared again.
    victims = dict.fromkeys([rng.choice(models), *rng.choices(entries, k=rng.randrange(4))])
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(sound.name, Path(scratch, "cache"))
        for victim in victims:
            rng.choice(DAMAGES)(folder / victim.relative_to(sound.name), rng, entries)
        # Listing a cache reads every entry's index, and so does a miss in a shipped one.
        command = ["cache", "--cache-dir", str(folder), "--json"]
        listing = CliRunner().invoke(main, command, catch_exceptions=False)
        assert listing.exit_code == 0, listing.output
        mark_shipped(folder, rng.random() < 0.5)
        with warnings.catch_warnings(action="ignore", category=CacheMissWarning):
            assert answers(folder, backend) == expected
    return True
