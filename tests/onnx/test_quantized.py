"""Quantized models, as ONNX Runtime's own quantizer writes them."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization

import nnweave
from tests.onnx.models import Const, agree, assemble, assert_same, noise, ours, peer, single


def small_network(rng):
    node = helper.make_node
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("Conv", ["r1", "w2"], ["c2"], pads=[1] * 4, group=4),
        node("Sigmoid", ["c2"], ["gate"]),
        node("Mul", ["gate", "c2"], ["swish"]),
        node("Add", ["swish", "r1"], ["sum"]),
        node("MaxPool", ["sum"], ["max"], kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", ["sum"], ["mean"], kernel_shape=[2, 2], strides=[2, 2]),
        node("LeakyRelu", ["mean"], ["leaky"], alpha=0.1),
        node("Concat", ["max", "leaky"], ["both"], axis=1),
        node("GlobalAveragePool", ["both"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "w3", "b3"], ["hidden"], transB=1),
        node("MatMul", ["hidden", "w4"], ["logits"]),
        node("Softmax", ["logits"], ["y"]),
    ]
    shapes = {
        "w1": (4, 3, 3, 3),
        "b1": (4,),
        "w2": (4, 1, 3, 3),
        "w3": (6, 8),
        "b3": (6,),
        "w4": (6, 5),
    }
    constants = {name: noise(rng, *shape) / 3 for name, shape in shapes.items()}
    feeds = {"x": noise(rng, 4, 3, 8, 8)}
    model = assemble(nodes, feeds, constants, [])
    model.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [4, 5]))
    del model.opset_import[1]
    return model, feeds


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._left = iter([feeds])

    def get_next(self):
        return next(self._left, None)


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [("QDQ", "QInt8", True), ("QDQ", "QUInt8", False), ("QOperator", "QUInt8", True)],
)
def test_static_quantization_runs_in_integers(tmp_path, form, activations, per_channel):
    model, feeds = small_network(np.random.default_rng(0))
    path = tmp_path / "quantized.onnx"
    quantization.quantize_static(
        model,
        path,
        Samples(feeds),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,  # without VNNI, ONNX Runtime's 8-bit products saturate
    )
    # A tie that rounds the other way moves a probability by a step or two of 1/255.
    agree(onnx.load(path), feeds, tolerance=2.5 / 255)
    graph = nnweave.Runtime().import_graph(path).graph
    products = [node for node in graph.nodes if isinstance(node.op, nnweave.ops.Linear)]
    assert len(products) == 4
    assert all(node.inputs[0].quant and node.output.quant for node in products)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization(tmp_path, per_channel):
    model, feeds = small_network(np.random.default_rng(1))
    path, weights = tmp_path / "quantized.onnx", quantization.QuantType.QUInt8
    quantization.quantize_dynamic(model, path, per_channel=per_channel, weight_type=weights)
    agree(onnx.load(path), feeds, tolerance=2.5 / 255)  # as above


@pytest.mark.parametrize(
    ("dtype", "stored"), list(itertools.product([np.uint8, np.int8], range(4)))
)
def test_integer_products_are_exact(dtype, stored):
    """`stored` counts how many of the weights, their zero point and the input's are constant."""
    rng, limits = np.random.default_rng(stored), np.iinfo(dtype)

    def draw(*shape):
        return np.asarray(rng.integers(limits.min, limits.max + 1, shape, dtype))

    def operands(x, *others):
        w, w_zero, x_zero = (Const(a) if i < stored else a for i, a in enumerate(others))
        return x, w, x_zero, w_zero

    x, w, w_zero, x_zero = draw(2, 3, 70), draw(70, 5), draw(5), draw()
    want = (x.astype(np.int32) - x_zero) @ (w.astype(np.int32) - w_zero)
    assert_same(ours(*single("MatMulInteger", *operands(x, w, w_zero, x_zero))), [want])

    x, w, w_zero = draw(1, 4, 5, 5), draw(6, 2, 3, 3), draw(6)
    window = {"pads": [1, 0, 2, 1], "group": 2}
    centred = x.astype(np.float32) - x_zero, w.astype(np.float32) - w_zero.reshape(6, 1, 1, 1)
    (want,) = peer(*single("Conv", *centred, **window))  # whole numbers that float32 holds exactly
    got = ours(*single("ConvInteger", *operands(x, w, w_zero, x_zero), **window))
    assert_same(got, [want.astype(np.int32)])


@pytest.mark.parametrize("values", [[0, 0], [1, 2.5], [-3, -0.5], [-1, 0.3, 4], []])
def test_dynamic_quantize_covers_zero(values):
    agree(*single("DynamicQuantizeLinear", np.array(values, np.float32), outputs=3), tolerance=0)


def test_a_scale_of_zero_dequantizes_to_zero():
    x, scales = np.arange(6, dtype=np.int8).reshape(2, 3), Const(np.array([0, -1, 2], np.float32))
    agree(*single("DequantizeLinear", x, scales), tolerance=0)


@pytest.mark.parametrize("kind", ["DynamicQuantizeMatMul", "QAttention"])
def test_fused_dynamic_products(kind):
    rng = np.random.default_rng(2)
    w, bias = Const(rng.integers(-63, 64, (8, 24), np.int8)), Const(noise(rng, 24))
    x, scale = noise(rng, 2, 3, 8), Const(np.full(24, 0.01, np.float32))
    if kind == "QAttention":
        steps, x_scale, zero = peer(*single("DynamicQuantizeLinear", x, outputs=3))
        operands, options = (steps, w, bias, x_scale, scale, None, zero), {"num_heads": 2}
    else:
        operands, options = (x, w, scale, None, bias), {}
    agree(*single(kind, *operands, domain="com.microsoft", **options))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_lstm(tmp_path, per_channel):
    rng, path = np.random.default_rng(3), tmp_path / "quantized.onnx"
    weights = (Const(noise(rng, 2, *shape) / 3) for shape in [(12, 4), (12, 3), (24,)])
    options = {"hidden_size": 3, "direction": "bidirectional"}
    model, feeds = single("LSTM", noise(rng, 5, 2, 4), *weights, **options)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    quantization.quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    agree(onnx.load(path), feeds, tolerance=0.01)  # half a step of the peer's 8-bit activations


def test_qlinear_where():
    rng = np.random.default_rng(4)
    a, b = rng.integers(0, 256, (2, 3, 5), np.uint8)
    first, second, result = ([Const(np.float32(i / 7)), Const(np.uint8(40 * i))] for i in (1, 2, 3))
    operands = a > b, a, *first, b, *second, *result
    agree(*single("QLinearWhere", *operands, domain="com.microsoft"), steps=1)  # ties
