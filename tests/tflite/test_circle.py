"""Circle's own operators, against onert where it runs them and their definitions otherwise."""

import numpy as np
import pytest

import nnweave
from nnweave.errors import ModelError
from nnweave_tflite.format.schemas import CIRCLE
from tests.support.corpus import onert_sample
from tests.tflite.harness import Case, assert_close, const, floats, ours, out, rewritten


def run_onert(model, folder, *arrays):
    onert = pytest.importorskip("onert", reason="onert has wheels only for Linux on x86-64")
    path = folder / "model.circle"
    path.write_bytes(model)
    return [np.array(y) for y in onert.infer.session(str(path), "cpu").infer(list(arrays))]


def test_rms_norm_and_rope_match_onert(tmp_path):
    x, y = floats(1, 2, 3, 8), out(np.float32, shape=(1, 2, 3, 8))
    tables = const(floats(1, 1, 1, 8)), const(floats(1, 1, 1, 8))
    for case in (
        Case("RMS_NORM", [x, const(floats(8))], y, epsilon=1e-3),
        Case("ROPE", [x, *tables], y),
    ):
        model = case.model(CIRCLE)
        assert_close(ours(model)(x), run_onert(model, tmp_path, x))


def test_rope_can_turn_neighbours():
    x, angles = floats(1, 2, 3, 8), floats(3, 4)
    tables = (const(np.repeat(function(angles), 2, axis=1)) for function in (np.sin, np.cos))
    turned = (x.view(np.complex64) * np.exp(1j * angles)).view(np.float32)
    assert_close(ours(Case("ROPE", [x, *tables], mode=1).model(CIRCLE))(x), [turned])


@pytest.mark.parametrize(
    ("shape", "axes", "channels"), [((2, 3, 4, 5), (1, 2), (5,)), ((2, 5, 6), 2, (5, 1))]
)
def test_instance_norm(shape, axes, channels):
    x, gain, bias = floats(*shape), floats(*channels), floats(*channels)
    inputs = [x, const(gain.ravel()), const(bias.ravel())]
    model = Case("INSTANCE_NORM", inputs, epsilon=0.01, activation="RELU").model(CIRCLE)
    normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01)
    assert_close(ours(model)(x), [np.maximum(normal * gain + bias, 0)])


@pytest.mark.parametrize("return_sequences", [False, True])
def test_gru(return_sequences):
    xs, h = floats(4, 1, 3), floats(1, 5)
    w, bias, recurrent, recurrent_bias = floats(15, 3), floats(15), floats(15, 5), floats(15)
    inputs = [xs, *map(const, (w, bias, recurrent, recurrent_bias, h))]
    model = Case("GRU", inputs, return_sequences=return_sequences).model(CIRCLE)
    history = []
    for x in xs:
        ahead, behind = (
            np.split(x @ w.T + bias, 3, 1),
            np.split(h @ recurrent.T + recurrent_bias, 3, 1),
        )
        update, reset = (1 / (1 + np.exp(-ahead[i] - behind[i])) for i in (0, 1))
        h = update * h + (1 - update) * np.tanh(ahead[2] + reset * behind[2])
        history.append(h)
    assert_close(ours(model)(xs), [np.stack(history) if return_sequences else h])


def test_weights_shuffled_in_sixteens():
    x, w = floats(2, 3), floats(32, 3)
    shuffled = w.reshape(2, 16, 3).transpose(0, 2, 1).reshape(32, 3)
    case = Case("FULLY_CONNECTED", [x, const(shuffled), None], weights_format="SHUFFLED16x1FLOAT32")
    assert_close(ours(case.model(CIRCLE))(x), [x @ w.T])


def test_onerts_sample():
    run = ours(onert_sample("chain.circle"))
    assert_close(run(np.float32([[-4, -1, 0, 2]])), [np.float32([[0, 2, 6, 12]])])


def test_onert_runs_what_we_write(tmp_path):
    x = floats(1, 6, 6, 4)
    inputs = [x, const(floats(1, 3, 3, 8)), const(floats(8))]
    model = Case("DEPTHWISE_CONV_2D", inputs, stride_h=2, stride_w=1, activation="RELU6").model()
    circle = rewritten(model, ".circle")
    assert circle[4:8] == b"CIR0"
    assert_close(run_onert(circle, tmp_path, x), ours(model)(x))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q8_0"])
def test_ggml_weights_match_gguf(name):
    gguf = pytest.importorskip("gguf")
    kind, x, ids = gguf.GGMLQuantizationType[name], floats(3, 64), np.int32([4, 0])
    raw = gguf.quantize(floats(5, 64), kind)
    weights, stored = gguf.dequantize(raw, kind), const(raw)
    stored.fields |= {"type": f"GGML_{name}", "shape": [5, 64]}
    rows = Case("GATHER", [stored, ids], out("f")).model(CIRCLE)
    assert_close(list(nnweave.load(rows).run(ids).values()), [weights[ids]])
    (found,) = (
        nnweave.load(Case("FULLY_CONNECTED", [x, stored, None]).model(CIRCLE)).run(x).values()
    )
    # Rounding moves each activation by at most 1/254 of the largest.
    assert (abs(found - x @ weights.T) <= abs(x).max() / 254 * abs(weights).sum(1)).all()
    stored.fields["shape"] = [5, 96]
    with pytest.raises(ModelError, match="its buffer has"):
        ours(Case("GATHER", [stored, ids], out("f")).model(CIRCLE))
