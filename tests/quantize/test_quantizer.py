import os

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import nnweave
import nnweave_quantize as nq
from nnweave import compose, ops
from nnweave.testing import random_graph
from nnweave_quantize.layers import COMPUTING, KEEPING_SCALE
from nnweave_quantize.schemes import ACTIVATIONS, SCHEMES, covering
from tests.quantize.models import DIGITS, RUNTIME, built, dense, noise, tflite
from tests.quantize.samples import accuracy, crops, first_outputs, keywords, sqnr
from tests.support.corpus import corpus_file
from tests.support.peers import start_litert, start_nnweave, start_onnxruntime

GRAPHS = int(os.environ.get("NNWEAVE_RANDOM_GRAPHS", 12))


def saved(tmp_path, model, data=None, **options):
    nq.quantize(model, data, **options).save(path := tmp_path / "q.tflite")
    return path


def operators(path):
    """Each operator's name and the types of its first input and output, as LiteRT reads them."""
    interpreter = Interpreter(str(path))
    types = [np.dtype(tensor["dtype"]).name for tensor in interpreter.get_tensor_details()]
    return [
        (op["op_name"], types[op["inputs"][0]], types[op["outputs"][0]])
        for op in interpreter._get_ops_details()
    ]


def is_all_integer(path):
    floats = [name for name, *types in operators(path) if "float32" in types]
    return floats == ["QUANTIZE", "DEQUANTIZE"]


def results_of(session, samples):
    return first_outputs(lambda arrays: session.run(*arrays).values(), samples[:, None])


def start_builtin(path):
    return start_nnweave(path, backends=["builtin"])


@pytest.mark.parametrize("name", ["digits", "keywords"])
def test_a_classifier_loses_at_most_half_a_point(tmp_path, held_out, name):
    if name == "digits":
        model, (x, y) = DIGITS, held_out.values()
    else:
        model, (x, y) = corpus_file("kws_dscnn_dynrange.tflite"), keywords()
    path = saved(tmp_path, model, x[:100])
    assert is_all_integer(path)
    for start in (start_nnweave, start_litert):
        before, after = (accuracy(start(file), x[100:], y[100:]) for file in (model, path))
        assert after >= before - 0.5 > 85


@pytest.mark.parametrize("scheme", SCHEMES[:5])
def test_every_scheme_runs_in_litert_as_it_does_here(tmp_path, digits, images, scheme):
    path = saved(tmp_path, digits, images[:50], scheme=scheme)
    truth, ours, theirs = (
        first_outputs(start(file), images[50:90, None])
        for start, file in ((start_litert, DIGITS), (start_nnweave, path), (start_litert, path))
    )
    assert min(sqnr(truth, ours), sqnr(truth, theirs)) > 35  # probabilities in steps of 1/256
    assert path.stat().st_size < 0.4 * DIGITS.stat().st_size
    activations = str(ACTIVATIONS.get(scheme, "float32"))
    assert ("FULLY_CONNECTED", activations, activations) in operators(path)
    assert (("DEQUANTIZE", "int8", "float32") in operators(path)) == (scheme in ("int8", "weights"))


def test_the_file_follows_tflites_rules(tmp_path, digits, images):
    interpreter = Interpreter(str(saved(tmp_path, digits, images[:20], integer_io=True)))
    tensors = interpreter.get_tensor_details()
    assert {np.dtype(tensor["dtype"]).name for tensor in tensors} == {"int8", "int32"}
    assert interpreter.get_output_details()[0]["quantization"] == (1 / 256, -128)
    layers = [op for op in interpreter._get_ops_details() if len(op["inputs"]) == 3]
    assert len(layers) == 3
    for op in layers:
        x, w, bias = (tensors[index]["quantization_parameters"] for index in op["inputs"])
        weights = interpreter.get_tensor(op["inputs"][1]).astype(int)
        peaks = np.abs(weights).reshape(len(weights), -1).max(1)
        assert 100 < peaks.min() <= peaks.max() <= 127  # a scale may be up to 15% coarser
        assert not w["zero_points"].any() and not bias["zero_points"].any()
        assert bias["scales"] == pytest.approx(x["scales"] * w["scales"], rel=1e-6)


