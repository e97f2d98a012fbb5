"""`convert` between ONNX and TFLite, and the forms that it can give a model's inputs."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nnweave
import nnweave_quantize as nq
from nnweave import compose, ops
from nnweave.errors import InputError, UnsupportedError
from nnweave.ir import Builder, Guard, TensorType, float32, symbol
from nnweave_cli.files import ImageOptions
from tests.onnx.written import fused_kinds, onnxruntime_outputs
from tests.quantize.models import RUNTIME, built, noise
from tests.support.corpus import corpus_file, manifest, model_names, sample_inputs
from tests.support.peers import start_litert
from tests.tflite.harness import assert_close

QUICK = "kws_dscnn", "ic_resnet8_int8", "dtln", "mnist", "face_detection", "ppocr_cls", "hello"
IMAGENET = ImageOptions(range=(0, 1), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
pytestmark = pytest.mark.filterwarnings("ignore:the new file leaves out")


def layers(path):
    """How many have integer activations, only integer weights, or neither."""
    graph = RUNTIME.import_graph(path, simplified=False).graph
    nnweave.passes.simplify(graph, RUNTIME.evaluate, keep_quantized_weights=True)
    products = (node.inputs for node in graph.all_nodes() if isinstance(node.op, ops.Linear))
    return Counter(
        "integer" if x.quant else "weights" if w.quant or w.op == ops.Dequantize() else "float"
        for x, w, *_ in products
    )


def runner(path, **options):
    session = nnweave.load(path, backends=["builtin"], **options)
    return lambda arrays: list(session.run(*arrays).values())


def saved(text, path="m.onnx", **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    onnx.save(model, path)
    return path


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name.startswith(QUICK) else pytest.mark.slow)
        for name in model_names()
        if not name.startswith(("silero", "minilm_l6_dynint8"))  # see below
    ],
)
def test_published_models_go_to_the_other_format_and_back(name):
    path, is_onnx = corpus_file(name), name.endswith(".onnx")
    there, back = ("m.tflite", "m.onnx")[:: 1 if is_onnx else -1]
    shapes = {x["name"]: x["shape"] for x in manifest()[name]["inputs"]} if is_onnx else None
    nq.convert(nq.Model(path, shapes=shapes), there)
    nq.convert(there, back)
    assert layers(back) == layers(path)
    if not is_onnx:
        before, after = RUNTIME.open(path), RUNTIME.open(back)
        for old, new in zip(
            [*before.inputs, *before.outputs], [*after.inputs, *after.outputs], strict=True
        ):
            assert (new.name, new.dtype, new.quantization) == (
                old.name,
                old.dtype,
                old.quantization,
            )
    original, copy = runner(path), runner(back)
    for turn in range(1 + ("lstm" in name)):  # the second run shows that the state is kept
        arrays = sample_inputs(name, turn)
        want = original(arrays)
        # Only an integer LSTM rounds otherwise. Floats differ by the order of their sums.
        assert_close(copy(arrays), want, steps=int("lstm" in name), tolerance=1e-4)
        if not turn:
            # ONNX Runtime's roundings differ from ours by a step, which a network amplifies.
            got = onnxruntime_outputs("m.onnx", arrays)[: len(want)]
            assert_close(got, want, steps=4, tolerance=1e-4)
    if "int8" in name and "lstm" not in name:
        assert fused_kinds("m.onnx").keys().isdisjoint({"Conv", "Gemm", "MatMul", "Softmax"})


def test_an_input_that_decides_the_form_can_become_a_constant():
    name = "silero_vad_f32.onnx"
    path, specs = corpus_file(name), manifest()[name]["inputs"]
    model = nq.Model(path, shapes={x["name"]: x["shape"] for x in specs if x["name"] != "sr"})
    with pytest.raises(UnsupportedError, match="--constant"):
        nq.convert(model, "m.tflite")
    nq.convert(model, "m.tflite", constants={"sr": 16000})
    nq.convert("m.tflite", "m.onnx")
    arrays = sample_inputs(name)
    want = onnxruntime_outputs(path, arrays)
    arrays = [x for x, spec in zip(arrays, specs, strict=True) if spec["name"] != "sr"]
    assert_close(start_litert("m.tflite")(arrays), want, tolerance=1e-4)
    assert_close(onnxruntime_outputs("m.onnx", arrays), want, tolerance=1e-4)


def test_constants_must_fit_their_inputs(cli):
    saved("g (float[2] x, int64[2] n) => (float[2] y) {f = Cast<to=1>(n) y = Mul(x, f)}")
    cli("convert", "m.onnx", "-o", "c.onnx", "--constant", "n=[2, 3]")
    np.testing.assert_equal(runner("c.onnx")([np.float32([1, 10])]), [[2, 30]])
    for text in ("n=0.5", "n=[1,2,3]", "n=[[1,2],[3,4]]", 'n="a"', "n=null", "n=1e30", "m=1"):
        assert (
            "Error: m.onnx: "
            in cli("convert", "m.onnx", "-o", "d.onnx", "--constant", text, status=1).stderr
        )
    assert (
        "NAME=VALUE" in cli("convert", "m.onnx", "-o", "d.onnx", "--constant", "n", status=2).stderr
    )


@pytest.mark.parametrize("target", ["d.tflite", "d.onnx"])
def test_dynamic_quantization_keeps_its_integer_weights(target):
    text = """g (float[3, 64] x) => (float[3, 32] y) {
        q, step, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        floats = Cast<to=1>(sums)
        both = Mul(step, scales)
        y = Mul(floats, both)
    }"""
    w, scales = (noise(64, 32) * 30).astype(np.int8), np.linspace(1, 2, 32, dtype=np.float32) / 400
    with pytest.warns(UserWarning, match=r"1 layer.*answers change"):
        nq.convert(saved(text, w=w, scales=scales), target)
    assert layers(target) == {"weights": 1}
    x = noise(3, 64, seed=1)
    assert_close(runner(target)([x]), [x @ (w * scales)], tolerance=1e-4)


def test_blocks_stay_packed_in_onnx_and_are_expanded_where_tflite_lacks_their_form():
    text = """g (float[3, 128] x) => (float[3, 64] y) {
        w = DequantizeLinear<axis=0, block_size=32>(codes, scales)
        y = MatMul(x, w)
    }"""
    codes = (
        (noise(128, 64) * 2)
        .clip(-8, 7)
        .astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    )
    path, x = saved(text, codes=codes, scales=noise(4, 64) / 20), noise(3, 128)
    nq.convert(path, "b.onnx")
    with pytest.warns(UserWarning, match="1 block-quantized tensor"):
        nq.convert(path, "b.tflite")
    for target in ("b.onnx", "b.tflite"):
        assert_close(runner(target)([x]), runner(path)([x]), tolerance=1e-4)
    assert Path("b.onnx").stat().st_size < 1.2 * Path(path).stat().st_size
    assert fused_kinds("b.onnx") == {"MatMulNBits": 1}


def _planar_network():
    text = """g (float[n, 3, 12, 10] x) => (float[n, 4] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w)
        m = GlobalMaxPool(c)
        y = Flatten(m)
    }"""
    return saved(text, w=noise(4, 3, 3, 3))


def _real(pixels, options):
    low, high = options.range or (0, 255)
    real = (low + pixels / 255 * (high - low) - (options.mean or 0)) / (options.std or 1)
    return np.moveaxis(real, 3, 1).astype(np.float32)


PIXELS = np.random.default_rng(0).integers(0, 256, (20, 12, 10, 3), np.uint8)
SCALINGS = [IMAGENET, ImageOptions(range=(0, 1)), ImageOptions(range=(1, -1))]


@pytest.mark.parametrize("options", SCALINGS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_float_model_takes_bytes(options, channels_last):
    path = _planar_network()
    want = onnxruntime_outputs(path, [_real(PIXELS[:1], options)])
    fed = PIXELS[:1] if channels_last else np.moveaxis(PIXELS[:1], 3, 1).copy()
    for target in ("p.onnx", "p.tflite"):
        nq.convert(path, target, channels_last=channels_last, uint8_pixels=options)
    assert_close(onnxruntime_outputs("p.onnx", [fed]), want, tolerance=1e-4)
    assert_close(start_litert("p.tflite")([fed]), want, tolerance=1e-4)
    kinds = [node.op.kind for node in RUNTIME.import_graph("p.tflite").graph.nodes]
    assert ("Transpose" in kinds) != channels_last


@pytest.mark.parametrize("options", SCALINGS)
@pytest.mark.parametrize(
    "more", [{}, {"integer_io": True}, {"scheme": "uint8"}, {"scheme": "int16"}]
)
def test_a_quantized_model_takes_bytes_with_no_floats_between(options, more):
    result = nq.quantize(_planar_network(), _real(PIXELS, options), **more)
    result.save("plain.tflite")
    want = runner("plain.tflite", float_io=True)([_real(PIXELS[:1], options)])
    for target in ("p.onnx", "p.tflite"):
        result.save(target, channels_last=True, uint8_pixels=options)
    nodes = RUNTIME.import_graph("p.tflite").graph.nodes
    assert all(node.inputs[0].quant and node.op.kind != "Transpose" for node in nodes)
    (output,) = RUNTIME.open("p.tflite").outputs
    for (got,) in (
        start_litert("p.tflite")([PIXELS[:1]]),
        onnxruntime_outputs("p.onnx", [PIXELS[:1]]),
    ):
        quant = output.quantization
        real = (got.astype(float) - quant.zero_point) * quant.scale if quant else got
        # Each runtime may round a layer to the next of some 255 steps.
        assert np.abs(real - want[0]).max() < 0.03 * np.abs(want[0]).max()


def test_metadata_gives_the_scaling_and_then_no_longer_states_it():
    path = corpus_file("face_detection_short_f16.tflite")
    mean, std = RUNTIME.open(path).inputs[0].normalization
    nq.convert(path, "p.tflite", uint8_pixels=True, channels_last=True)
    assert RUNTIME.open("p.tflite").inputs[0].normalization is None
    pixels = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 3), np.uint8)
    want = start_litert(path)([np.float32((pixels - np.array(mean)) / std)])
    assert_close(start_litert("p.tflite")([pixels]), want, tolerance=1e-4)


def test_the_commands_take_the_options_for_images(cli):
    options = "--channels-last", "--uint8-pixels", "--range", "0,1"
    cli("convert", "digits.tflite", "-o", "f.onnx", *options)
    cli("quantize", "digits.tflite", "held_out.npz", "-o", "q.onnx", *options)
    for name in ("f.onnx", "q.onnx"):
        assert RUNTIME.open(name).inputs[0].dtype == np.uint8
        assert cli.json("run", name, "7.png")["outputs"][0]["top"][0]["index"] == 7
    command = "convert", "digits.tflite", "-o", "no.onnx"
    assert "need --uint8-pixels" in cli(*command, "--range", "0,1", status=2).stderr
    assert "how to scale pixels" in cli(*command, "--uint8-pixels", status=1).stderr


@pytest.mark.parametrize(
    ("scheme", "share"), [("float16", 0.55), ("dynamic", 0.3), ("weights", 0.3), ("int4", 0.18)]
)
def test_narrow_weights_stay_narrow_both_ways(scheme, share):
    w, x = noise(128, 256), noise(3, 256, seed=1)
    model = built(lambda b, x: compose.fully_connected(b, x, b.constant(w)), x.shape)
    result = nq.quantize(model, scheme=scheme)
    result.save("q.onnx")
    nq.convert("q.onnx", "q.tflite")
    nq.convert("q.tflite", "back.onnx")
    want = list(result.load(backends=["builtin"]).run(x).values())
    for path in ("q.onnx", "q.tflite", "back.onnx"):
        assert Path(path).stat().st_size < share * w.nbytes
    assert_close(runner("q.tflite")([x]), want, tolerance=1e-4)
    # Where a runtime rounds the activations, it is to 8 bits.
    on_onnxruntime = 0.02 if scheme == "dynamic" else 1e-4
    on_litert = 1e-4 if scheme == "float16" else 0.02
    assert_close(start_litert("q.tflite")([x]), want, tolerance=on_litert)
    assert_close(onnxruntime_outputs("q.onnx", [x]), want, tolerance=on_onnxruntime)
    assert fused_kinds("back.onnx").keys() >= fused_kinds("q.onnx").keys()
    assert "DequantizeLinear" not in fused_kinds("q.onnx")


def test_float16_models_stay_small_and_float32_models_stay_float32():
    path = corpus_file(name := "face_detection_short_f16.tflite")
    nq.convert(path, "m.tflite")
    assert Path("m.tflite").stat().st_size < 1.1 * path.stat().st_size
    arrays = sample_inputs(name)
    assert_close(start_litert("m.tflite")(arrays), start_litert(path)(arrays), tolerance=1e-4)
    text = "g (float[1, 40] x) => (y) {a = MatMul(x, whole) b = Relu(a) y = MatMul(b, w)}"
    whole, w = np.rint(noise(40, 40) * 9), noise(40, 80)
    nq.convert(saved(text, whole=whole, w=w), "m.tflite")
    assert Path("m.tflite").stat().st_size > whole.nbytes + w.nbytes


def test_a_form_that_suits_only_some_batches_is_not_written_as_tflite():
    path = saved("g (float[n, 1, 3] x) => (y) {y = Squeeze(x)}")
    with pytest.raises(UnsupportedError, match=r"(?s)must be at least 2, but is 1.*--shape"):
        nq.convert(path, "m.tflite")
    nq.convert(nq.Model(path, shapes={"x": (1, 1, 3)}), "m.tflite")
    assert start_litert("m.tflite")([noise(1, 1, 3)])[0].shape == (3,)


def test_compare_finds_the_layers_of_a_quantized_onnx_file(digits, images):
    nq.convert(digits, "float.onnx")
    for source in (digits, "float.onnx"):
        nq.quantize(source, images[:20]).save("int8.onnx")
        found = {
            layer.name: layer.own_sqnr
            for layer in nq.compare(source, "int8.onnx", images[:4]).layers
        }
        assert len(found) >= 6 and min(found.values()) > 25, found  # as 8 bits give


def test_compare_takes_a_copy_with_channels_last(cli):
    path, images = _planar_network(), _real(PIXELS[:2], IMAGENET)
    nq.convert(path, "p.tflite", channels_last=True)
    result = nq.compare(path, "p.tflite", images)
    assert result.output_sqnr > 100 and not result.first_divergence
    cli("compare", path, "p.tflite", "--html", "page.html")
    nq.convert(path, "p.onnx", uint8_pixels=IMAGENET)
    with pytest.raises(InputError, match="the same --uint8-pixels"):
        nq.compare(path, "p.onnx", images)


def test_compare_does_not_pair_a_dynamic_image_with_its_transpose():
    text = "g (float[n, 3, h, w] x) => (y) {c = Conv(x, k) y = AveragePool<kernel_shape=[2, 2]>(c)}"
    path, images = saved(text, k=noise(8, 3, 3, 3)), noise(12, 3, 8, 6)
    nq.quantize(path, images).save("q.onnx")
    assert not nq.compare(path, "q.onnx", images[:1]).first_divergence


def test_compare_takes_sizes_that_data_decides():
    text = """g (float[n, 6] x) => (y, z) {
        r = Relu(x)
        places = NonZero(r)
        f = Cast<to=1>(places)
        y = Sqrt(f)
        z = Neg(r)
    }"""
    model = nq.Model(saved(text), backends=["builtin"])
    result = nq.compare(model, model, noise(3, 6))
    assert result.output_sqnr == np.inf and {"r", "y", "z"} <= {x.name for x in result.layers}


def test_shapes_are_advised_only_where_they_would_help():
    path = saved("g (float[n, 4, 2] x) => (y) {y = DFT(x)}")
    with pytest.raises(UnsupportedError, match="Fft") as refusal:
        nq.convert(path, "m.tflite")
    assert "--shape" not in str(refusal.value)


@pytest.mark.parametrize("target", ["g.onnx", "g.tflite"])
def test_sizes_that_only_have_to_fit_their_type_are_not_guarded(target):
    b = Builder(RUNTIME.evaluate)
    n = symbol("n")
    graph = b.finish([b.add(ops.Neg(), b.input(TensorType(float32, (n, 2))))])
    graph.guards |= {Guard(2**bits - 1, 10**6 * n * n, False, "room"): None for bits in (31, 63)}
    RUNTIME.save(nnweave.ImportedGraph(graph, ("x",), ("y",)), target)
    np.testing.assert_equal(runner(target)([noise(3, 2)]), [-noise(3, 2)])


def test_only_pictures_become_bytes():
    text = """g (float[1, 3, 8, 8] x, float[1, 6, 8, 8] past, float[1, 1, 5, 5] mask) => (a, b, c) {
        a = MaxPool<kernel_shape=[2, 2]>(x)
        b = MaxPool<kernel_shape=[2, 2]>(past)
        c = Neg(mask)
    }"""
    nq.convert(saved(text), "p.tflite", channels_last=True, uint8_pixels=IMAGENET)
    found = [(spec.dtype.name, spec.shape) for spec in RUNTIME.open("p.tflite").inputs]
    assert found == [("uint8", (1, 8, 8, 3)), ("float32", (1, 8, 8, 6)), ("float32", (1, 1, 5, 5))]


def test_a_model_without_images_refuses_the_options():
    model = built(lambda b, x: compose.apply(b, ops.Mul(), x, 2), (2, 5))
    with pytest.raises(InputError, match="is a batch of images"):
        nq.convert(model, "m.onnx", channels_last=True)
