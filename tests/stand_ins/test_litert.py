"""One suite for LiteRT's interface, which both the real package and the stand-in must pass."""

from importlib import import_module

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter as Peer

from nnweave_tflite import Interpreter
from tests.support.corpus import REPOSITORY, corpus_file
from tests.tflite.harness import Net, state
from tests.tflite.programs import VECTOR
from tests.tflite.test_signatures import assign, read, trainable, vector

DIGITS = REPOSITORY / "examples/digits/digits.tflite"


@pytest.fixture(params=["ai_edge_litert", "nnweave_tflite.stand_ins.ai_edge_litert"])
def litert(request):
    return import_module(f"{request.param}.interpreter")


def started(kind, path, **options):
    interpreter = kind(model_path=str(path), **options)
    interpreter.allocate_tensors()
    (given,), (result, *_) = interpreter.get_input_details(), interpreter.get_output_details()
    return interpreter, given, result


def noise(details, seed=0, shape=None):
    values = np.random.default_rng(seed).random(details["shape"] if shape is None else shape)
    return (values if details["dtype"] == np.float32 else values * 100).astype(details["dtype"])


def infer(interpreter, given, result, x):
    interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])


@pytest.mark.parametrize(
    "name",
    [
        *("dtln_lstm_int8", "face_detection_short_f16", "hello_world_int8"),
        *("kws_dscnn_dynrange", "mnist_lstm_f32", "ssd_mobilenetv1_uint8"),
    ],
)
def test_details_are_those_of_litert(name):
    ours, theirs = (
        kind(str(corpus_file(f"{name}.tflite")), **options)
        for kind, options in [(Interpreter, {"backends": ["builtin"]}), (Peer, {})]
    )
    np.testing.assert_equal(ours.get_input_details(), theirs.get_input_details())
    np.testing.assert_equal(ours.get_output_details(), theirs.get_output_details())
    ours.allocate_tensors()
    theirs.allocate_tensors()
    shapes = [[y["shape"] for y in side.get_output_details()] for side in (ours, theirs)]
    np.testing.assert_equal(*shapes)
    assert ours.get_signature_list() == theirs.get_signature_list()


def test_tensors_are_set_and_read(litert):
    interpreter, given, result = started(litert.Interpreter, DIGITS, num_threads=1)
    first = infer(interpreter, given, result, noise(given))
    kept = first.copy()
    interpreter.tensor(given["index"])()[...] = noise(given, 1)
    interpreter.invoke()
    second = interpreter.tensor(result["index"])().copy()
    assert first.tolist() == kept.tolist() != second.tolist()
    wanted = infer(*started(Peer, DIGITS), noise(given, 1))
    np.testing.assert_allclose(second, wanted, atol=1e-4)  # float32 sums in another order


def test_a_resized_input_resizes_the_output(litert):
    interpreter, given, result = started(litert.Interpreter, DIGITS)
    x = noise(given, shape=(3, *given["shape"][1:]))
    single = infer(interpreter, given, result, x[2:])
    interpreter.resize_tensor_input(given["index"], x.shape)
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [3, 10]
    np.testing.assert_allclose(infer(interpreter, given, result, x)[2:], single, atol=1e-4)
    with pytest.raises(RuntimeError):
        interpreter.resize_tensor_input(given["index"], [1, 5], strict=True)


def test_misuse_raises(litert, tmp_path):
    interpreter, given, _ = started(litert.Interpreter, DIGITS)
    for x in (noise(given).astype(np.float64), noise(given)[0], noise(given)[:, 1:]):
        with pytest.raises(ValueError, match="Cannot set tensor"):
            interpreter.set_tensor(given["index"], x)
    with pytest.raises(ValueError, match="Invalid tensor index"):
        interpreter.get_tensor(9999)
    with pytest.raises(ValueError, match="model_path"):
        litert.Interpreter()
    with pytest.raises(ValueError, match=r"none\.tflite"):
        litert.Interpreter(str(tmp_path / "none.tflite"))
    with pytest.raises(RuntimeError):
        litert.Interpreter(model_content=DIGITS.read_bytes()).invoke()


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_all_tensors_can_be_preserved():
    pair = [
        started(kind, DIGITS, experimental_preserve_all_tensors=True)
        for kind in (Interpreter, Peer)
    ]
    for interpreter, given, result in pair:
        infer(interpreter, given, result, noise(given))
    (ours, *_), (theirs, *_) = pair
    for details in ours.get_tensor_details():
        found, wanted = (side.get_tensor(details["index"]) for side in (ours, theirs))
        np.testing.assert_allclose(found, wanted, atol=1e-4, strict=True)


def test_variables_are_reset(litert):
    interpreter, given, result = started(litert.Interpreter, corpus_file("mnist_lstm_f32.tflite"))
    first, second = (infer(interpreter, given, result, noise(given)) for _ in range(2))
    interpreter.reset_all_variables()
    assert (
        infer(interpreter, given, result, noise(given)).tolist()
        == first.tolist()
        != second.tolist()
    )


def test_signature_runners_share_resources(litert):
    interpreter = litert.Interpreter(model_content=trainable())
    restore, multiply = map(interpreter.get_signature_runner, ("restore", "infer"))
    ((name, details),) = multiply.get_input_details().items()
    restore(**{name: np.full(details["shape"], 3, "f")})
    interpreter.reset_all_variables()
    (y,) = multiply(**{name: np.full(details["shape"], 2, "f")}).values()
    assert y.min() == y.max() == 6
    with pytest.raises(ValueError, match="signature_key"):
        interpreter.get_signature_runner()
    with pytest.raises(ValueError, match="nput"):
        multiply(other=y)


def test_a_model_may_have_both_kinds_of_variables(litert):
    net = Net()
    assign(net, "w", net.input(vector(0)))
    net.returns(net.apply("ADD", read(net, "w"), state(3), to=VECTOR))
    interpreter = litert.Interpreter(model_content=net.model())
    interpreter.allocate_tensors()
    (given,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    assert infer(interpreter, given, result, vector(2)).tolist() == [2] * 3
