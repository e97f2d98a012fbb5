"""The core with the real loaders and backends."""

import pickle

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave_builtin.observers import Profiler
from tests.core.fuzz import DIGITS
from tests.core.test_session import accumulate
from tests.support.corpus import corpus_file, model_names, sample_inputs
from tests.support.mocks import Model

WITHIN_BOUND = 1.1


def test_every_way_to_run_gives_the_same_bits(tmp_path):
    cold = nnweave.load(DIGITS, cache_dir=tmp_path)
    (spec,), (output,) = cold.inputs, cold.outputs
    shape = [3, *spec.shape[1:]]
    x = np.random.default_rng(0).uniform(0, 1, shape).astype(spec.dtype)
    expected = cold.run(x)
    sessions = [
        nnweave.load(DIGITS, cache_dir=tmp_path, progress=lambda _: pytest.fail("built again")),
        nnweave.load(DIGITS.read_bytes(), executor="parallel"),
        nnweave.load(DIGITS, observers=[Profiler()]),
        pickle.loads(pickle.dumps(cold)),
        cold.clone(),
    ]
    for session in sessions:
        buffer = np.empty_like(expected[output.name])
        for options in ({}, {}, {}, {}, {"into": {output.name: buffer}}):
            np.testing.assert_equal(session.run(x, **options), expected)
        np.testing.assert_equal(pickle.loads(pickle.dumps(session.run))(x), expected)


def test_a_model_whose_input_chooses_a_branch_explains_itself_and_takes_both():
    session = nnweave.load(corpus_file("silero_vad_f32.onnx"), backends=["builtin"])
    assert session.explain().counts["builtin"] > 10
    inputs = dict(
        zip((s.name for s in session.inputs), sample_inputs("silero_vad_f32.onnx"), strict=True)
    )
    narrow = inputs | {"input": inputs["input"][:, :288], "sr": 8000}
    first, other, again = (session.run(feed)["output"] for feed in (inputs, narrow, inputs))
    assert first == again != other


@pytest.mark.slow
@pytest.mark.parametrize("backends", [None, ["builtin"]])
@pytest.mark.parametrize("model", model_names())
def test_the_default_planner_is_near_the_lower_bound(model, backends):
    session = nnweave.load(corpus_file(model), backends=backends)
    session.run(*sample_inputs(model))
    assert all(arena.size <= WITHIN_BOUND * arena.lower_bound for arena in session.memory_plan())


@pytest.mark.parametrize("size", [None, -1, "n", np.int64(3)])
def test_shapes_may_be_written_as_other_frameworks_do(size):
    session = nnweave.load(DIGITS, shapes={"image": (size, 16, 16, 1)}, backends=["builtin"])
    assert isinstance(session.inputs[0].shape[0], int if size == 3 else str)
    assert session.run(np.zeros((3, 16, 16, 1)))["digit"].shape == (3, 10)


@pytest.mark.parametrize(
    ("load", "run", "complaint"),
    [
        ({"outputs": 3}, {}, "outputs must name"),
        ({"outputs": []}, {}, "outputs must name"),
        ({"shapes": [1, 16, 16, 1]}, {}, "shapes must map"),
        ({"shapes": {"image": (1.5, 16, 16, 1)}}, {}, "must be sizes and names"),
        ({"signature": ["a"]}, {}, "signature must be a name"),
        ({"backend_options": {"cpu": {"isa": "avx3"}}}, {}, "avx3"),
        ({}, {"into": [np.zeros((1, 10))]}, "into must map"),
        ({}, {"observers": Profiler}, "must be a list of types"),
    ],
)
def test_a_wrong_argument_is_named(load, run, complaint):
    with pytest.raises(nnweave.Error, match=complaint):
        nnweave.load(DIGITS, **load).run(np.zeros((1, 16, 16, 1)), **run)


def test_a_pickle_keeps_its_input_types_under_another_configuration(monkeypatch):
    pickled = pickle.dumps(nnweave.load(DIGITS, backends=["builtin"]))
    monkeypatch.setenv("NNWEAVE_FLOAT_IO", "true")
    assert not pickle.loads(pickled).config.float_io


def test_observers_hear_the_same_with_a_timeout():
    class Log(nnweave.IExecutionObserver):
        def subgraph_begin(self, run):
            heard.append((run.model, run.name, run.parent))

        def job_begin(self, run, job):
            heard.append(job)

        def job_end(self, run, job, profile):
            heard.append([step.origins for step in profile.steps])

        def subgraph_end(self, run, failed):
            heard.append(failed)

    heard, x = [], np.ones((1, 16, 16, 1), np.float32)
    session = nnweave.load(DIGITS, observers=[Log()])
    np.testing.assert_equal(session.run(x), session.run(x, timeout=60))
    assert (len(heard), heard[:4]) == (8, heard[4:])


@pytest.mark.parametrize("observers", [[], ["profiling"]])
def test_a_direct_call_follows_states_and_the_values_that_it_was_compiled_for(observers):
    def model(b, x, negates):
        return accumulate(b, b.add(ops.Neg(), x) if b.known(negates, "the choice") else x)

    flag = nnweave.TensorSpec("negates", np.dtype(bool), ())
    session = nnweave.load(Model(model, x=(3,), negates=flag), observers=observers)
    choices = [False] * 5 + [True] * 9 + [False] * 2
    totals = [-session.run(np.ones(3, np.float32), np.array(c))["y0"][0] for c in choices]
    assert totals == np.cumsum(np.where(choices, -1, 1)).tolist()
    assert ("run" in vars(session)) == (not observers)
