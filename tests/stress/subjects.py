"""Seeded models of each format, each with a stream of calls and its home runtime's answers."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert.interpreter import OpResolverType

from nnweave_llm.decoder import cache_names
from nnweave_tflite.format.schemas import CIRCLE, TFLITE
from tests.core import test_state_pairs as pairs
from tests.llm.models import Seeded, prompt
from tests.onnx import test_classical_models as classical
from tests.onnx.models import MICROSOFT, Const, noise, parse, peer, single
from tests.onnx.random_graphs import RandomGraph
from tests.tflite import harness
from tests.tflite.cases import recurrent
from tests.tflite.harness import Case, Net, const, floats, litert
from tests.tflite.quantized_net import QuantizedNet
from tests.tflite.random_net import RandomNet

CALLS = 8


@dataclass
class Subject:
    path: Path
    calls: list
    answers: list
    states: dict = field(default_factory=dict)
    has_state: bool = False
    """Each answer then depends on the calls before it."""
    only_appends: bool = False
    """Truncating its state then undoes a call."""
    tolerance: float = 2e-4
    """Of an output's largest value: ten layers of float32 sums in another order."""


def _sizes(rng, *choices):
    """Sizes come back, so that a later specialization could take them from an earlier one."""
    return rng.choice(rng.choice(choices, 4), CALLS).tolist()


def _onnx(folder, model, inputs):
    onnx.save(model, path := folder / "model.onnx")
    (source,) = model.graph.input
    source.type.tensor_type.shape.dim[0].dim_param = "batch"  # ONNX Runtime resizes no other
    for result in model.graph.output:
        result.ClearField("type")
    return Subject(path, [[x] for x in inputs], [peer(model, {source.name: x}) for x in inputs])


def _flatbuffer(folder, rng, made, calls, run, **options):
    suffix, schema = [("tflite", TFLITE), ("circle", CIRCLE)][rng.integers(2)]
    (path := folder / f"model.{suffix}").write_bytes(made.model(schema))
    return Subject(path, calls, [run(*call) for call in calls], **options)


def onnx_images(rng, folder):
    graph = RandomGraph(int(rng.integers(2**31)))
    return _onnx(folder, graph.model, [noise(rng, *graph.feeds["x"].shape) for _ in range(CALLS)])


def onnx_encoder(rng, folder):
    """Large enough for threads, crossed floats and int16. The file fixes the batch."""
    model = parse("""g (float[1, n, 96] x) => (float[1, n, 96] y) {
        keys = Transpose<perm = [0, 2, 1]>(x) queries = MatMul(x, wq) scores = MatMul(queries, keys)
        weights = Softmax(scores) mixed = MatMul(weights, x) wide = MatMul(mixed, up)
        active = Gelu(wide) narrow = MatMul(active, down) y = Add(narrow, x) }""")
    for name, shape, gain in (
        ("wq", (96, 96), 0.01),
        ("up", (96, 256), 0.1),
        ("down", (256, 96), 0.1),
    ):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(noise(rng, *shape) * gain, name)
        )
    shapes = zip(_sizes(rng, 1, 1, 2), _sizes(rng, 1, 2, 33, 290), strict=True)
    return _onnx(folder, model, [noise(rng, *shape, 96) for shape in shapes])


def onnx_branching(rng, folder):
    model = parse("""g (float[n, 5] x) => (y) <int64[1] one = {1}, int64[1] zero = {0}> {
        rows = Shape<end = 1>(x) is_one = Equal(rows, one) soft = Softmax(x)
        y = If(is_one) <then_branch = a () => (float[] flat) { flat = Squeeze(soft, zero) },
                        else_branch = b () => (float[] wave) { wave = Sin(soft) }> }""")
    return _onnx(folder, model, [noise(rng, n, 5) for n in _sizes(rng, 1, 1, 2, 7, 40)])


