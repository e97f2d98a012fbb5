"""Real models as generated code on two threads, against NumPy's kernels on the same system."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnweave
from nnweave_cpu.isa import ISAS
from nnweave_cpu.platform.processor import host_target
from nnweave_cpu.runtime import binding, object_layout
from tests.core.fuzz import DIGITS, IMAGES
from tests.support import corpus


def compiled(path, **options):
    return nnweave.load(path, backends=["cpu"], strict=True, threads=2, **options)


def assert_same_answers(got, want):
    for ours, reference in zip(got.values(), want.values(), strict=True):
        if reference.dtype.kind == "f":  # float32 sums in another order, through tens of layers
            np.testing.assert_allclose(ours, reference, atol=1e-4 * np.abs(reference).max())
        else:
            np.testing.assert_array_equal(ours, reference)


@pytest.fixture(scope="module")
def scores():
    return nnweave.load(DIGITS, backends=["builtin"]).run(IMAGES)


@pytest.mark.parametrize("isa", [name for name, isa in ISAS.items() if host_target().supports(isa)])
def test_the_digits_are_read_with_each_instruction_set(isa, scores):
    session = compiled(DIGITS, backend_options={"cpu": {"isa": isa}})
    for _ in range(5):
        assert_same_answers(session.run(IMAGES), scores)
    assert inspect.isbuiltin(session.run)


@pytest.mark.parametrize(
    "name",
    [
        "kws_dscnn_int8.tflite",
        "ic_resnet8_f32.tflite",
        "mnist_lstm_f32.tflite",
        "mobilenetv2_f32.onnx",
        "minilm_layer0_f32.circle",
    ],
)
def test_a_published_model_is_right_when_compiled_and_when_cached(name):
    path, inputs = corpus.corpus_file(name), corpus.sample_inputs(name)
    want = nnweave.load(path, backends=["builtin"]).run(*inputs)
    for _ in ("cold", "warm"):
        assert_same_answers(compiled(path).run(*inputs), want)


def test_threads_that_share_a_session_each_get_their_own_answers(scores):
    session = compiled(DIGITS)

    def run_often(start):
        for turn in range(300):
            rows = slice(start, start + (8 if turn % 50 else 1 + turn % 7))
            assert_same_answers(session.run(IMAGES[rows]), {"digit": scores["digit"][rows]})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run_often, range(0, 60, 10)))


def test_a_session_survives_a_pickle(scores):
    assert_same_answers(pickle.loads(pickle.dumps(compiled(DIGITS))).run(IMAGES), scores)


@pytest.mark.parametrize("words", [-1, 1])
def test_arrays_of_another_layout_take_the_python_path(monkeypatch, scores, words):
    compiled(DIGITS).run(IMAGES)  # so that the process's own entries are written as they should be
    monkeypatch.setattr(object_layout, "HEADER_WORDS", object_layout.HEADER_WORDS + words)
    monkeypatch.setattr(binding, "checked_numpy", object_layout.checked_numpy.__wrapped__)
    session = compiled(DIGITS)
    for _ in range(5):
        assert_same_answers(session.run(IMAGES), scores)
    assert not inspect.isbuiltin(session.run)