@pytest.mark.parametrize(
    ("span", "dtype", "scale", "zero_point"),
    [
        ((1, 2.55), "uint8", 0.01, 0),
        ((-2.55, -1), "int8", 0.01, 127),
        ((-2.5, 252.5), "uint8", 1, 3),
        ((-1e-4, 1e-4), "uint8", 1e-5, 10),
        ((-3.2767, 1), "int16", 1e-4, 0),
        ((0, 0), "int16", 1e-8, 0),
    ],
)
def test_ranges_become_scales(span, dtype, scale, zero_point):
    quant = covering(*span, np.dtype(dtype))
    assert (quant.scale, quant.zero_point) == (pytest.approx(scale), zero_point)


def test_every_operator_that_is_listed_stays_in_integers(tmp_path):
    def body(b, x):
        unary = ops.LeakyRelu(0.1), ops.HardSwish(), ops.Gelu(), ops.Abs(), ops.Exp(), ops.Tanh()
        w, bias = b.constant(noise(4, 2, 2, 4) / 3), b.constant(noise(4))
        image = [
            *(b.add(op, x) for op in (*unary, ops.Sigmoid(), ops.Softmax(3), ops.Clip(-1, 0.5))),
            *(
                b.add(kind(), x, other)
                for kind in (ops.Add, ops.Sub, ops.Mul, ops.PRelu, ops.SquaredDifference)
                for other in [b.constant(noise(4))]
            ),
            b.add(ops.MatMul(), x, b.add(ops.Transpose((0, 1, 3, 2)), x)),
            *(b.add(kind((1,)), x) for kind in (ops.ReduceMean, ops.ReduceSum, ops.ReduceMax)),
            *(b.add(kind((2, 2)), x) for kind in (ops.MaxPool2D, ops.AveragePool2D)),
            *(b.add(kind(), x, w, bias) for kind in (ops.Conv2D, ops.ConvTranspose2D)),
            b.add(ops.Resize2D((8, 8), "linear"), x),
            compose.pad(b, x, [(0, 0), (1, 1), (0, 0), (0, 0)]),
            compose.expand(b, compose.narrow(b, x, 1, 1, 1), x.shape),
            b.add(ops.Gather(1), x, b.constant(np.int32([3, 0, 1]))),
        ]
        joined = compose.concat(b, [compose.reshape(b, y, [-1]) for y in image[:2]], 0)
        return [*image, joined]

    model, samples = nq.Model(built(body, (1, 4, 4, 4))), np.tanh(noise(8, 1, 4, 4, 4))
    present = [node.op for node in model.in_float.graph.nodes]
    assert [
        k for k in COMPUTING + KEEPING_SCALE if not any(isinstance(op, k) for op in present)
    ] == []
    path = saved(tmp_path, model, samples, integer_io=True)
    assert [op for op in operators(path) if "float32" in op] == []
    theirs, spec = Interpreter(str(path)), nnweave.load(path, backends=["builtin"])
    scale, zero_point = theirs.get_input_details()[0]["quantization"]
    stored = np.int8(np.round(samples[0] / scale) + zero_point)
    expected = model.load(backends=["builtin"]).run(samples[0]).values()
    for found in (start_litert(path)([stored]), spec.run(stored).values()):
        for want, have, output in zip(expected, found, spec.outputs, strict=True):
            quant = output.quantization
            assert sqnr(want, (have.astype(int) - quant.zero_point) * quant.scale) > 30, output


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_networks_keep_their_results(tmp_path, seed):
    """`NNWEAVE_RANDOM_GRAPHS` makes it a long run."""
    graph = random_graph(seed, "float32", RUNTIME.evaluate).graph
    if any(getattr(node.op, "crop", None) for node in graph.nodes):
        pytest.skip("TFLite cannot crop as it resizes")
    if not any(isinstance(node.op, ops.Weighted | ops.Add | ops.Mul) for node in graph.nodes):
        pytest.skip("it may have nothing to quantize")
    model = nq.Model(tflite(graph), backends=["builtin"])
    samples = [tuple(noise(*x.shape, seed=n) for x in graph.inputs) for n in range(2)]
    scheme = ("int8", "uint8", "int16")[seed % 3]
    path = saved(tmp_path, model, samples, scheme=scheme)
    expected = model.load().run(*samples[0]).values()
    for start in (start_builtin, start_litert):
        for want, have in zip(expected, start(path)(samples[0]), strict=True):
            # Eight layers each round to a 255th of their range, and products magnify that.
            assert np.abs(want - have).mean() <= 0.05 * np.abs(want).max() + 1 / 256


