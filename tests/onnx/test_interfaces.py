"""The interfaces that stand in for others': `InferenceSession` and `onnx.backend`."""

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


def test_a_model_proto_loads_as_it_is():
    session = nnweave.load(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    assert session.run([1.0, -2.0])["y"].tolist() == [1, 0]


def test_the_backend_runs_a_single_node():
    node = helper.make_node("Split", ["x"], ["a", "b"], num_outputs=2)
    outputs = backend.run_node(node, [np.arange(4)])
    assert (outputs[0].tolist(), outputs["b"].tolist()) == ([0, 1], [2, 3])
    with pytest.raises(nnweave.Error, match="CPU"):
        backend.run_node(node, [np.arange(4)], device="CUDA")
