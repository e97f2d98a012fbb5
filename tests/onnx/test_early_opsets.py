"""Before opset 7, where ONNX Runtime starts, a node follows the rules of its day or is refused."""

import numpy as np
import onnx
import pytest

from nnweave.errors import UnsupportedError
from nnweave_onnx.operators import OPERATORS
from tests.onnx.models import Const, assert_same, floats, load, noise, ours, peer, single
from tests.onnx.sweep import FIRST_PEER_OPSET, schemas, trials, versions
from tests.onnx.sweep_cases import CASES

X = noise(np.random.default_rng(0), 2, 2, 2, 2)
BINARY = ["Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", BINARY)
def test_the_second_operand_is_broadcast_from_its_axis(kind, seed):
    rng = np.random.default_rng(seed)
    dtype = bool if kind in ("And", "Or", "Xor") else np.int32 if kind == "Equal" else np.float32
    rank = seed % 3
    axis = int(rng.integers(0, 4 - rank))
    a, b = (rng.integers(dtype is not bool, 3, (3,) * n).astype(dtype) for n in (4, rank))
    aligned = b.reshape(b.shape + (1,) * (4 - axis - rank))
    old = {"opset": (1, 6)[seed % 2], "broadcast": 1, "symbolic": seed > 2}
    assert_same(ours(*single(kind, a, b, axis=axis, **old)), peer(*single(kind, a, aligned)))
    assert_same(ours(*single(kind, a, b, **old)), peer(*single(kind, a, b)))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("rank", [2, 3, 4])
def test_prelu_has_a_slope_for_each_channel(rank, symbolic):
    rng = np.random.default_rng(rank)
    x, along = noise(rng, *[3] * rank), (-1,) + (1,) * (rank - 2)
    for slope in (noise(rng, 3), noise(rng, 1), noise(rng, 3).reshape(along)):
        got = ours(*single("PRelu", x, Const(slope), opset=6, symbolic=symbolic))
        assert_same(got, [np.where(x < 0, x * slope.reshape(along), x)])


def test_defaults_that_changed():
    assert_same(ours(*single("Concat", X, -X, opset=1)), [np.concatenate([X, -X], 1)])
    want = peer(*single("Selu", X, alpha=1.6732, gamma=1.0507))
    assert_same(ours(*single("Selu", X, opset=1)), want, tolerance=1e-6)  # the change is 4e-5


HARMLESS = {"consumed_inputs": [0], "output_sequence": 1, "is_test": 1, "broadcast": 1}
DROPPED = [
    ("BatchNormalization", (X, *[floats(1, 2)] * 4), {"is_test": 0}),
    ("Cast", (X,), {"to": "INT32"}),
    ("Dropout", (X,), {"is_test": 0}),
    ("GlobalLpPool", (X,), {"p": 1.5}),
    ("LpPool", (X,), {"p": 1.5, "kernel_shape": [2, 2]}),
    ("Pad", (X,), {"paddings": [1] * 8}),
    ("Reshape", (X,), {"shape": [4, 4]}),
    ("Split", (X, floats(2)), {"axis": 0}),
    ("Tile", (X, floats(2), floats(1)), {}),
    ("Upsample", (X,), {"height_scale": 2.0, "width_scale": 2.0}),
]


@pytest.mark.parametrize(("kind", "operands", "options"), DROPPED, ids=[row[0] for row in DROPPED])
def test_dropped_forms_are_refused_by_their_opset(kind, operands, options):
    with pytest.raises(UnsupportedError, match=f"{kind} in opset 1"):
        load(single(kind, *operands, opset=1, **options)[0])


def test_every_early_attribute_is_accounted_for():
    dropped = {(kind, key) for kind, _, options in DROPPED for key in options}
    covered = dropped | {(kind, "axis") for kind in BINARY}
    for name in filter(onnx.defs.has, OPERATORS):
        early = [schema for schema in schemas()[name] if schema.since_version < FIRST_PEER_OPSET]
        for key in {key for schema in early for key in schema.attributes} - HARMLESS.keys():
            assert (name, key) in covered or key in versions(name)[FIRST_PEER_OPSET].attributes


def test_hints_change_nothing():
    compared = set()
    for case in (case for case in CASES if onnx.defs.has(case.name, 6)):
        trial = next(trials(case))
        if trial.opset == FIRST_PEER_OPSET and (want := trial.peers_answer()):
            model, feeds = trial.model()
            model.opset_import[0].version = 6
            hints = HARMLESS.keys() & onnx.defs.get_schema(case.name, 1).attributes.keys()
            attributes = (onnx.helper.make_attribute(key, HARMLESS[key]) for key in hints)
            model.graph.node[0].attribute.extend(attributes)
            assert_same(ours(model, feeds), want)
            compared |= hints
    assert compared == HARMLESS.keys()