def test_bias_correction_removes_the_mean_error():
    weights = noise(8, 3, 3, 16)
    weights[:, 0, 0, 0] = 40  # so that the others are rounded coarsely

    def body(b, x):
        return b.add(ops.Conv2D(groups=2), x, b.constant(weights), b.constant(noise(8)))

    model, samples = nq.Model(built(body, (1, 6, 6, 32))), 3 + noise(16, 6, 6, 32) / 10
    truth = model.load().run(samples[:1])["output0"]
    corrected, plain = (
        nq.quantize(model, samples, scheme="weights", bias_correction=each).load().run(samples[:1])
        for each in (True, False)
    )
    assert sqnr(truth, corrected["output0"]) > sqnr(truth, plain["output0"]) + 20


@pytest.mark.parametrize("scheme", ["int8", "uint8", "int16"])
def test_dead_channels_and_dead_layers_stay_in_integers(tmp_path, scheme):
    def body(b, x):
        weights = noise(4, 8) * np.float32([[1], [0], [1e-12], [1]])
        alive = dense(b, x, "alive", weights, [0, 3, -2, 0])
        dead = dense(b, alive, "dead", noise(4, 4) / 99, [-50] * 4, relu=True)
        nothing = b.add(ops.Clip(0), compose.apply(b, ops.Sub(), alive, 99.0))
        after = dense(b, dead, "after", noise(4, 4), [1] * 4)
        return b.add(ops.Add(), b.add(ops.Add(), alive, nothing), after)

    model, samples = nq.Model(built(body, (1, 8))), noise(8, 1, 8)
    path = saved(tmp_path, model, samples, scheme=scheme)
    assert is_all_integer(path)
    truth = model.load().run(samples[0])["output0"]
    assert min(sqnr(truth, *s(path)([samples[0]])) for s in (start_builtin, start_litert)) > 30


def test_what_has_no_integer_form_stays_in_float_with_its_reason(tmp_path):
    def body(b, x, ids):
        rows = b.add(ops.Gather(0), b.constant(noise(200, 8)), ids)
        wave = b.label(b.add(ops.Sin(), b.add(ops.Add(), x, rows)), "wave")
        masked = b.label(
            b.add(ops.Add(), wave, b.constant(np.float32([-3e38] + [0] * 7))), "masked"
        )
        return b.add(ops.Softmax(1), masked)

    model = nq.Model(built(body, (1, 8), (1,), dtypes=["float32", "int32"]))
    samples = [(noise(1, 8, seed=n), np.int32([n])) for n in range(8)]
    result = nq.quantize(model, samples)
    assert result.integer_layers == 2
    assert result.float_layers["wave"] == "TFLite has no integer Sin"
    assert "no finite, measured range" in result.float_layers["masked"]
    result.save(path := tmp_path / "q.tflite")
    assert ("GATHER", "int8", "int8") in operators(path)
    assert sqnr(*model.load().run(*samples[0]).values(), *start_litert(path)(samples[0])) > 30


def test_an_epsilon_is_not_rounded_away():
    def body(b, x):
        energy = compose.apply(b, ops.Add(), b.add(ops.Mul(), x, x), 1e-6)
        return b.add(ops.Log(), b.label(energy, "energy"))

    samples = np.float32([[0, 1, 2, 3]])
    result = nq.quantize(built(body, (1, 4)), samples)
    assert "infinity" in result.float_layers["energy"]
    found = result.load().run(samples)["output0"]
    assert found == pytest.approx(np.log(samples**2 + 1e-6), abs=0.03)


