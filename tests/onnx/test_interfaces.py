"""The interfaces that stand in for others': `InferenceSession` and `onnx.backend`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import nnweave
import nnweave_onnx
from nnweave_onnx import backend
from tests.onnx.models import assert_same, parse


def test_a_session_describes_and_runs_a_model_as_onnx_runtime_does():
    data = parse("""g (float[batch, ?, 2] x, int64[1] k) => (float[batch, ?, 2] y, double[1] z) {
        y = Relu(x)
        z = Cast<to = 11>(k)
    }""").SerializeToString()
    ours, theirs = nnweave_onnx.InferenceSession(data), onnxruntime.InferenceSession(data)
    for getter in ("get_inputs", "get_outputs"):
        mine, other = (
            [(a.name, a.type, a.shape) for a in getattr(s, getter)()] for s in (ours, theirs)
        )
        assert mine == other
    feeds = {"x": [[[1.0, -2.0]]], "k": np.array([3])}
    for names in (None, ["z", "y"], ["y"]):
        assert_same(ours.run(names, feeds), theirs.run(names, feeds))
    with pytest.raises(nnweave.Error, match="no output 'w'"):
        ours.run(["w"], feeds)


def test_magika_runs_unmodified(monkeypatch):
    magika = pytest.importorskip("magika")
    files = [Path(__file__), Path(nnweave_onnx.__file__).parents[2] / "pyproject.toml"]
    want = magika.Magika().identify_paths(files)
    monkeypatch.setattr(onnxruntime, "InferenceSession", nnweave_onnx.InferenceSession)
    identifier = magika.Magika()
    got = identifier.identify_paths(files)
    assert isinstance(identifier._onnx_session, nnweave_onnx.InferenceSession)
    assert [r.output.label for r in got] == [r.output.label for r in want] == ["python", "toml"]
    float32_noise = 1e-4
    assert [r.score for r in got] == pytest.approx([r.score for r in want], abs=float32_noise)


def test_the_backend_runs_a_single_node():
    node = helper.make_node("Split", ["x"], ["a", "b"], num_outputs=2)
    outputs = backend.run_node(node, [np.arange(4)])
    assert (outputs[0].tolist(), outputs["b"].tolist()) == ([0, 1], [2, 3])
    with pytest.raises(nnweave.Error, match="CPU"):
        backend.run_node(node, [np.arange(4)], device="CUDA")
