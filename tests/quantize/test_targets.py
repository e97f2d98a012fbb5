"""What is quantized for a target runs there, or is refused with the cause."""

from pathlib import Path

import numpy as np
import pytest

import nnweave
import nnweave_quantize as nq
from benchmarks import targets as benchmark
from nnweave import compose, ops
from nnweave.errors import ConfigError, UnsupportedError
from nnweave.ir import float32, int32
from nnweave_cli.files import ImageOptions
from tests.onnx.models import Const, single
from tests.quantize.models import DIGITS, RUNTIME, built, dense, noise
from tests.quantize.samples import sqnr
from tests.support import corpus
from tests.support.embedded import in_reals, left_to_the_cpu, start_micro
from tests.support.peers import start_onnxruntime
from tests.tflite.harness import litert
from tests.tflite.test_writer import operations

GOOD = 20
"""In dB. A wrong scale or a misplaced step gives under 5."""


def quantized_file(source, data, target, folder, **options):
    model = nq.Model(source, backends=["builtin"])
    nq.quantize(model, data, target=target, **options).save(path := folder / "q.tflite")
    file = path.read_bytes()
    assert not [y for each in operations(file) for y in each.outputs if y.dtype == float32]
    return file


def quality(source, file, samples, start=start_micro):
    """The SQNR of the first output. Both sides keep their states from sample to sample."""
    session, run = RUNTIME.load(source, backends=["builtin"]), in_reals(file, start)
    want = [next(iter(session.run(x).values())) for x in samples]
    return sqnr(want, [run(x)[0] for x in samples])


def samples(*shape, count=24, seed=0):
    """Bounded, so that a few of them show the ranges."""
    return list(np.clip(noise(count, *shape, seed=seed), -1, 1))


def transformer(b, x):
    """A block whose tokens differ a hundredfold in size."""

    def layer(x, name, channels):
        return dense(b, x, name, noise(channels, x.shape[-1], seed=len(name)) / 4)

    x = b.add(ops.Mul(), x, b.constant(np.geomspace(0.1, 10, 6)[:, None], float32))
    normal = b.add(ops.Normalize(1e-6), x)
    query, key = layer(normal, "q", 16), compose.transpose(b, layer(normal, "key", 16), (0, 2, 1))
    scores = compose.apply(b, ops.Mul(), b.add(ops.MatMul(), query, key), 0.25)
    x = b.add(ops.Add(), normal, b.add(ops.MatMul(), b.add(ops.Softmax(2), scores), normal))
    hidden = b.add(ops.Gelu(), layer(b.add(ops.Normalize(1e-12), x), "up", 32))
    return layer(b.add(ops.HardSwish(), hidden), "down", 4)


@pytest.mark.parametrize("scheme", ["int8", "int16"])
def test_tflite_micro_runs_a_transformer(tmp_path, scheme):
    source = built(transformer, (1, 6, 16))
    file = quantized_file(source, samples(1, 6, 16), "tflite-micro", tmp_path, scheme=scheme)
    for start in start_micro, litert:
        assert quality(source, file, samples(1, 6, 16, count=8, seed=1), start) > GOOD - 5


@pytest.mark.parametrize("scheme", ["int8", "int16"])
def test_a_transformer_is_wholly_on_the_npu(tmp_path, scheme):
    source = built(transformer, (1, 6, 16))
    file = quantized_file(source, samples(1, 6, 16), "ethos-u", tmp_path, scheme=scheme)
    assert quality(source, file, samples(1, 6, 16, count=8, seed=1), litert) > GOOD - 5
    assert left_to_the_cpu(file, tmp_path) == []


def recurrent(kind, steps, direction="forward", with_states=False):
    gates, sides, width = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind], 1 + (direction[0] == "b"), 8
    weights = (Const(noise(sides, gates * width, n, seed=n) / 3) for n in (5, width))
    bias = Const(noise(sides, 2 * gates * width) / 3)
    states = [None, *[noise(sides, 1, width)] * (1 + (kind == "LSTM"))] * with_states
    operands = noise(steps, 1, 5), *weights, bias, *states
    options = {"hidden_size": width, "direction": direction, "outputs": max(len(states), 1)}
    return single(kind, *operands, **options)[0].SerializeToString()


@pytest.mark.parametrize(
    ("kind", "direction"), [("LSTM", "bidirectional"), ("GRU", "forward"), ("RNN", "reverse")]
)
def test_recurrent_layers_are_wholly_on_the_npu(tmp_path, kind, direction):
    source = recurrent(kind, 6, direction)
    file = quantized_file(source, samples(6, 1, 5), "ethos-u", tmp_path)
    assert quality(source, file, samples(6, 1, 5, count=8, seed=1)) > GOOD
    assert left_to_the_cpu(file, tmp_path) == []
    layers = [each for each in operations(file) if each.origin.kind == "FULLY_CONNECTED"]
    assert len({operand for layer in layers for operand in layer.inputs[1:]}) <= 8


