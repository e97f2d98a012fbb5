"""`precision="fast"` is close to float32, and keeps the meaning of special values."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnweave
from nnweave import compose, ops
from nnweave.compiler import launches
from nnweave.composites import Attention
from nnweave.testing import assert_same, interpret
from nnweave.testing.draft import Sample
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.export.targets import find_target
from nnweave_cpu.lowering.compiler import compile_graph
from tests.support.crossed_cases import with_spare_adders
from tests.support.fast_cases import FAST_CASES
from tests.support.fences import run_fenced
from tests.support.kernel_cases import CASES
from tests.support.rewriting import Sketch
from tests.support.toolchains import ARM64, HOST, X86

TOLERANCE = 5e-3
"""The cost model allows an error of 1.3e-3 of a typical result; this is four such deviations."""
AVX2 = find_target("x86_64", "avx2")
HALF_CASES = "one row", "odd runs", "dynamic image"
LAYERS = {
    "dense": (ops.FullyConnected(), (2, 100, 81), (70,)),
    "dense, rounded first": (ops.FullyConnected(), (2, 9, 296), (280,)),
    "strided": (ops.Conv2D(strides=(3, 3)), (2, 14, 29, 33), (130, 3, 3)),
    "winograd": (ops.Conv2D(pads=((1, 1), (1, 1))), (2, 13, 14, 104), (96, 3, 3)),
}


def kernels_of(graph, target=AVX2, precision="fast"):
    program, _ = compile_graph(graph.copy(), target, evaluate, precision=precision)
    return " ".join(launch.name for launch in launches(program.steps))


def layer(name, reweigh=lambda w: w, finish=lambda s, y: y, bias=0.0):
    s, (op, shape, filters) = Sketch(), LAYERS[name]
    w = s.numbers.standard_normal((*filters, shape[-1]))
    w = s.constant(reweigh(w / np.sqrt(w[0].size)), "f")
    y = s(op, s.floats(*shape), w, s.constant(np.full(filters[0], bias), "f"))
    return s.finish([s.label(finish(s, y), "y")]), s.feed[0]


def runner(graph, precision="fast", **options):
    model = nnweave.GraphModel(graph)
    session = nnweave.load(model, backends=["cpu"], strict=True, precision=precision, **options)
    return lambda x: session.run(x)["y"]


def exact(graph, x):
    with np.errstate(all="ignore"):
        return interpret(graph, [x], evaluate)[0]


@pytest.mark.parametrize(
    ("machine", "crosses"),
    [
        (HOST, True),
        (X86[0], True),
        *(pytest.param(m, False, marks=pytest.mark.slow) for m in X86),
        *(pytest.param(m, True, marks=pytest.mark.slow) for m in X86[4:]),
    ],
    ids=str,
)
def test_kernels_are_close_and_stay_in_their_buffers(machine, crosses, tmp_path):
    machine = with_spare_adders(machine) if crosses else machine
    samples = [case.sample(evaluate) for case in FAST_CASES]
    for sample in samples:
        sample.feeds[0][0].flat[-1] = np.nan  # so that the float32 path runs too
    results = run_fenced(samples, machine, tmp_path, precision="fast")
    for sample, by_feed in zip(samples, results, strict=True):
        for feed, placed in zip(sample.feeds, by_feed, strict=True):
            expected = interpret(sample.graph, feed, evaluate)
            size = np.sqrt(np.mean(np.nan_to_num(expected[0]) ** 2)) or 1
            assert_same([placed[0][0] / size], [expected[0] / size], TOLERANCE)
            for other in placed[1:]:  # one of them is cut up as threads would cut it
                assert_array_equal(other[0], placed[0][0])


@pytest.mark.parametrize(
    "machine", [ARM64[1], pytest.param(ARM64[2], marks=pytest.mark.slow)], ids=str
)
def test_float16_on_arm_is_close_and_keeps_special_values(machine, tmp_path):
    samples = [case.sample(evaluate) for case in FAST_CASES if case.name in HALF_CASES]
    graph, x = layer("dense, rounded first")
    x[0, :5, 3] = np.inf, -np.inf, np.nan, 1e6, 1e30
    x[0, 5:7] *= np.float32([[1e-12], [1e12]])
    x[0, 7], x[1] = 0, graph.nodes[0].inputs[1].data[:9]  # those meet the bound on a sum
    samples.append(Sample("special", graph, [[x]]))
    results = run_fenced(samples, machine, tmp_path, ["start", "end"], "fast")
    for sample, by_feed in zip(samples, results, strict=True):
        assert "float16" in kernels_of(sample.graph, machine.target), sample.name
        for feed, ((found,), _) in zip(sample.feeds, by_feed, strict=True):
            (expected,) = interpret(sample.graph, feed, evaluate)
            finite = np.nan_to_num(expected, posinf=0, neginf=0)
            size = np.maximum(np.abs(finite).max(-1, keepdims=True, initial=0), 1e-30)
            assert_allclose(found / size, expected / size, atol=TOLERANCE)


@pytest.mark.parametrize("cpu", ["avx2", "avx512vnni"])
def test_the_cases_reach_their_kernels(cpu):
    for case in FAST_CASES:
        names = kernels_of(case.sample(evaluate).graph, find_target("x86_64", cpu))
        assert case.kernel in names and "int16" in names, case.name
    for name in LAYERS:
        assert "int16" in kernels_of(layer(name)[0], find_target("x86_64", cpu)), name


@pytest.mark.parametrize("name", LAYERS)
def test_special_values_stay_in_their_rows(name):
    graph, x = layer(name, bias=0.25)
    run, rng = runner(graph), np.random.default_rng(0)
    clean = run(x)
    for numbers in [np.inf], [-np.inf, np.nan], [np.inf] * 300, [1e30, -1e25], [1e6]:
        spoilt = x.copy()
        spoilt[0].flat[rng.choice(x[0].size, len(numbers), replace=False)] = numbers
        found, expected = run(spoilt), exact(graph, spoilt)
        assert_array_equal(found[1], clean[1])
        assert_array_equal(np.isnan(found), np.isnan(expected))
        assert_array_equal(found[np.isinf(expected)], expected[np.isinf(expected)])
        found, expected = (np.nan_to_num(y, posinf=0, neginf=0) for y in (found, expected))
        size = np.maximum(np.abs(expected).max(-1, keepdims=True), 1)
        assert_allclose(found / size, expected / size, atol=TOLERANCE)
    x[0, :8] = 0
    assert (run(x)[0, :2] == 0.25).all()


@pytest.mark.parametrize("name", LAYERS)
def test_the_error_follows_the_size_of_a_sample(name):
    graph, x = layer(name)
    run = runner(graph)
    for size in np.float32([1e-33, 1e-20, 1e-12, 1e17, 1e34]):
        assert_allclose(run(x * size) / size, exact(graph, x), atol=TOLERANCE)


@pytest.mark.parametrize("name", LAYERS)
def test_inputs_may_have_units_of_their_own(name):
    units = 10.0 ** np.random.default_rng(0).uniform(-4, 4, LAYERS[name][1][-1])
    graph, x = layer(name, lambda w: w / units)
    x = (x * units).astype(np.float32)
    assert_allclose(runner(graph)(x), exact(graph, x), atol=TOLERANCE)


@pytest.mark.parametrize("name", ["dense", "dense, rounded first"])
def test_the_largest_sums_do_not_overflow(name):
    """A row that equals a channel's weights meets the bound of Cauchy and Schwarz."""
    for reweigh in np.sign, np.abs, lambda w: w**9:
        graph, x = layer(name, reweigh)
        weights = graph.nodes[0].inputs[1].data
        x[0, :9], x[1, :9] = weights[:9], -weights[:9]
        x[0, 8] = np.arange(x.shape[-1]) == 0  # the largest level that an activation gets
        bound = np.linalg.norm(x, axis=-1, keepdims=True) * np.linalg.norm(weights, axis=-1)
        assert_allclose(runner(graph)(x) / bound, exact(graph, x) / bound, atol=TOLERANCE)


