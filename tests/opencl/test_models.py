"""Whole models against the cpu backend and ONNX Runtime."""

import numpy as np
import pytest

import nnweave
import nnweave_llm
from nnweave_builtin.observers import Tracer
from tests.llm.models import Seeded, prompt, relative_error, stepwise
from tests.llm.test_gguf import HALF_CACHE
from tests.support import corpus

pytestmark = [pytest.mark.usefixtures("driver"), pytest.mark.slow]

FLOAT_DISTANCE = 1e-3
"""Relative. Sums run in another order, and deep models amplify that."""
DYNAMIC_DISTANCE = 0.15
"""Here activations are rounded to bytes as they come, by cpu alone or after different sums."""


@pytest.mark.parametrize("name", corpus.model_names())
def test_the_corpus(name):
    path, inputs, tracer = corpus.corpus_file(name), corpus.sample_inputs(name), Tracer()
    found = nnweave.load(path, backends=["opencl", "cpu"], observers=[tracer]).run(*inputs)
    for key, expected in nnweave.load(path, backends=["cpu"]).run(*inputs).items():
        if expected.dtype.kind == "f":
            allowed = DYNAMIC_DISTANCE if "dyn" in name else FLOAT_DISTANCE
            assert np.linalg.norm(found[key] - expected) <= allowed * np.linalg.norm(expected)
        else:
            np.testing.assert_array_equal(found[key], expected, strict=True)
    entry = corpus.manifest()[name]
    if entry.get("heavy") and not entry.get("detector"):
        jobs = [span.details["backend"] for span in tracer.spans() if span.category == "job"]
        assert jobs == ["opencl"]
        transfers = sum(span.category == "transfer" for span in tracer.spans())
        assert transfers == len(inputs) + len(found)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K"])
def test_a_language_model_keeps_its_cache_on_the_device(kind, tmp_path):
    seeded = Seeded(kind=kind, embedding=256, feed_forward=256, width=64, context=1100)
    tokens, ends, tracer = prompt(1030), [1, 9, 10, 1023, 1024, 1025, 1029, 1030], Tracer()
    path = seeded.write_gguf(tmp_path / "model.gguf")
    sequence = nnweave_llm.load(path, backends=["opencl"], observers=[tracer]).sequence()
    expected = seeded.logits(tokens)[np.array(ends) - 1]
    assert relative_error(stepwise(sequence, tokens, ends), expected) < HALF_CACHE
    tracer.clear()
    sequence.feed(tokens[:1])
    spans = [span for span in tracer.spans() if span.category in ("job", "transfer")]
    assert [span.category for span in spans] == ["transfer", "job", "transfer"]