def test_a_loop_in_a_tflite_file_is_unrolled(tmp_path):
    nq.convert(nq.Model(recurrent("GRU", 6)), source := tmp_path / "loop.tflite")
    file = quantized_file(source, samples(6, 1, 5), "tflite-micro", tmp_path)
    assert quality(source, file, samples(6, 1, 5, count=8, seed=1)) > GOOD


def test_states_that_the_user_passes_back_have_one_scale(tmp_path):
    source = recurrent("LSTM", 1, with_states=True)
    session, states, stream = RUNTIME.load(source), [np.zeros((1, 1, 8), float32)] * 2, []
    for x in samples(1, 1, 5, count=60):
        stream.append((x, *states))
        _, *states = session.run(*stream[-1]).values()
    file = quantized_file(source, stream, "tflite-micro", tmp_path)
    opened = RUNTIME.open(file)
    assert len({(s.dtype, s.quantization) for s in (*opened.inputs[1:], *opened.outputs[1:])}) == 1
    run, found = in_reals(file), stream[0][1:]
    for x, *_ in stream:
        _, *found = run(x, *found)
    assert sqnr(states, np.array(found)) > GOOD


def test_variables_are_integer(tmp_path):
    def smoothed(b, x):
        before = compose.apply(b, ops.Mul(), b.state("mean", np.ones((1, 8), float32)), 0.5)
        b.update_state("mean", y := b.add(ops.Add(), before, dense(b, x, "in", noise(8, 8))))
        return b.add(ops.Tanh(), y)

    source, data = built(smoothed, (1, 8)), nq.Dataset(samples(1, 8, count=60), continuous=True)
    with pytest.warns(UserWarning, match="leaves READ_VARIABLE, ASSIGN_VARIABLE to its host"):
        file = quantized_file(source, data, "ethos-u", tmp_path)
    assert quality(source, file, samples(1, 8, seed=1)) > GOOD


def test_a_tflite_lstm_keeps_its_operator_and_its_state(tmp_path):
    source = corpus.corpus_file("mnist_lstm_f32.tflite")
    with np.load(corpus.corpus_file("eval_mnist_1000.npz")) as data:
        images = data["x"][:30].reshape(-1, 1, 28, 28).astype(float32) / 255
    file = quantized_file(source, list(images[:20]), "ethos-u", tmp_path)
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in [each.origin.kind for each in operations(file)]
    assert min(quality(source, file, [x]) for x in images[20:]) > GOOD
    assert left_to_the_cpu(file, tmp_path) == []


def unit_length(b, x):
    squares = b.add(ops.ReduceSum((1,)), b.add(ops.Mul(), x, x))
    return b.add(ops.Div(), x, b.add(ops.Clip(1e-12), b.add(ops.Sqrt(), squares)))


SPELLED = {
    "unit length": unit_length,
    "maximum": lambda b, x: b.add(ops.Maximum(), x, b.add(ops.Neg(), b.add(ops.Tanh(), x))),
    "minimum": lambda b, x: b.add(ops.Minimum(), x, b.add(ops.Sigmoid(), x)),
    "gather": lambda b, x: b.add(ops.Gather(1), x, b.constant([3, 4, 5, -1, 0])),
    "concat": lambda b, x: compose.concat(b, [x, b.add(ops.Abs(), x)] * 11, 1),
    "clip": lambda b, x: b.add(ops.Add(), x, b.add(ops.Clip(-1, 1), x)),
}


@pytest.mark.parametrize("name", SPELLED)
def test_operators_without_a_kernel_are_spelled_out(tmp_path, name):
    source = built(lambda b, x: SPELLED[name](b, dense(b, x, "in", noise(16, 8) / 3)), (1, 8))
    file = quantized_file(source, samples(1, 8, count=60), "tflite-micro", tmp_path)
    assert quality(source, file, samples(1, 8, seed=1)) > GOOD


def test_tokens_go_in_and_a_class_comes_out(tmp_path):
    table = noise(20, 8)

    def classify(b, tokens):
        rows = b.add(ops.Gather(0), b.constant(table), tokens)
        return b.add(ops.ArgMax(2), dense(b, rows, "scores", np.eye(8)[:3]))

    tokens = np.arange(-10, 10, dtype=int32)[None]
    file = quantized_file(
        built(classify, (1, 20), dtypes=[int32]), [tokens], "tflite-micro", tmp_path
    )
    assert (start_micro(file)(tokens)[0].ravel() == table[tokens[0], :3].argmax(1)).all()


