import pytest

import nnweave_llm
from tests.llm.models import Seeded


@pytest.fixture(scope="session")
def gguf_file(tmp_path_factory):
    return Seeded(tied=False).write_gguf(tmp_path_factory.mktemp("llm") / "seeded.gguf")


@pytest.fixture
def model(gguf_file):
    return nnweave_llm.load(gguf_file, threads=1)