@pytest.mark.parametrize(("size", "factor"), [(65535, 1 / 65535), (1e-6, 1e6), (1, 1e-6)])
def test_tiny_numbers_are_not_rounded_away(tmp_path, size, factor):
    def body(b, x, other):
        scaled = b.label(compose.apply(b, ops.Mul(), x, factor), "scaled")
        return [b.add(ops.Abs(), scaled), dense(b, other, "z", noise(4, 8), [1e-7] * 4)]

    model, samples = built(body, (1, 8), (1, 8)), {"x0": noise(9, 8) * size, "x1": noise(9, 8)}
    result = nq.quantize(model, samples)
    result.save(path := tmp_path / "q.tflite")
    arrays = [rows[:1] for rows in samples.values()]
    expected, _ = nnweave.load(model).run(*arrays).values()
    assert sqnr(expected, start_litert(path)(arrays)[0]) > 30
    assert "too small" in result.float_layers["scaled"]
    assert "z" not in result.float_layers


@pytest.mark.parametrize("read_by_a_layer", [False, True])
def test_a_small_part_of_a_concat_is_not_rounded_away(tmp_path, read_by_a_layer):
    def body(b, x):
        boxes = dense(b, x, "boxes", noise(4, 8) * 100)
        scores = b.add(ops.Sigmoid(), dense(b, x, "logits", noise(4, 8, seed=1) / 3))
        joined = b.label(compose.concat(b, [boxes, scores], 1), "joined")
        y = compose.reshape(b, joined, (2, 4))
        return b.add(ops.Abs(), y) if read_by_a_layer else y

    model, samples = nq.Model(built(body, (1, 8)), backends=["builtin"]), noise(20, 1, 8)
    result = nq.quantize(model, samples)
    assert "too far apart" in result.float_layers["joined"]
    assert result.integer_layers == 3
    result.save(path := tmp_path / "q.tflite")
    ((_, expected),) = model.load().run(samples[0]).values()
    ((_, found),) = start_litert(path)([samples[0]])
    assert sqnr(expected, found) > 30
    assert not nq.quantize(model, samples, scheme="int16").float_layers
    if not read_by_a_layer:
        with pytest.raises(nnweave.Error, match=r"too far apart.*outputs in float"):
            nq.quantize(model, samples, integer_io=True)


@pytest.mark.parametrize("selector", ["conv2", 1, "*v2"])
def test_a_chosen_layer_stays_in_float(tmp_path, digits, images, selector):
    path = saved(tmp_path, digits, images[:5], keep_float=[selector])
    kinds = [(name, read) for name, read, _ in operators(path) if name != "RESHAPE"]
    assert kinds[1:6] == [
        *(("CONV_2D", "int8"), ("DEQUANTIZE", "int8"), ("CONV_2D", "float32")),
        *(("QUANTIZE", "float32"), ("FULLY_CONNECTED", "int8")),
    ]
    assert nq.compare(digits, path, images[:5]).first_divergence is None


@pytest.fixture(scope="module")
def fragile():
    """Five layers. One channel between the second and the third is a thousand times the others."""

    def body(b, x):
        gains = np.float32([1000] + [1] * 7)
        for layer in range(5):
            weights = np.linalg.qr(noise(8, 8, seed=layer))[0]
            weights = {1: weights * gains[:, None], 2: weights / gains}.get(layer, weights)
            x = dense(b, x, f"layer{layer}", weights)
        return x

    return nq.Model(built(body, (1, 8)), backends=["builtin"])


@pytest.mark.parametrize("judged_by", ["agreement", "labels", "error"])
def test_max_drop_keeps_only_the_layers_that_must_stay(fragile, judged_by):
    samples = noise(60, 8)
    truth = results_of(fragile.load(), samples)
    options = {"labels": {"labels": truth.argmax(1)}, "error": {"metric": "error"}}
    limits = {"max_drop": 5, "validation": iter(samples), **options.get(judged_by, {})}
    result = nq.quantize(fragile, iter(samples), recovery=False, **limits)
    assert list(result.float_layers) == ["layer1", "layer2"]
    found = results_of(result.load(), samples)
    lost = 100 * np.mean(found.argmax(1) != truth.argmax(1))
    error = 100 * 10 ** (-sqnr(truth, found) / 20)
    assert result.drop == pytest.approx(error if judged_by == "error" else lost, abs=1e-3)
    assert result.drop <= 5