def test_layers_whose_meaning_could_change_stay_in_float32():
    selection, _ = layer("dense", lambda w: np.eye(*w.shape))
    infinite, _ = layer("dense", lambda w: np.where(w == w.max(), np.inf, w))
    stepped, _ = layer("dense", finish=lambda s, y: s(ops.Floor(), y))
    for graph in selection, infinite, stepped:
        assert "int16" not in kernels_of(graph)


def test_integer_layers_are_unchanged():
    for case in [case for case in CASES if case.element.quantized][::4]:
        graph = case.sample(evaluate).graph
        full, fast = (
            compile_graph(graph.copy(), AVX2, evaluate, precision=p) for p in ("full", "fast")
        )
        assert full[1].keys() == fast[1].keys()


@pytest.mark.parametrize("name", LAYERS)
def test_threads_give_the_same_bits(name):
    graph, x = layer(name)
    assert_array_equal(runner(graph, threads=3)(x), runner(graph, threads=1)(x))


def attention_of(keys=333, **window):
    """Its one input holds the queries, keys and values of two samples."""
    s = Sketch()
    x = s.floats(2, 3, keys, 50)
    parts = [compose.narrow(s, x, 1, n, 1) for n in range(3)]
    positions = [s.constant(np.arange(keys).reshape(1, 1, -1, 1))] if window else []
    return s.finish([s.label(s(Attention(0.3, **window), *parts, *positions), "y")]), s.feed[0]


@pytest.mark.parametrize("window", [{}, {"after": 0}, {"before": 70, "after": 3}], ids=str)
def test_attention_keeps_special_values_in_their_place(window):
    graph, x = attention_of(**window)
    assert "int16" in kernels_of(graph)
    run, in_floats = runner(graph), runner(graph, "full")
    clean = run(x)
    assert_allclose(clean, exact(graph, x), atol=TOLERANCE)
    for part, number in [*product(range(3), (np.nan, np.inf, -np.inf)), (2, 1e4), (2, -1e30)]:
        spoilt = x.copy()
        spoilt[0, part, 200, 7] = number
        found = run(spoilt)
        assert_array_equal(found[1], clean[1])
        assert_allclose(found, in_floats(spoilt), TOLERANCE, TOLERANCE)
    for size in np.float32([1e-33, 1e-7, 1e7, 1e30]):
        scaled = x.copy()
        scaled[:, 2] *= size
        assert_allclose(run(scaled) / size, clean, atol=TOLERANCE)


def test_later_tokens_do_not_coarsen_causal_attention():
    graph, x = attention_of(after=0)
    run, louder = runner(graph), x.copy()
    louder[:, :, 100:] *= 1000
    assert_array_equal(run(louder)[:, :, :100], run(x)[:, :, :100])
