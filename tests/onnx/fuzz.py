"""Damaged ONNX files, for `python -m tests.fuzz onnx FIRST COUNT`.

They start as models of the node suite, which between them use every standard operator, as random
graphs, or as the programs of `programs.py`. What runs on a backend must agree with builtin.
"""

import random
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx

import nnweave
from nnweave_onnx.schema import parse_model
from tests.onnx import damage
from tests.onnx.models import RUNTIME
from tests.onnx.node_suite import cases, plain
from tests.onnx.programs import programs
from tests.onnx.random_graphs import RandomGraph

LIMITS = {"tensor_bytes": 1 << 23, "memory_bytes": 1 << 26, "nodes": 5000}
BY_CHANCE = ("Random", "Bernoulli", "Multinomial", "Dropout")
TOLERANCE = 2e-3
"""Of an output's largest value. It admits a step of float16; a miscompile is off by far more."""


@cache
def _families():
    by_operator = defaultdict(list)
    for case in cases().values():
        if "expanded" not in case.name:
            names, inputs = (info.name for info in case.model.graph.input), case.data_sets[0][0]
            feeds = dict(zip(names, map(plain, inputs), strict=False))
            by_operator[case.model.graph.node[-1].op_type].append((case.model, feeds))
    return list(by_operator.values()), programs()


def _of_any_kind(rng):
    suite, written = _families()
    if (draw := rng.random()) < 0.06:
        graph = RandomGraph(rng.randrange(2**32))
        return graph.model, graph.feeds
    return rng.choice(written if draw < 0.25 else rng.choice(suite))


def _with_some_inputs_stored(model, feeds, rng):
    model, feeds = onnx.ModelProto.FromString(model.SerializeToString()), dict(feeds)
    for name, array in list(feeds.items())[1:]:
        if hasattr(array, "dtype") and rng.random() < 0.5:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    return model, feeds


def write_damaged(seed, path, choose=_of_any_kind):
    """Save the seed's file, and return the inputs that suited it before."""
    rng = random.Random(seed)
    model, feeds = _with_some_inputs_stored(*choose(rng), rng)
    if model.graph.initializer and rng.random() < 0.1:
        damage.store_sparse(model)
    if rng.random() < 0.1:
        damage.store_outside(model, path.with_name("weights"))
    if rng.random() < 0.05:
        damage.nest(model, rng.choice([1, 2, 25]))
    if seed % 4:
        for _ in range(rng.randint(1, 2)):
            damage.change_field(model, rng)
    data = model.SerializeToString()
    path.write_bytes(data if seed % 4 else damage.change_bytes(data, rng))
    return feeds


def _fitted(spec, given):
    """The case's own input, repeated or cut to the shape that the damaged file declares."""
    if not isinstance(given, np.ndarray) or given.dtype != spec.dtype:
        return given
    sizes = zip(spec.shape, (*given.shape, *[2] * len(spec.shape)), strict=False)
    return np.resize(given, [min(size, 1000) if isinstance(size, int) else n for size, n in sizes])


def _outputs(path, feeds, backend):
    """`None` if the file is refused."""
    try:
        session = RUNTIME.load(path, backends=[backend], limits=LIMITS, timeout=1, cache=False)
        return session.run({s.name: _fitted(s, feeds.get(s.name)) for s in session.inputs})
    except nnweave.Error:
        return None


def _has_one_answer(path):
    """Without its epsilon, a norm of a constant line divides rounding noise by rounding noise."""
    model = parse_model(path.read_bytes())
    nodes = damage.nodes_of(model)
    epsilons = [a.f for node in nodes for a in node.attribute if a.name == "epsilon"]
    by_chance = any(node.op_type.startswith(BY_CHANCE) for node in nodes)
    overflows = any(map(_overflows_when_squared, model.graph.initializer))
    return not (by_chance or overflows) and all(epsilon >= 1e-6 for epsilon in epsilons)


def _overflows_when_squared(tensor):
    """builtin sums squares in float64; cpu and ONNX Runtime overflow in float32."""
    if tensor.data_type != onnx.TensorProto.FLOAT:
        return False
    weights = np.frombuffer(tensor.raw_data, np.float32, len(tensor.raw_data) // 4)
    return bool((abs(weights[np.isfinite(weights)]) > np.sqrt(np.finfo(np.float32).max)).any())


def _assert_close(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    elif want.dtype.kind == "f":
        scale = abs(want[np.isfinite(want)].astype(float)).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCE * scale)


def attempt(seed, backend, choose=_of_any_kind):
    """Whether the damaged model gives a result rather than an `nnweave.Error`."""
    with tempfile.TemporaryDirectory() as folder:
        feeds = write_damaged(seed, path := Path(folder, "model.onnx"), choose)
        if (got := _outputs(path, feeds, backend)) is None:
            return False
        comparable = backend != "builtin" and _has_one_answer(path)
        if comparable and (want := _outputs(path, feeds, "builtin")):
            for name, expected in want.items():
                if isinstance(expected, np.ndarray):
                    _assert_close(got[name], expected)
        return True