def test_max_drop_keeps_nothing_where_nothing_must_stay(digits, held_out):
    result = nq.quantize(digits, held_out, max_drop=0.5)
    assert (result.float_layers, result.integer_layers) == ({}, 4)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"scheme": "int88"}, 'did you mean "int8"'),
        ({"method": "percentil"}, 'did you mean "percentile"'),
        ({"percentile": 1}, "above 50"),
        ({"keep_float": ["logit"]}, 'did you mean "logits"'),
        ({"keep_float": ["*"]}, "no float layer to quantize"),
        ({"scheme": "dynamic", "integer_io": True}, "float activations"),
        ({"max_drop": float("nan")}, "0 or more"),
        ({"max_drop": 1, "labels": [1, 2]}, "2 labels for 3 samples"),
        ({"max_drop": 1, "labels": [1] * 5}, "5 labels for 3 samples"),
        ({"max_drop": 1, "labels": [1, 10, 3]}, "label 1 is 10"),
        ({"max_drop": 0, "metric": "error", "integer_io": True}, "drop is still"),
        ({"min_sqnr": -1}, "0 or more dB"),
        ({"fallback": "flot"}, 'did you mean "float"'),
    ],
)
def test_bad_options_are_explained(digits, images, options, complaint):
    with pytest.raises(nnweave.Error, match=complaint):
        nq.quantize(digits, images[:3], **options)


def test_a_quantized_model_is_not_quantized_again(tmp_path, digits, images):
    for integer_io in (False, True):
        path = saved(tmp_path, digits, images[:3], integer_io=integer_io)
        with pytest.raises(nnweave.Error, match="already quantized"):
            nq.quantize(path, images[:3])


def test_an_onnx_network_becomes_float_and_int8_files_for_litert(tmp_path):
    name = "ppocr_cls_f32.onnx"
    model, samples = nq.Model(corpus_file(name), shapes={"x": (1, 3, 48, 192)}), crops(name, 4, 0)
    nq.convert(model, plain := tmp_path / "f.tflite")
    truth = first_outputs(start_onnxruntime(corpus_file(name)), samples)
    assert sqnr(truth, first_outputs(start_litert(plain), samples)) > 80
    path = saved(tmp_path, model, samples)
    assert is_all_integer(path)
    assert np.abs(truth - first_outputs(start_litert(path), samples)).max() < 0.2


def test_a_minmax_file_of_an_onnx_network_reaches_every_layer(tmp_path):
    def body(x):
        from onnx import helper, numpy_helper

        constants = {"w": noise(4, 3, 3, 3), "gain": 1 + noise(4) ** 2, "shift": noise(4)}
        nodes = [
            helper.make_node("Conv", ["x", "w"], ["conv"]),
            helper.make_node("BatchNormalization", ["conv", "gain", *["shift"] * 2, "gain"], ["n"]),
            helper.make_node("Relu", ["n"], ["relu"]),
            helper.make_node("Sigmoid", ["relu"], ["gate"]),
            helper.make_node("Mul", ["relu", "gate"], ["gated"]),
            helper.make_node("GlobalAveragePool", ["gated"], ["y"]),
        ]
        edges = ([helper.make_tensor_value_info(*e)] for e in (("x", 1, x.shape), ("y", 1, None)))
        tensors = [numpy_helper.from_array(array, key) for key, array in constants.items()]
        return helper.make_model(helper.make_graph(nodes, "", *edges, tensors)).SerializeToString()

    samples = noise(4, 1, 3, 8, 8)
    model = nq.Model(body(samples[0]))
    nq.record_minmax(model, samples, tmp_path / "m")
    results = [
        nq.quantize(model, data, method="minmax", bias_correction=False)
        for data in (tmp_path / "m", samples)
    ]
    assert [result.float_layers for result in results] == [{}, {}]
    stored, direct = (result.load().run(samples[0])["y"] for result in results)
    assert stored == pytest.approx(direct, rel=1e-4)
