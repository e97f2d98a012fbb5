import pytest

from tests.llm.fuzz import attempt


@pytest.mark.parametrize(("backend", "seeds"), [("builtin", range(120)), ("cpu", range(120, 150))])
def test_damaged_files_give_a_reply_or_our_error(backend, seeds):
    outcomes = [attempt(seed, backend) for seed in seeds]
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9  # the damage must reach both ends