@pytest.mark.parametrize("scheme", ["int8", "int16"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_pixels_go_in_as_bytes(tmp_path, scheme, channels_last):
    source = single("Conv", noise(1, 3, 6, 6), Const(noise(4, 3, 3, 3)))[0].SerializeToString()
    scaling = ImageOptions(mean=(120, 128, 136), std=(120, 120, 136))
    result = nq.quantize(source, samples(1, 3, 6, 6), target="ethos-u", scheme=scheme)
    result.save(path := tmp_path / "q.tflite", channels_last=channels_last, uint8_pixels=scaling)
    pixels = np.random.default_rng(0).integers(16, 240, (1, 6, 6, 3), np.uint8)
    x = np.moveaxis((pixels - np.float32(scaling.mean)) / np.float32(scaling.std), 3, 1)
    given = pixels if channels_last else np.moveaxis(pixels, 3, 1)
    (found,) = in_reals(path.read_bytes())(given.astype(float32))
    assert sqnr(*RUNTIME.load(source).run(x).values(), found) > GOOD
    assert left_to_the_cpu(path.read_bytes(), tmp_path) == []


def test_an_output_of_boxes_and_scores_gets_16_bits(tmp_path):
    def detect(b, x):
        scores = b.add(ops.Sigmoid(), dense(b, x, "logits", noise(4, 8)))
        return compose.concat(b, [dense(b, x, "boxes", 100 * noise(4, 8)), scores], 1)

    file = quantized_file(built(detect, (1, 8)), samples(1, 8, count=60), "ethos-u", tmp_path)
    assert RUNTIME.open(file).outputs[0].dtype == np.int16


def test_ranges_alone_do_not_serve_a_norm():
    model = nq.Model(built(transformer, (1, 6, 16)), backends=["builtin"])
    with pytest.raises(ConfigError, match="needs samples"):
        nq.quantize(model, nq.calibrate(model, samples(1, 6, 16, count=2)), target="ethos-u")


def test_a_free_batch_is_fixed_and_other_sizes_are_asked_for():
    source = single("Tanh", noise(2, 8), symbolic=True)[0].SerializeToString()
    with pytest.raises(UnsupportedError, match="--shape"):
        nq.quantize(source, samples(1, 8), target="tflite-micro")
    model = nq.Model(source, shapes={"x0": ("batch", 8)})
    result = nq.quantize(model, samples(1, 8), target="tflite-micro")
    assert result.imported.graph.inputs[0].shape == (1, 8)


def test_what_a_target_lacks_is_named_before_calibration():
    source = built(lambda b, x: b.label(b.add(ops.Sin(), x), "wave"), (1, 8))
    with pytest.raises(UnsupportedError, match=r'(?s)ethos-u cannot run.*"wave".*Sin'):
        nq.quantize(source, ["no such file"], target="ethos-u")


@pytest.mark.parametrize(
    "options",
    [{"scheme": "dynamic"}, {"scheme": "uint8"}, {"keep_float": "conv1"}, {"target": "ethos"}],
)
def test_options_that_an_embedded_target_rules_out(images, options):
    with pytest.raises(ConfigError, match="ethos-u"):
        nq.quantize(DIGITS, images, **{"target": "ethos-u"} | options)


def test_the_command_writes_each_targets_format(cli, images):
    np.save("few.npy", images[:24])
    quantize = "quantize", "digits.tflite", "few.npy", "--backends", "builtin", "--target"
    assert ".onnx" in cli(*quantize, "onnxruntime", "-o", "q.tflite", status=1).output
    cli(*quantize, "onnxruntime", "-o", "q.onnx")
    cli(*quantize, "litert", "-o", "q.tflite")
    cli(*quantize, "tflite-micro", "-o", "micro.tflite")
    x = images[30:31]
    (want,) = nnweave.load(DIGITS).run(x).values()
    q, micro = (Path(name).read_bytes() for name in ("q.tflite", "micro.tflite"))
    runs = litert(q), in_reals(micro), lambda x: start_onnxruntime("q.onnx")([x])
    assert all(sqnr(want, run(x)[0]) > GOOD for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), benchmark.CASES)
def test_pretrained_networks_reach_15_db(tmp_path, name, target):
    corpus.corpus_file(name)
    row = benchmark.measure(name, target, tmp_path, count=8)
    assert row["SQNR, dB"] > 15
    assert not row["left to the host"]
