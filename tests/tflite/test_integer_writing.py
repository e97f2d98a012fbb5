"""Integer operators stay integer in a file, though LiteRT has no kernel for their very types."""

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.ir import Builder, Quantization, TensorType, float32, int8, int16, uint8
from nnweave.testing import interpret
from tests.support.corpus import corpus_file, sample_inputs
from tests.support.embedded import left_to_the_cpu, start_micro
from tests.tflite.cases.recurrent import integer_lstms
from tests.tflite.harness import RUNTIME, assert_close, litert, ours, reseed, rewritten
from tests.tflite.test_writer import operations, write

Q = Quantization.of
rng = np.random.default_rng(0)


def stored(type_):
    limits = np.iinfo(type_.dtype)
    return rng.integers(limits.min, limits.max, type_.shape, type_.dtype, endpoint=True)


def check(type_, build, steps=1):
    """It is right on both runtimes, and has no float tensor."""
    b = Builder(RUNTIME.evaluate)
    graph = b.finish([build(b, b.input(type_))])
    model, x = write(graph), stored(type_)
    assert all(y.dtype != float32 for each in operations(model) for y in each.outputs)
    want = interpret(graph, [x], RUNTIME.evaluate)
    assert_close(litert(model)(x), want, steps)
    layers = [each for each in operations(model) if each.origin.kind != "QUANTIZE"]
    if all(each.outputs[0].dtype != uint8 for each in layers):  # TFLite Micro has no such kernels
        assert_close(start_micro(model)(x), want, steps)
    return [each.origin.kind for each in operations(model)]


def layer(b, op, x, shape, dtype=int8, quant=None):
    quant = quant or Q(rng.uniform(0.001, 0.002, shape[0]), 0, 0)
    weights = b.constant(stored(TensorType(dtype, shape)), quant=quant)
    bias = b.constant(rng.integers(-999, 999, shape[0]), ops.accumulator_dtype(x.type))
    return b.add(op, x, weights, bias)


