"""What we write gives the right answer on TFLite Micro, or TFLite Micro refuses it."""

import itertools

import numpy as np
import pytest

import nnweave_quantize as nq
from nnweave import compose, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Builder, Quantization, TensorType
from nnweave.testing import interpret, operator_sample, tolerance_of
from tests.quantize.models import DIGITS
from tests.support.embedded import start_micro
from tests.tflite import programs
from tests.tflite.harness import RUNTIME, assert_close, litert, ours, rewritten
from tests.tflite.test_writer import INT16_STEPS, SAMPLES, operations, write

pytestmark = pytest.mark.filterwarnings("ignore:the format has no kernel")
SEQUENCE = np.float32([[1, 2, -1], [-9, 0.5, 1], [0.1, 0.2, 0.3]])


def micro(model, arrays, outputs=1):
    """`None` if it refuses the model."""
    try:
        return start_micro(model, outputs)(*arrays)
    except RuntimeError:
        return None


@pytest.mark.filterwarnings("ignore:.*block-quantized tensor")
def test_each_operator_is_right_or_refused():
    computed = 0
    for kind, element in SAMPLES:
        if element.dtype not in (np.float32, np.int8):
            continue
        for flavour in ("varied", "unusual"):
            sample = operator_sample(kind, element, RUNTIME.evaluate, flavour)
            graph, arrays = sample.graph, sample.feeds[0]
            try:
                got = micro(write(graph), arrays, len(graph.outputs))
            except UnsupportedError:
                continue
            if got is not None:
                steps = max(
                    (INT16_STEPS if y.dtype == np.int16 else 1) * bool(y.quant)
                    for y in graph.outputs
                )
                want = interpret(graph, arrays, RUNTIME.evaluate)
                assert_close(got, want, steps, tolerance_of(graph))
                computed += 1
    assert computed > 150


@pytest.mark.parametrize("seed", range(12))
def test_per_channel_conversions_use_every_channels_scale(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 6, rng.integers(1, 5)).tolist())
    axis, dtype = int(rng.integers(len(shape))), np.dtype([np.int8, np.int16][seed % 2])
    zero_points = rng.integers(-20, 20, shape[axis]) * (dtype == np.int8)
    quant = Quantization.of(rng.uniform(0.02, 0.2, shape[axis]), zero_points, axis)
    b = Builder(RUNTIME.evaluate)
    stored = b.add(ops.Quantize(dtype, quant), b.input(TensorType(np.dtype(np.float32), shape)))
    graph = b.finish([b.add(ops.Dequantize(), stored)])
    model, arrays = write(graph), [rng.uniform(-3, 3, shape).astype(np.float32)]
    want = interpret(graph, arrays, RUNTIME.evaluate)
    for got in micro(model, arrays), litert(model)(*arrays), ours(model)(*arrays):
        assert_close(got, want)


@pytest.mark.parametrize("scheme", ["int8", "int16", "weights", "dynamic"])
def test_a_quantized_network_is_right_or_refused(tmp_path, scheme):
    images = np.load(DIGITS.with_name("held_out.npz"))["image"][:8]
    source = nq.Model(DIGITS, backends=["builtin"])
    nq.quantize(source, images, scheme=scheme).save(path := tmp_path / "q.tflite")
    assert path.stat().st_size < 0.6 * DIGITS.stat().st_size
    for model in path.read_bytes(), rewritten(path):
        got = micro(model, [images[:1]])
        assert got is not None or scheme == "dynamic"
        if got:  # float sums in another order, or two steps of the probabilities
            assert_close(
                got, ours(path)(images[:1]), tolerance=1e-5 if scheme == "weights" else 0.01
            )
        # LiteRT need not compute the weights again in each run.
        all_ = operations(model)
        writers = {y: each.origin.kind for each in all_ for y in each.outputs}
        layers = [each for each in all_ if "CONV" in each.origin.kind]
        assert {writers.get(layer.inputs[1]) for layer in layers} <= {None, "DEQUANTIZE"}


def constant_results():
    """A branch and a loop that each give a constant."""
    b = Builder(RUNTIME.evaluate)
    x = b.input(TensorType(np.dtype(np.float32), (3,)))
    fixed = np.float32([4, 5, 6])

    def is_small(b, x):
        total = compose.reduce(b, ops.ReduceSum, x, [0], keepdims=False)
        return compose.apply(b, ops.Less(), total, 1)

    def body(b, carried):
        y = b.add(ops.Add(), *carried)
        return is_small(b, y), [y, b.constant(fixed)], []

    branches = (lambda b: [b.constant(fixed)]), (lambda b: [b.add(ops.Neg(), x)])
    chosen = compose.if_(b, is_small(b, x), *branches)
    looped, _ = compose.while_(b, is_small(b, x), body, [x, x])
    return b.finish([*chosen, *looped])


def test_control_flow_and_variables_are_right_or_refused():
    graph = constant_results()
    model = write(graph)
    on_litert = litert(model)
    for x in SEQUENCE:
        want = interpret(graph, [x], RUNTIME.evaluate)
        assert_close(on_litert(x), want)
        assert_close(micro(model, [x], 3) or want, want)
    computed = 0
    for program, x in itertools.product(programs.PROGRAMS, SEQUENCE):
        want = litert(model := program().model())(x)
        if got := micro(rewritten(model), [x], len(want)):
            assert_close(got, want)
            computed += 1
    assert computed
