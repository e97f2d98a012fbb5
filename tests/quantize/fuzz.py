"""Damages a minmax.bin, quantizes a model with it, and runs the file that results."""

import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

import nnweave
import nnweave_quantize as nq
from nnweave import compose, ops
from nnweave_builtin.observers.minmax_file import MinMaxFile, MinMaxRun
from tests.quantize.models import DIGITS, built, dense, noise

WORDS = 0, 1, 2, 2**31, 2**32 - 1, 0x7F800000, 0xFF800000, 0x7FC00000, 0x7F7FFFFF
ENDS = 0, 1e-45, 1e-30, 1e-6, 1, 1e4, 9e8, 1e20, 3e38, np.inf, np.nan


def _branches(b, x, y):
    """Layers whose scales depend on those of several tensors."""
    hidden = dense(b, x, "hidden", noise(8, 8), noise(8), relu=True)
    mixed = b.add(ops.Mul(), b.add(ops.Add(), hidden, y), b.add(ops.Sigmoid(), y))
    joined = compose.concat(b, [mixed, b.add(ops.HardSwish(), x), b.add(ops.Exp(), y)], 1)
    return [compose.reduce(b, ops.ReduceMean, joined, [1], keepdims=True), joined]


@cache
def _recorded(number):
    model = nq.Model([DIGITS, built(_branches, (1, 8), (1, 8))][number], backends=["builtin"])
    shapes = [(1, *spec.shape[1:]) for spec in model.inputs]
    samples = [tuple(noise(*shape, seed=seed) for shape in shapes) for seed in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        nq.record_minmax(model, samples, path := Path(folder, "minmax.bin"))
        return model, samples[0], list(MinMaxFile(path))


def _with_bad_records(runs, rng):
    """Most changes go to every run, since the widest of the runs would hide one."""
    runs = [MinMaxRun(*map(np.array, run)) for run in runs]
    for _ in range(rng.integers(1, 5)):
        side, kind = int(rng.random() < 0.2), rng.integers(10)
        row = rng.integers(len(runs[0][side]))
        ends = rng.choice(ENDS, 2) * rng.choice([-1, 1], 2)
        field, word = rng.choice(["model", "subgraph", "index"]), rng.choice(WORDS)
        for run in runs if rng.random() < 0.7 else runs[:1]:
            if kind == 0:
                run[side][field][row] = word
            else:
                run[side]["min"][row], run[side]["max"][row] = ends if kind == 1 else np.sort(ends)
    if rng.random() < 0.1:
        first = MinMaxRun(*(np.repeat(part, rng.integers(3, size=len(part))) for part in runs[0]))
        runs = [first, *runs[1 : rng.integers(4)]][rng.integers(2) :]
    return runs


def _with_bad_bytes(contents, rng):
    words = np.frombuffer(contents, "<u4").copy()
    for _ in range(rng.integers(1, 4)):
        words[rng.integers(len(words))] = rng.choice([*WORDS, *rng.integers(2**32, size=4)])
    return words.tobytes()[: rng.integers(len(contents)) if rng.random() < 0.2 else None]


def attempt(seed, backend):
    """Whether it ran. A file that we write must load, and give no NaN."""
    rng = np.random.default_rng(seed)
    model, sample, runs = _recorded(rng.integers(2))
    options = {
        "scheme": str(rng.choice(["int8", "uint8", "int16"])),
        "method": str(rng.choice(["minmax", "percentile", "moving_average"])),
        "integer_io": rng.random() < 0.3,
    }
    with tempfile.TemporaryDirectory() as folder:
        path, target = Path(folder, "minmax.bin"), Path(folder, "quantized.tflite")
        if rng.random() < 0.5:
            MinMaxFile(path).append(_with_bad_records(runs, rng))
        else:
            MinMaxFile(path).append(runs)
            path.write_bytes(_with_bad_bytes(path.read_bytes(), rng))
        try:
            nq.quantize(model, path, **options).save(target)
        except nnweave.Error:
            return False
        finally:
            with suppress(nnweave.Error):
                MinMaxFile(path).append(runs)
        # Compiling takes far longer than all the rest.
        backends = [backend if seed % 8 == 0 else "builtin"]
        with nnweave.load(target, backends=backends, float_io=True, cache=False) as session:
            results = session.run(*sample)
    assert not any(np.isnan(result).any() for result in results.values())
    return True
