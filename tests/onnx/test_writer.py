"""Graphs written as ONNX, and run by ONNX Runtime."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnweave
from nnweave import ImportedGraph, compose, ops
from nnweave.composites import DequantizeBlocks, PackedGather
from nnweave.errors import UnsupportedError
from nnweave.ir import Builder, Origin, Quantization, TensorType, float32, int8, symbol
from nnweave.testing import RECIPES, interpret, operator_sample, random_graph, tolerance_of
from nnweave_onnx.write import model as writing
from tests.onnx.written import fused_kinds, onnxruntime_outputs
from tests.support.corpus import corpus_file, sample_inputs
from tests.tflite.harness import RUNTIME, assert_close

REFUSED = ops.Custom, ops.TreeEnsemble, ops.Reinterpret, ops.Resize2D, ops.MaxPool2D
# On integers their samples divide by zero or overflow, which ONNX leaves undefined.
PARTIAL = ops.Div, ops.FloorDiv, ops.FloorMod, ops.Rem, ops.Pow, ops.ReduceProd
PACKED = DequantizeBlocks, PackedGather
SAMPLES = [
    (kind, element)
    for kind, recipe in RECIPES.items()
    for element in recipe.elements
    if element.dtype != np.float64 and kind is not ops.Random  # it has few kernels for doubles
    if element.dtype == np.float32 or element.quantized or kind not in PARTIAL
]


def imported(graph):
    sides = (("x", graph.inputs), ("y", graph.outputs))
    names = (tuple(f"{s}{n}" for n in range(len(xs) - len(graph.states))) for s, xs in sides)
    return ImportedGraph(graph, *names)


def write(graph):
    return RUNTIME.writer_for("model.onnx").write_model([imported(graph)])


def kinds(model):
    return Counter(node.op_type for node in onnx.load_from_string(model).graph.node)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def check(graph, feeds, steps=1):
    before, model = str(graph), write(graph)
    assert str(graph) == before
    for arrays in feeds:
        want = interpret(graph, arrays, RUNTIME.evaluate)
        # A quantized result is computed in floats, and may round the other way.
        allowed = steps * any(y.quant for y in graph.outputs)
        assert_close(onnxruntime_outputs(model, arrays), want, allowed, tolerance_of(graph))
    return model


@pytest.mark.parametrize(("kind", "element"), SAMPLES, ids=lambda x: getattr(x, "__name__", str(x)))
def test_each_operator_is_right_or_refused(kind, element):
    for flavour in ("plain", "varied", "unusual", "symbolic", *["extreme"] * (kind in PACKED)):
        sample = operator_sample(kind, element, RUNTIME.evaluate, flavour)
        try:
            check(sample.graph, sample.feeds)
        except UnsupportedError:
            assert kind in REFUSED[: 3 if flavour == "plain" else None]


@pytest.mark.parametrize("op", [ops.Div(), ops.FloorDiv(), ops.FloorMod(), ops.Rem()], ids=str)
def test_integers_divide_with_the_right_signs(op):
    b, x = Builder(RUNTIME.evaluate), np.arange(-7, 8)[:, None] * (2**55 + 1)
    y = b.add(op, b.input(TensorType(x.dtype, x.shape)), b.constant([-3, 2, 5]))
    check(b.finish([y]), [[x]])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("symbolic", [False, True])
def test_random_graphs(seed, symbolic):
    sample = random_graph(seed, "float32", RUNTIME.evaluate, symbolic=symbolic)
    try:
        check(sample.graph, sample.feeds)
    except UnsupportedError as error:
        assert symbolic and "needs an image of a fixed size" in str(error)


def _residual_network(b, x):
    quant = x.quant and Quantization.of(0.25, -7)

    def conv(x):
        w, bias = noise(8, 3, 3, 8) / 8, np.ones(8, ops.accumulator_dtype(x.type))
        scales = Quantization.of(np.linspace(0.003, 0.004, 8), axis=0)
        w = b.constant(w * 250, int8, scales) if quant else b.constant(w)
        return b.add(ops.Conv2D(pads=((1, 1), (1, 1)), quant=quant), x, w, b.constant(bias))

    x = b.add(ops.Clip(-1, 2), conv(x))
    x = b.add(ops.Add(quant=quant), x, conv(x))
    x = b.add(ops.Concat(3), x, b.add(ops.Sigmoid(quant=quant), x))
    return b.add(ops.ReduceMean((1, 2), quant), b.add(ops.MaxPool2D((2, 2)), x))


@pytest.mark.parametrize("dtype", [float32, int8], ids=str)
def test_images_are_transposed_once_and_integer_layers_fuse(dtype):
    b, quant = Builder(RUNTIME.evaluate), Quantization.of(0.02, 3) if dtype == int8 else None
    x = b.input(TensorType(dtype, (symbol("n"), 6, symbol("w", 2), 8), quant))
    arrays = [(noise(2, 6, 5, 8) * (30 if quant else 1)).astype(dtype)]
    model = check(b.finish([_residual_network(b, x)]), [arrays])
    assert (kinds(model)["Transpose"], kinds(model)["Shape"]) == (1, 0)
    if quant:  # all that is left converts int8 at the two ends
        fused = fused_kinds(model)
        assert (fused["QLinearConv"], fused["QLinearAdd"], fused["DequantizeLinear"]) == (2, 1, 2)
        nodes = RUNTIME.import_graph(model).graph.nodes
        assert all(node.output.quant for node in nodes if node.op.kind in ("Clip", "Conv2D"))


def test_a_transformer_keeps_its_layer_norms():
    name = "minilm_layer0_f32.circle"
    graph = RUNTIME.import_graph(corpus_file(name)).graph
    found = kinds(check(graph, [sample_inputs(name)]))
    assert (found["LayerNormalization"], found["Gelu"], found["ReduceMean"]) == (2, 1, 0)


@pytest.mark.parametrize(
    ("narrow", "bytes_each"), [("float32", 4), ("float16", 2), ("bfloat16", 2)]
)
def test_weights_are_stored_in_16_bits_if_that_loses_nothing(narrow, bytes_each):
    b, w = Builder(RUNTIME.evaluate), noise(64, 128).astype(narrow).astype(float32)
    y = compose.fully_connected(b, b.input(TensorType(float32, (2, 128))), b.constant(w))
    assert round(len(check(b.finish([y]), [[noise(2, 128)]])) / w.size) == bytes_each


def test_a_state_becomes_an_input_with_a_default_and_an_output():
    b = Builder(RUNTIME.evaluate)
    total = b.add(ops.Add(), b.input(TensorType(float32, (2,))), b.state("sum", np.float32([5, 6])))
    b.update_state("sum", total)
    model, x = write(b.finish([total])), np.float32([1, 2])
    _, after = onnxruntime_outputs(model, [x])
    np.testing.assert_equal(onnxruntime_outputs(model, [x], sum=after), [[7, 10]] * 2)
    session = nnweave.load(model, states={"sum": "sum.next"}, backends=["builtin"])
    np.testing.assert_equal([session.run(x)["y0"] for _ in range(2)], [[6, 8], [7, 10]])


def test_outputs_may_be_inputs_constants_and_each_other():
    b = Builder(RUNTIME.evaluate)
    x = b.input(TensorType(float32, (2,)))
    y = b.label(b.add(ops.Neg(), b.label(b.add(ops.Exp(), x), "y1")), "x0")
    check(b.finish([y, y, x, b.constant([1, 2])]), [[noise(2)]])


def _squeezed(b, x):
    return compose.squeeze(b, x)


def _sliced(b, x):
    return compose.strided_slice(b, x, {0: (2, -1, 1)})


def _added(b, x):
    return b.add(ops.Add(), x, b.constant(noise(5, 1, 3)))


@pytest.mark.parametrize("build", [_squeezed, _sliced, _added])
def test_sizes_that_break_a_guard_fail_the_run(build):
    b = Builder(RUNTIME.evaluate)
    graph = b.finish([build(b, b.input(TensorType(float32, (symbol("n"), 1, 3))))])
    model = check(graph, [[noise(5, 1, 3)]])
    with pytest.raises(Exception, match="not for these sizes"):
        onnxruntime_outputs(model, [noise(1, 1, 3)])
    with pytest.raises(nnweave.Error, match="not for these sizes"):
        nnweave.load(model, backends=["builtin"]).run(noise(1, 1, 3))
    assert len(RUNTIME.import_graph(model).graph.nodes) == len(graph.nodes)


@pytest.mark.parametrize("rows", [0, 4])
def test_an_outlier_harms_only_its_own_row_of_a_dynamic_range_layer(rows):
    b, quant = Builder(RUNTIME.evaluate), Quantization.of(np.linspace(1, 2, 128), axis=0)
    w = b.constant(noise(128, 64) * 30, int8, quant)
    x = b.input(TensorType(float32, (symbol("n"), 64)))
    graph = b.finish([compose.fully_connected(b, x, w)])
    arrays = [(noise(4, 64) * np.float32([[1e4], [1], [1e-4], [0]]))[:rows]]
    (got,), (want,) = (
        onnxruntime_outputs(write(graph), arrays),
        interpret(graph, arrays, b.evaluate),
    )
    errors, sizes = (np.linalg.norm(each, axis=1) for each in (got - want, want))
    assert got.shape == want.shape and (errors <= sizes / 64).all()  # 8 bits give some 1/128
    assert fused_kinds(write(graph))["DynamicQuantizeMatMul"] == 1


def test_noise_has_its_distribution():
    b = Builder(RUNTIME.evaluate)
    draws = [b.add(ops.Random((4000,), kind, seed=1)) for kind in ("uniform", "normal")]
    uniform, normal = onnxruntime_outputs(write(b.finish(draws)), [])
    np.testing.assert_allclose(
        [uniform.mean(), normal.mean(), normal.std()], [0.5, 0, 1], atol=0.06
    )


def test_all_that_cannot_be_written_is_one_error():
    b = Builder(RUNTIME.evaluate)
    x = b.input(TensorType(float32, (2,)))
    custom = ops.Custom("mine", abs, results=(x.type,))
    for index, op in enumerate((custom, ops.Neg(), custom)):
        with b.source(Origin(index, op.kind, f"step{index}")):
            x = b.add(op, x)
    with pytest.raises(UnsupportedError, match=r'"step0".*\n.*"step2"'):
        write(b.finish([x]))


def test_properties_are_kept_if_they_are_text(tmp_path):
    b = Builder(RUNTIME.evaluate)
    graph = b.finish([b.add(ops.Neg(), b.input(TensorType(float32, (2,))))])
    model = nnweave.GraphModel(graph)
    model.properties = {"author": "Zoë".encode(), "key": b"\xff"}
    with pytest.warns(UserWarning, match="leaves out the metadata 'key'"):
        RUNTIME.save(ImportedGraph(graph, ("x",), ("y",), model), tmp_path / "m.onnx")
    assert RUNTIME.open(tmp_path / "m.onnx").properties == {"author": "Zoë".encode()}


def test_what_protobuf_cannot_hold_goes_to_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 50_000)
    b, path = Builder(RUNTIME.evaluate), tmp_path / "m.onnx"
    y = b.input(TensorType(float32, (2, 20)))
    for w in (noise(30, 20).astype("bfloat16").astype(float32) * 5, noise(700, 30)):
        y = compose.fully_connected(b, y, b.constant(w / 5))
    graph, arrays = b.finish([compose.reshape(b, y, [-1])]), [noise(2, 20)]
    for _ in range(2):  # the second time over its own files
        RUNTIME.save(imported(graph), path)
    assert path.stat().st_size < 2000
    want = interpret(graph, arrays, RUNTIME.evaluate)
    assert_close(onnxruntime_outputs(path, arrays), want, tolerance=1e-4)
    assert_close(
        list(nnweave.load(path, backends=["builtin"]).run(*arrays).values()), want, tolerance=1e-4
    )
    path.rename(tmp_path / "renamed.onnx")
    with pytest.raises(nnweave.Error, match="another model's"):
        RUNTIME.save(imported(graph), path)
    assert not Path(path).exists()
