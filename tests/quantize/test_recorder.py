import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave_builtin.observers import MinMaxRecorder
from nnweave_builtin.observers.minmax_file import MinMaxFile
from tests.quantize.models import DIGITS, built, noise
from tests.support.corpus import corpus_file, onert_sample, sample_inputs
from tests.tflite import programs
from tests.tflite.harness import Net, const, floats

TOLERANCE = 1e-4  # of a tensor's range: long float32 sums, added in another order
CHAIN_INPUTS = [-4, -1, 0, 2], [10, 20, 30, 40], [0.5, 0.25, -8, 1]


def record(model, path, *samples, **options):
    recorder = MinMaxRecorder(path, append=True)
    with nnweave.load(model, observers=[recorder], **options) as session:
        for arrays in samples:
            session.run(*arrays)
    return recorder


def contents(path):
    return [[sorted(records.tolist()) for records in run] for run in MinMaxFile(path)]


@pytest.mark.parametrize(
    ("model", "expected", "inputs"),
    [
        ("chain.tflite", "minmax.bin", CHAIN_INPUTS),
        ("chain.circle", "minmax.bin", CHAIN_INPUTS),
        ("if.tflite", "if.minmax.bin", CHAIN_INPUTS[:1]),
    ],
)
def test_the_records_are_those_of_onerts_samples(tmp_path, model, expected, inputs):
    record(onert_sample(model), tmp_path / "m", *([np.float32([x])] for x in inputs))
    assert contents(tmp_path / "m") == contents(onert_sample(expected))


@pytest.mark.parametrize("name", ["ic_resnet8_f32.tflite", "vww_mobilenetv1_f32.tflite"])
def test_the_records_are_those_that_onert_writes(tmp_path, name):
    pytest.importorskip("onert")
    model, samples = corpus_file(name), [sample_inputs(name, turn) for turn in range(2)]
    np.save(tmp_path / "x.npy", samples)
    script = (
        "import sys, numpy, onert; session = onert.infer.session(sys.argv[1], 'cpu')\n"
        "for arrays in numpy.load('x.npy'): session.infer(list(arrays))"
    )
    environment = os.environ | {"MINMAX_DUMP": "1"}
    subprocess.run([sys.executable, "-c", script, model], cwd=tmp_path, env=environment, check=True)
    record(model, tmp_path / "ours", *samples)
    ours, theirs = (
        np.array([row for run in contents(tmp_path / file) for part in run for row in part])
        for file in ("ours", "minmax.bin")
    )
    assert ours[:, :3].tolist() == theirs[:, :3].tolist()
    assert (np.abs(ours - theirs).max(1) <= TOLERANCE * np.abs(theirs[:, 3:]).max(1)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"backends": ["cpu"]},
        {"backends": ["builtin"], "executor": "dataflow"},
        {"backends": ["acl_sim", "cpu"], "executor": "parallel", "threads": 2},
    ],
    ids=str,
)
def test_any_backend_and_executor_gives_the_tensors_extremes(images, options):
    ranges = record(DIGITS, None, [images[:4]], [images[4:6]], **options).ranges()
    names = ["image", "conv1", "conv2", "features", "logits", "digit"]
    tensors = nnweave.load(DIGITS, outputs=names, backends=["builtin"]).run(images[:6])
    assert list(ranges) == names
    for name, tensor in tensors.items():
        assert ranges[name] == pytest.approx((tensor.min(), tensor.max()), TOLERANCE, 1e-9)


@pytest.mark.parametrize("backend", ["cpu", "builtin"])
def test_chains_of_scalings_and_clamps_have_their_true_extremes(backend):
    def body(b, x):
        steps = [
            *((ops.Add(), 3.0), (ops.Mul(), -2.0), (ops.Div(), 4.0), (ops.Div(), -0.5)),
            *((ops.Sub(), -1.0), (ops.Mul(), 0.5)),
        ]
        for op, number in steps:
            x = compose.apply(b, op, x, number)
        x = compose.apply(b, ops.Div(), 2.0, compose.apply(b, ops.Sub(), 2.0, x))
        return b.add(ops.Tanh(), compose.reshape(b, b.add(ops.Clip(-1, 1), x), [-1]))

    model, x = built(body, (3, 20)), noise(3, 20)
    ranges = record(model, None, [x], backends=[backend]).ranges()
    tensors = nnweave.load(model, outputs=list(ranges), backends=["builtin"]).run(x)
    assert len(ranges) >= 11
    for name, tensor in tensors.items():
        assert ranges[name] == pytest.approx((tensor.min(), tensor.max()), TOLERANCE), name


def test_an_operator_with_two_outputs_after_an_integer_input(tmp_path):
    net = Net()
    shift, x = net.input(np.zeros(2, np.int32)), net.input(floats(4))
    low, high = net.apply("SPLIT", const(np.int32(0)), x, to=[np.float32] * 2, num_splits=2)
    model = net.returns(low, net.apply("ADD", high, net.apply("CAST", shift)))
    record(model.model(), tmp_path / "m", [np.int32([10, 20]), np.float32([1, 2, 3, 4])])
    operators = [(0, 0, 0, 1, 2), (0, 0, 0, 3, 4), (0, 0, 1, 10, 20), (0, 0, 2, 13, 24)]
    assert contents(tmp_path / "m") == [[operators, [(0, 0, 1, 1, 4)]]]


def test_each_execution_of_a_branch_or_a_loops_body_is_a_run(tmp_path):
    x = np.float32([1, 2, 3])
    recorder = record(programs.branch().model(), tmp_path / "if", [x], [-x])
    runs = [[{row[1] for row in part} for part in run] for run in contents(tmp_path / "if")]
    assert runs == [[{n}, {n}] for n in (1, 0, 2, 0)]
    assert recorder.runs == 2
    record(programs.loop().model(), tmp_path / "while", [x])
    bodies = [inputs for _, inputs in contents(tmp_path / "while") if inputs[0][1] == 2]
    totals = [x, np.sin(x) + x, np.sin(np.sin(x) + x) + x]
    assert [inputs[0][2:] for inputs in bodies] == [
        pytest.approx((1, total.min(), total.max()), TOLERANCE) for total in totals
    ]


@pytest.mark.parametrize("backend", ["cpu", "builtin"])
def test_nan_is_skipped_and_a_tensor_without_a_finite_value_is_named(tmp_path, backend):
    model = built(lambda b, x: b.add(ops.Sqrt(), x), (100,))
    mixed = np.float32([np.nan, 4, -1, np.inf, *[9] * 95, np.nan])
    with pytest.warns(UserWarning, match='no finite value.*"output0"'):
        recorder = record(model, tmp_path / "m", [mixed], [-np.ones(100)], backends=[backend])
    assert recorder.not_finite == {"output0"}
    assert contents(tmp_path / "m") == [
        [[(0, 0, 0, 2, np.inf)], [(0, 0, 0, -1, np.inf)]],
        [[], [(0, 0, 0, -1, -1)]],
    ]


def test_concurrent_runs_keep_their_records_apart(tmp_path):
    model = built(lambda b, x: b.add(ops.Neg(), x), (50,))
    session = nnweave.load(model, observers=[MinMaxRecorder(tmp_path / "m")])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: session.run(np.full(50, n, np.float32)), range(200)))
    pairs = [(inputs[0][3], operators[0][3]) for operators, inputs in contents(tmp_path / "m")]
    assert sorted(pairs) == [(n, -n) for n in range(200)]
