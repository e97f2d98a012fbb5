"""Damages models and packages, then loads and runs them.

Only a result or an `Error` may come of it, and a result must be the one that `builtin` gives.
"""

import random
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np

import nnweave
from nnweave import ops
from nnweave.errors import UnsupportedError
from nnweave.testing import tolerance_of
from nnweave_tflite.format.schemas import CIRCLE, TFLITE
from tests.support import corpus
from tests.tflite import damage, harness, programs, samples
from tests.tflite.cases import CASES
from tests.tflite.quantized_net import QuantizedNet
from tests.tflite.random_net import RandomNet

LIMITS = {"tensor_bytes": 1 << 20, "memory_bytes": 1 << 24, "nodes": 2000, "package_bytes": 1 << 20}
OPTIONS = {"limits": LIMITS, "timeout": 2}
MOST_INPUT_ELEMENTS = 1 << 16
NETWORKS = 60
PUBLISHED = [
    *("hello_world_int8.tflite", "micro_speech_int8.tflite", "mnist_lstm_f32.tflite"),
    *("kws_dscnn_dynrange.tflite", "kws_dscnn_int8.tflite"),
]


@cache
def _families():
    """Models by operator, so that those with few cases get as much attention as the rest."""
    harness.reseed(0)
    by_kind = {}
    for case in (*CASES, *samples.unusual_cases()):
        by_kind.setdefault(case.kind, []).append(case)
    return [*by_kind.values(), *([program()] for program in programs.PROGRAMS * 3)]


@cache
def _network(seed):
    harness.reseed(seed)
    net = [harness.Net, partial(QuantizedNet, np.int8), partial(QuantizedNet, np.uint8)][seed % 3]
    return RandomNet(seed, net(), layers=5).net


def _sound_model(r):
    """Where the corpus is absent, a seed that would take a published model takes a network."""
    share, schema = r.random(), r.choice([TFLITE, CIRCLE])
    if share < 0.02 and (path := corpus.find(r.choice(PUBLISHED))):
        return path.read_bytes()
    if share < 0.15:
        return _network(r.randrange(NETWORKS)).model(schema)
    return r.choice(r.choice(_families())).model(schema)


def damaged(seed):
    """The bytes of a file, or the files of a package by name."""
    r = random.Random(seed)
    share = r.random()
    if share < 0.03:
        package = samples.zipped(samples.package_files(), stored=r.random() < 0.5)
        return damage.changed_bytes(r, r.choice([package, samples.described_model(b"a\nb\n")]))
    if share < 0.1:
        files = damage.bad_package(r, _sound_model(r))
        return files if r.random() < 0.5 else samples.zipped(files, r.choice(["", "net/"]))
    return r.choice([damage.well_formed] * 3 + [damage.changed_bytes])(r, _sound_model(r))


def attempt(seed, backend, options=OPTIONS, model=None, tolerance=0.0):
    """Whether the damaged model ran. `tolerance` is for rounding that its graph does not show."""
    model = damaged(seed) if model is None else model
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
        if isinstance(model, dict):
            model = samples.unzipped(model, Path(folder))
        try:
            session = harness.RUNTIME.load(model, backends=[backend], **options)
            if (arrays := _inputs(session.inputs, np.random.default_rng(seed))) is None:
                return False
            found = list(session.run(*arrays).values())
        except nnweave.Error:
            return False
        # A backend need not check the indices of an empty result, as `builtin` does.
        if backend != "builtin" and all(y.size for y in found):
            reference = harness.RUNTIME.load(model, backends=["builtin"])
            _compare(model, arrays, found, reference, tolerance)
        return True


def _inputs(specs, rng):
    arrays = []
    for spec in specs:
        shape = [2 if isinstance(size, str) else size for size in spec.shape]
        if np.prod([size or 1 for size in shape], dtype=float) > MOST_INPUT_ELEMENTS:
            return None
        low, high = (-2, 2) if spec.dtype.kind == "f" else (0, 3)  # many integers are indices
        if spec.quantization:
            low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max + 1
        numbers = rng.uniform(low, high, shape)
        arrays.append((numbers if spec.dtype.kind == "f" else np.floor(numbers)).astype(spec.dtype))
    return arrays


def _compare(model, arrays, found, reference, tolerance):
    """Integer models must give the same bits, and others what rounding can account for."""
    expected = list(reference.run(*arrays).values())
    assert [(y.dtype, y.shape) for y in found] == [(y.dtype, y.shape) for y in expected]
    if all(x.tolist() == y.tolist() for x, y in zip(found, expected, strict=True)):
        return
    shapes = {spec.name: x.shape for spec, x in zip(reference.inputs, arrays, strict=True)}
    try:
        graphs = list(harness.RUNTIME.import_graph(model, shapes=shapes).graph.walk())
    except UnsupportedError:  # an input's values decide the graph, so it cannot be inspected
        return
    if any(isinstance(node.op, ops.Random) for graph in graphs for node in graph.nodes):
        return
    floats = [value for graph in graphs for value in graph.values() if value.dtype.kind == "f"]
    assert floats, f"an integer model gave {found}, but {expected} on builtin"
    if any(value.data is not None and _is_extreme(value.data) for value in floats):
        return
    tolerance = max(tolerance, *map(tolerance_of, graphs))
    nearby = _nudged_runs(reference, arrays)
    for position, (x, y) in enumerate(zip(found, expected, strict=True)):
        with np.errstate(all="ignore"):
            x, y, others = (np.array(v, complex) for v in (x, y, [run[position] for run in nearby]))
            is_finite = np.isfinite(y)
            allowed = tolerance * np.abs(y[is_finite]).max(initial=1) + 4 * np.abs(others - y).max(
                0
            )
            is_wrong = is_finite & np.isfinite(allowed) & ~(np.abs(x - y) <= allowed)
        assert not is_wrong.any(), f"output {position} has {x[is_wrong]}, not {y[is_wrong]}"


def _is_extreme(weights):
    """With these, the order of a sum and whether padding is multiplied decide what becomes NaN."""
    with np.errstate(invalid="ignore"):
        return not (np.abs(weights.astype(float)) < 1e30).all()


def _nudged_runs(session, arrays):
    """The answers to float inputs that are off by some roundings: they show what is unstable."""
    rng, runs = np.random.default_rng(0), []
    for _ in range(8):
        session.reset()
        nudged = (
            np.asarray(x * rng.normal(1, 1e-5, x.shape), x.dtype) if x.dtype.kind == "f" else x
            for x in arrays
        )
        runs.append(list(session.run(*nudged).values()))
    return runs