def onnx_trees(rng, folder):
    x = np.vstack([classical.samples(rng) for _ in range(8)])
    votes = classical.forest(rng, "target", [0, 1], trees=21) | {"n_targets": 2}
    model, _ = classical.ml("TreeEnsembleRegressor", x[:1], **votes)
    return _onnx(folder, model, [rng.permutation(x)[:n] for n in _sizes(rng, 1, 9, 17, 300)])


def onnx_packed(rng, folder):
    codes, scales = rng.integers(0, 256, (70, 4, 16), np.uint8), noise(rng, 70, 4) / 64
    sizes = {"K": 128, "N": 70, "block_size": 32, "domain": MICROSOFT}
    model, _ = single("MatMulNBits", noise(rng, 1, 128), Const(codes), Const(scales), **sizes)
    return _onnx(folder, model, [noise(rng, n, 128) for n in _sizes(rng, 1, 2, 13, 70)])


def onnx_cache(rng, folder):
    text = rng.choice([pairs.APPENDING, pairs.PREPENDING, pairs.SLIDING])
    (path := folder / "model.onnx").write_bytes(pairs.model(text))
    inputs = pairs.steps(_sizes(rng, 1, 1, 3, 150), rng.integers(1, 3), rng.integers(99))
    answers = [[y] for y in pairs.expected(text, inputs)]
    state = {"states": pairs.PAIR, "has_state": True, "only_appends": text == pairs.APPENDING}
    return Subject(path, [[x] for x in inputs], answers, **state)


def gguf_decoder(rng, folder):
    seeded = Seeded(kind=rng.choice(["F32", "F16", "Q8_0"]), layers=1, context=2000)
    ends = np.cumsum(_sizes(rng, 1, 1, 2, 70))
    tokens = prompt(ends[-1], rng.integers(99))
    calls = [[part] for part in np.split(np.int64([tokens]), ends[:-1], axis=1)]
    answers = [[row[None, None]] for row in seeded.logits(tokens)[ends - 1]]
    path = seeded.write_gguf(folder / "model.gguf")
    # The cache is float16, and products with quantized weights round activations to 8 bits.
    return Subject(
        path, calls, answers, cache_names(1), has_state=True, only_appends=True, tolerance=4e-2
    )


def tflite_images(rng, folder):
    made = RandomNet(int(rng.integers(2**31)), Net())
    calls = [[floats(*made.x.shape)] for _ in range(CALLS)]
    return _flatbuffer(folder, rng, made.net, calls, litert(made.model))


def tflite_integers(rng, folder):
    """Layers that `trix` and `acl_sim` take, around one that they leave to another backend."""
    net = QuantizedNet(np.int8)
    x, window = net.input(floats(1, 9, 8, 8)), {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    for _ in range(2):
        x = net.apply("CONV_2D", x, const(floats(8, 3, 3, 8) / 9), const(floats(8)), **window)
        x = net.apply("TRANSPOSE", x, harness.ints([0, 2, 1, 3]))
    calls = [[harness.quantized(np.int8, n, 9, 8, 8).data] for n in _sizes(rng, 1, 1, 2, 5)]
    run = litert(net.returns(x).model(), OpResolverType.BUILTIN_REF)
    # A step in the first layer, where LiteRT rounds twice, may become two in the second.
    return _flatbuffer(folder, rng, net, calls, run, tolerance=2 / 127)


def tflite_lstm(rng, folder):
    cells, batch = recurrent.CELLS, recurrent.BATCH
    operands = recurrent.lstm_weights(recurrent.plain, 0, 0, cells)
    calls = [[floats(batch, recurrent.DEPTH)] for _ in range(CALLS)]
    states = harness.state(batch, cells), harness.state(batch, cells)
    case = Case("LSTM", [*calls[0], *operands, *states], activation="TANH")
    return _flatbuffer(folder, rng, case, calls, litert(case.model()), has_state=True)


SUBJECTS = [
    *(onnx_images, onnx_encoder, onnx_branching, onnx_trees, onnx_packed, onnx_cache),
    *(gguf_decoder, tflite_images, tflite_integers, tflite_lstm),
]
