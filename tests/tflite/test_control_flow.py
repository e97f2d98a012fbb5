"""Branches, loops and variables against LiteRT."""

import numpy as np
import pytest

from nnweave.errors import LimitError, ModelError
from tests.tflite import programs
from tests.tflite.harness import RUNTIME, Net, assert_close, litert, ours, rewritten

SAMPLES = [np.float32([1, 2, -1]), np.float32([-3, 0.5, 1]), np.float32([0.1, 0.2, 0.3])]


@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_runs_and_is_written_as_litert_runs_it(program):
    model = program().model()
    oracle, read, written = litert(model), ours(model), litert(rewritten(model))
    for x in SAMPLES:
        want = oracle(x)
        assert_close(read(x), want)
        assert_close(written(x), want)


def test_reset_returns_variables_to_their_first_values():
    session = RUNTIME.load(programs.variables().model(), backends=["builtin"])
    first, second = (list(session.run(SAMPLES[0]).values()) for _ in range(2))
    assert not np.allclose(first, second)
    session.reset()
    assert_close(list(session.run(SAMPLES[0]).values()), first)


def test_a_variable_that_is_never_assigned_is_a_constant():
    graph = RUNTIME.import_graph(programs.variables().model()).graph
    assert [state.name for state in graph.states] == ["variable 'total'"]


def test_reading_an_unset_variable_names_it():
    net = Net()
    handle = net.apply("VAR_HANDLE", to=programs.RESOURCE, shared_name="cache")
    with pytest.raises(ModelError, match="'cache' is read before"):
        ours(net.returns(net.apply("READ_VARIABLE", handle)).model())


def test_recursion_is_refused():
    with pytest.raises(ModelError, match="subgraph 1 calls itself"):
        ours(programs.calls([1, 2, 1], 1))


def test_the_depth_of_calls_is_limited():
    model = programs.calls([1, 2, 3, None], 1)
    assert_close(ours(model, limits={"depth": 3})(SAMPLES[0]), [-SAMPLES[0]])
    with pytest.raises(LimitError, match="depth"):
        ours(model, limits={"depth": 2})
