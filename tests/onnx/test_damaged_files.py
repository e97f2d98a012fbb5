import pytest

from tests.onnx.fuzz import attempt
from tests.onnx.models import ours
from tests.onnx.programs import programs


@pytest.mark.parametrize(("backend", "seeds"), [("builtin", range(400)), ("cpu", range(400, 500))])
def test_damaged_models_give_a_result_or_our_error(backend, seeds):
    outcomes = [attempt(seed, backend) for seed in seeds]
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9  # the damage must reach both ends


def test_the_fuzzers_programs_run_before_they_are_damaged():
    assert all(ours(model, feeds, format_options={}) for model, feeds in programs())
