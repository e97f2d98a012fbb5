"""Graphs and published models, written as TFLite and run by LiteRT."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

from nnweave import ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Builder, Origin, Quantization, TensorType
from nnweave.testing import RECIPES, interpret, operator_sample, random_graph, tolerance_of
from nnweave_tflite.read.file import File, Namespace
from tests.support.corpus import corpus_file, manifest, model_names, sample_inputs
from tests.support.peers import start_onnxruntime
from tests.tflite.harness import (
    RUNTIME,
    Net,
    assert_close,
    const,
    floats,
    litert,
    ours,
    quantized,
    rewritten,
)

# The samples leave these functions' domains, where LiteRT stops or quantizes NaN as it likes.
PARTIAL = {ops.Sqrt, ops.Rsqrt, ops.Log, ops.Asin, ops.Acos, ops.Acosh, ops.Atanh}
PARTIAL |= {ops.Div, ops.FloorDiv, ops.FloorMod, ops.Rem, ops.Pow}
REFUSED_IN_FLOAT = {ops.While, ops.NonMaxSuppression, ops.Fft, ops.Resize2D, ops.Custom}
REFUSED_IN_FLOAT |= {ops.TreeEnsemble}
SAMPLES = [
    (kind, element)
    for kind, recipe in RECIPES.items()
    for element in recipe.elements
    if element.dtype != np.float64 and kind is not ops.Random
    if element.dtype == np.float32 or kind not in PARTIAL
]
INT16_STEPS = 16  # LiteRT's int16 nonlinearities interpolate in short tables

pytestmark = pytest.mark.filterwarnings("ignore:the format has no kernel")


def write(graph):
    names = [
        [f"{side}{i}" for i in range(len(getattr(graph, side)))] for side in ("inputs", "outputs")
    ]
    return RUNTIME.writer_for("model.tflite").write(graph, *names)


def operations(model):
    return File(model, Namespace()).subgraphs[0].operations


@pytest.mark.parametrize(("kind", "element"), SAMPLES, ids=lambda x: getattr(x, "__name__", str(x)))
@pytest.mark.filterwarnings("ignore:.*block-quantized tensor")
def test_each_operator_is_right_or_refused(kind, element):
    for flavour in ("plain", "varied", "unusual", "symbolic"):
        sample = operator_sample(kind, element, RUNTIME.evaluate, flavour)
        graph, before = sample.graph, str(sample.graph)
        try:
            model = write(graph)
        except UnsupportedError as error:
            is_free = "size that is free" in str(error)
            assert element.dtype != np.float32 or is_free or kind in REFUSED_IN_FLOAT, error
            continue
        assert str(graph) == before
        steps = (INT16_STEPS if element.dtype == np.int16 else 1) * any(
            y.quant for y in graph.outputs
        )
        want = interpret(graph, sample.feeds[0], RUNTIME.evaluate)
        assert_close(litert(model)(*sample.feeds[0]), want, steps, tolerance_of(graph))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kernels", ["AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"])
def test_random_graphs(seed, kernels):
    sample = random_graph(seed, "float32", RUNTIME.evaluate)
    graph, arrays = sample.graph, sample.feeds[0]
    got = litert(write(graph), OpResolverType[kernels])(*arrays)
    assert_close(got, interpret(graph, arrays, RUNTIME.evaluate), tolerance=tolerance_of(graph))


def _alone(op, *operands):
    """A graph of one operator, and its input."""
    b = Builder(RUNTIME.evaluate)
    x, *others = operands
    inputs = [b.input(TensorType(x.data.dtype, x.data.shape, x.quant))]
    inputs += [b.constant(other.data, quant=other.quant) for other in others]
    return b.finish([b.add(op, *inputs)]), [x.data]


def _weights_with_the_least_int8():
    w = quantized(np.int8, 8, 64, zero_point=0)
    w.data[:, ::3] = -128
    return _alone(ops.FullyConnected(), const(floats(2, 64)), w, const(floats(8)))


def _uneven_resize(dtype):
    return _alone(ops.Resize2D((130, 9), "linear"), quantized(dtype, 1, 33, 4, 2))


def _long_resize():
    return _alone(ops.Resize2D((1, 400_000), "nearest"), const(floats(1, 1, 200_000, 1)))


def _shift_past_the_width():
    return _alone(ops.ShiftRight(), const(np.uint8([255] * 3)), const(np.uint8([7, 8, 99])))


def _empty_softmax():
    return _alone(ops.Softmax(1), const(floats(2, 0)))


@pytest.mark.parametrize(
    "make",
    [
        *(_weights_with_the_least_int8, _long_resize),
        *(_shift_past_the_width, _empty_softmax),
        *(partial(_uneven_resize, dtype) for dtype in (np.int8, np.int16)),
    ],
)
def test_what_litert_would_misread_is_written_another_way(make):
    graph, arrays = make()
    want = interpret(graph, arrays, RUNTIME.evaluate)
    steps = int(bool(graph.outputs[0].quant))
    assert_close(litert(write(graph))(*arrays), want, steps, tolerance_of(graph))


@pytest.mark.parametrize(
    ("depth", "zero_point", "complaint"), [(0, 0, "input is empty"), (3, 900, "cannot give int16")]
)
def test_what_litert_cannot_compute_is_refused(depth, zero_point, complaint):
    op = ops.ReduceMean((1,), quant=Quantization.of(1e-4, zero_point))
    with pytest.raises(UnsupportedError, match=complaint):
        write(_alone(op, quantized(np.int16, 2, depth))[0])


def test_an_activation_is_fused_unless_its_input_is_needed():
    for shared, expected in ((False, ["FULLY_CONNECTED"]), (True, ["FULLY_CONNECTED", "RELU6"])):
        net = Net()
        x = net.apply("FULLY_CONNECTED", net.input(floats(1, 4)), const(floats(3, 4)), -1)
        model = rewritten(net.returns(net.apply("RELU6", x), *[x] * shared).model())
        assert [operation.origin.kind for operation in operations(model)] == expected


def test_all_that_cannot_be_written_is_one_error():
    b = Builder(RUNTIME.evaluate)
    x = b.input(TensorType(np.dtype(np.float32), (4, 2)))
    for index, op in enumerate((ops.Fft(0), ops.Neg(), ops.Fft(0, inverse=True))):
        with b.source(Origin(index, op.kind, f"step{index}")):
            x = b.add(op, x)
    with pytest.raises(UnsupportedError, match=r'"step0".*\n.*"step2"'):
        write(b.finish([x]))


def test_names_and_a_free_batch_survive():
    path = corpus_file("kws_dscnn_int8.tflite")
    model = rewritten(path)
    before, after = RUNTIME.open(path), RUNTIME.open(model)
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    names = [{op.outputs[0].name for op in operations(m)} for m in (path.read_bytes(), model)]
    assert names[0] == names[1]
    (x,) = sample_inputs(path.name, shapes=[(3, 49, 10, 1)])
    assert_close(litert(model)(x), litert(path.read_bytes())(x), steps=1)


@pytest.mark.parametrize("name", model_names(".tflite", ".circle"))
def test_published_models_round_trip(name):
    """We give the same answers from both files, and LiteRT nearly so from the new one."""
    path = corpus_file(name)
    model = rewritten(path)
    original, copy, peer = ours(path), ours(model), litert(model, OpResolverType.AUTO)
    for turn in range(1 + ("lstm" in name)):
        arrays = sample_inputs(name, turn)
        want = original(*arrays)
        assert_close(copy(*arrays), want, tolerance=1e-4)
        # LiteRT's roundings differ from ours by a step, which a deep network amplifies.
        assert_close(peer(*arrays), want, steps=12, tolerance=2e-2 if "dynrange" in name else 1e-4)
    if manifest()[name]["precision"] in ("int8", "uint8"):
        kinds = Counter(operation.origin.kind for operation in operations(model))
        assert kinds["DEQUANTIZE"] == 2 * manifest()[name].get("detector", False)


@pytest.mark.parametrize(
    "name", ["mobilenetv2_f32.onnx", "ppocr_cls_f32.onnx", "magika_f32.onnx", "minilm_l6_f32.onnx"]
)
def test_onnx_models_convert(name):
    path, arrays = corpus_file(name), sample_inputs(name)
    model = rewritten(path, shapes={x["name"]: x["shape"] for x in manifest()[name]["inputs"]})
    want = start_onnxruntime(path)(arrays)
    # Some fifty layers of float32 sums in another order.
    assert_close(litert(model, OpResolverType.AUTO)(*arrays), want, tolerance=1e-4)