def test_uint8_activations_with_int8_weights_are_converted_only_at_the_edges():
    def network(b, x):
        y = compose.pad(b, x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        y = b.add(ops.Clip(0), layer(b, ops.Conv2D(quant=Q(0.05, 100)), y, (4, 3, 3, 4)))
        return b.add(ops.Add(quant=Q(0.1, 90)), x, y)

    kinds = check(TensorType(uint8, (1, 5, 5, 4), Q(0.03, 117)), network)
    assert kinds == ["QUANTIZE", "PAD", "CONV_2D", "ADD", "QUANTIZE"]


@pytest.mark.parametrize("x", [int8, uint8], ids=str)
@pytest.mark.parametrize(("w", "zero_point"), [(int8, 0), (int8, 9), (uint8, 128), (uint8, 99)])
def test_any_pair_of_signs_has_a_product(x, w, zero_point):
    op, quant = ops.FullyConnected(quant=Q(0.05, 100)), Q(0.002, zero_point)
    check(TensorType(x, (3, 8), Q(0.03, 17)), lambda b, x: layer(b, op, x, (5, 8), w, quant))


def test_uint8_matrices_are_multiplied_in_int8():
    op = ops.MatMul(quant=Q(0.5, 120))
    check(TensorType(uint8, (2, 6, 6), Q(0.03, 117)), lambda b, x: b.add(op, x, x))


@pytest.mark.parametrize(
    ("x", "y"),
    [((int8, Q(0.03, 17)), (int16, Q(2e-4))), ((int16, Q(1e-4)), (int8, Q(0.02, -100)))],
)
def test_a_layer_may_change_the_width(x, y):
    op = ops.FullyConnected(dtype=y[0], quant=y[1])
    check(TensorType(x[0], (3, 8), x[1]), lambda b, x: layer(b, op, x, (5, 8)))


@pytest.mark.parametrize("scale", [1 / 255, 1 / 400, 1 / 4000])
@pytest.mark.parametrize("kind", [ops.Sigmoid, ops.Tanh, lambda quant: ops.Softmax(1, quant=quant)])
def test_results_may_have_any_scale(kind, scale):
    op = kind(quant=Q(scale, -128))
    check(TensorType(int8, (16, 16), Q(0.03, 17)), lambda b, x: b.add(op, x))


@pytest.mark.parametrize("reach", [2, 9, 300])
@pytest.mark.parametrize("kind", [ops.HardSwish, ops.Gelu])
def test_activations_in_int16(kind, reach):
    quant = Q(reach / 32767)
    # The gate is off by a step of its own, and Gelu's tanh form by 0.0005.
    steps = 3 + (kind is ops.Gelu) * int(5e-4 / quant.scale)
    check(TensorType(int16, (64, 64), quant), lambda b, x: b.add(kind(quant=quant), x), steps)


@pytest.mark.parametrize(("window", "pads"), [((2, 2), (0, 0)), ((6, 6), (0, 0)), ((9, 9), (0, 3))])
def test_an_average_may_change_the_scale(window, pads):
    op = ops.AveragePool2D(window=window, pads=(pads, pads), quant=Q(0.01, -9))
    check(TensorType(int8, (1, 6, 6, 8), Q(0.04, 17)), lambda b, x: b.add(op, x))


def test_a_hard_sigmoid_between_integers_is_integer():
    def hard_sigmoid(b, x):
        line = compose.apply(b, ops.Mul(), b.add(ops.Dequantize(), x), 1 / 6)
        clipped = b.add(ops.Clip(0, 1), compose.apply(b, ops.Add(), line, 0.5))
        return b.add(ops.Quantize(int8, Q(1 / 250, -128)), clipped)

    check(TensorType(int8, (16, 16), Q(0.04, 17)), hard_sigmoid)


def test_plain_integer_edges_get_their_scales(tmp_path):
    b = Builder(RUNTIME.evaluate)
    x = b.add(ops.Reinterpret(int8, Q(0.5, 3)), b.input(TensorType(int8, (2, 4))))
    y = b.add(ops.Reinterpret(int8), b.add(ops.Abs(quant=Q(0.25, -128)), x))
    model = write(b.finish([compose.reshape(b, y, (8,))]))
    opened = RUNTIME.open(model)
    assert [s.quantization for s in (*opened.inputs, *opened.outputs)] == [Q(0.5, 3), Q(0.25, -128)]
    assert left_to_the_cpu(model, tmp_path) == []


def test_a_layer_that_must_become_float_is_named():
    b = Builder(RUNTIME.evaluate)
    x = b.input(TensorType(int8, (4,), Q(0.04)))
    with pytest.warns(UserWarning, match="no kernel for such a Sin in int8"):
        write(b.finish([b.add(ops.Sin(quant=Q(0.01)), x)]))


def test_vela_takes_an_arg_max_in_float(tmp_path):
    b = Builder(RUNTIME.evaluate)
    x = b.input(type_ := TensorType(int8, (16, 40), Q(0.04)))
    graph, x = b.finish([b.add(ops.ArgMax(1), b.add(ops.Dequantize(), x))]), stored(type_) // 32
    assert_close(litert(write(graph))(x), interpret(graph, [x], RUNTIME.evaluate))
    assert len(left_to_the_cpu(write(graph), tmp_path)) >= 3


def test_vela_takes_hard_swish_in_float_and_int16_layers(tmp_path):
    b = Builder(RUNTIME.evaluate)
    y = b.add(ops.HardSwish(), b.input(TensorType(float32, (4, 8))))
    y = b.add(ops.HardSwish(quant=Q(2e-4)), b.add(ops.Quantize(int16, Q(2e-4)), y))
    graph, x = b.finish([y]), rng.uniform(-5, 5, (4, 8)).astype(float32)
    assert_close(litert(write(graph))(x), interpret(graph, [x], RUNTIME.evaluate), steps=3)
    assert len(left_to_the_cpu(write(graph), tmp_path)) == 4  # the float one, and QUANTIZE


def test_integer_lstms_keep_their_answers_and_plain_ones_their_operator():
    reseed(0)
    whole = 0
    for case in list(integer_lstms())[::3]:
        model = rewritten(original := case.model())
        before, after = ours(original), ours(model)
        is_whole = "UNIDIRECTIONAL_SEQUENCE_LSTM" in [op.origin.kind for op in operations(model)]
        runs = [after, litert(model)] if is_whole else [after]
        whole += is_whole
        for _ in range(3):
            want = before(*case.arrays)
            for run in runs:
                assert_close(run(*case.arrays), want, case.steps)
    assert whole


def test_a_published_lstm_stays_on_the_npu(tmp_path):
    path = corpus_file("dtln_lstm_int8.tflite")
    model = rewritten(path)
    original, copy = start_micro(path.read_bytes()), start_micro(model)
    for turn in range(3):
        arrays = sample_inputs(path.name, turn)
        assert_close(copy(*arrays), original(*arrays))
    assert left_to_the_cpu(model, tmp_path) == []
