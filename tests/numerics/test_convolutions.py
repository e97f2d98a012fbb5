"""Fast convolutions keep each input inside its window, against builtin's direct sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnweave
from nnweave import ops
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.export import export
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.platform.processor import host_target
from tests.support.interpreter import interpret
from tests.support.rewriting import Sketch
from tests.support.toolchains import HOST, Job

SUM_TOLERANCE = 2e-4
"""Winograd's error is near 1e-5 of the largest sum, and the weights keep sums under 10."""
SAME = ((1, 1), (1, 1))
WINOGRAD = {
    "3x3": (ops.Conv2D(pads=SAME), (2, 21, 22, 32), (35, 3, 3)),
    "5x5": (ops.Conv2D(), (2, 25, 24, 32), (32, 5, 5)),
    "one axis": (ops.Conv2D(), (2, 1, 91, 48), (50, 1, 5)),
    "strided": (ops.Conv2D(strides=(2, 2), pads=((3, 3), (3, 3))), (2, 45, 51, 3), (64, 7, 7)),
    "dilated": (ops.Conv2D(dilations=(2, 2)), (2, 28, 27, 48), (64, 3, 3)),
}
PADDED_FILTERS = {
    "widened": (ops.Conv2D(), (2, 2, 203, 1), (1, 1, 32)),
    "transposed": (ops.ConvTranspose2D(strides=(2, 2), pads=SAME), (2, 9, 8, 5), (6, 3, 3)),
    "transposed, dilated": (
        ops.ConvTranspose2D(strides=(3, 2), dilations=(2, 3)),
        (2, 6, 7, 4),
        (3, 2, 3),
    ),
    "transposed, depthwise": (
        ops.ConvTranspose2D(strides=(1, 4), groups=6),
        (2, 5, 9, 6),
        (6, 1, 3),
    ),
}


def convolution(op, shape, filters, finish=lambda s, y: y, reweigh=lambda w: w):
    s = Sketch()
    w = s.numbers.standard_normal((*filters, shape[3] // op.groups))
    w = s.constant(reweigh(w / np.sqrt(w[0].size)), "f")
    y = s(op, s.floats(*shape), w, s.constant(np.zeros(filters[0]), "f"))
    return s.finish([s.label(finish(s, y), "y")]), s.feed[0]


def runner(graph, **options):
    session = nnweave.load(nnweave.GraphModel(graph), backends=["cpu"], strict=True, **options)
    return lambda x: session.run(x)["y"]


def uses_winograd(graph):
    program, _ = compile_graph(graph.copy(), host_target(), evaluate)
    return any(step.name.startswith("winograd") for step in program.steps)


def scattered(rng, x, numbers):
    """A copy with these numbers at random places in its first sample."""
    x = x.copy()
    x[0].flat[rng.choice(x[0].size, len(numbers), replace=False)] = numbers
    return x


@pytest.mark.parametrize("case", WINOGRAD | PADDED_FILTERS)
def test_each_input_stays_in_its_window(case):
    graph, x = convolution(*(WINOGRAD | PADDED_FILTERS)[case])
    run, rng = runner(graph), np.random.default_rng(0)
    assert uses_winograd(graph) == (case in WINOGRAD)
    for _ in range(6):
        spoiled = scattered(rng, x, [np.inf, -np.inf, np.nan])
        found = run(spoiled)
        assert_allclose(found, interpret(graph, [spoiled])[0], atol=SUM_TOLERANCE)
        assert_array_equal(found[1], run(x)[1])

    for share in (0.003, 0.03, 0.1):
        sparse = x * (rng.random((*x.shape[:3], 1)) < share)
        (expected,), found = interpret(graph, [sparse]), run(sparse)
        assert_array_equal(found[expected == 0], 0)
        assert_allclose(found, expected, atol=SUM_TOLERANCE)


def test_no_data_values_spare_the_pixels_beside_them():
    graph, x = convolution(*WINOGRAD["3x3"])
    marked = scattered(np.random.default_rng(1), x, [1e9, -1e9, 3e38])
    (plain,), (expected,) = interpret(graph, [x]), interpret(graph, [marked])
    beside = expected == plain
    assert_allclose(runner(graph)(marked)[beside], plain[beside], atol=SUM_TOLERANCE)


@pytest.mark.parametrize(
    "reweigh",
    [lambda w: np.round(w * 30), lambda w: np.round((w - w[:, ::-1]) * 30) / 8],
    ids=["whole numbers", "differences"],
)
def test_a_filter_that_cancels_exactly_keeps_its_zeros(reweigh):
    graph, x = convolution(*WINOGRAD["3x3"], reweigh=reweigh)
    x = np.stack([np.full_like(x[0], 7), np.round(x[1])])
    (expected,) = interpret(graph, [x])
    assert (expected == 0).any()
    assert_array_equal(runner(graph)(x), expected)


def test_the_option_turns_winograd_off():
    """Sums of small multiples of 1 / 8 are exact in a direct convolution."""
    graph, x = convolution(*WINOGRAD["3x3"], reweigh=lambda w: np.round(w * 100) / 8)
    x = np.round(x * 10)
    (expected,) = interpret(graph, [x])
    assert not np.array_equal(runner(graph)(x), expected)
    assert_array_equal(runner(graph, backend_options={"cpu": {"winograd": False}})(x), expected)


@pytest.mark.parametrize("winograd", [True, False])
def test_exported_code_has_the_check_and_the_option(winograd, tmp_path):
    HOST.require()
    graph, x = convolution(*WINOGRAD["3x3"], reweigh=lambda w: np.round(w * 100) + 0.5)
    x = scattered(np.random.default_rng(2), np.round(x), [np.inf, np.nan])
    (expected,) = interpret(graph, [x])
    exported = export(nnweave.GraphModel(graph), winograd=winograd)
    (((found,),),) = HOST.run([Job.of(exported, [[x]])], tmp_path, fences=["end"])
    assert_allclose(found, expected, atol=100 * SUM_TOLERANCE)
    assert np.array_equal(found, expected, equal_nan=True) != winograd


def first_channel(change):
    return lambda w: np.concatenate([change(w[:1]), w[1:]])


def leaky(s, y):
    return s(ops.Where(), s(ops.Less(), 0, y), y, s(ops.Mul(), y, 0.1))


def root_mean_square(s, y):
    return s(ops.Sqrt(), s(ops.ReduceMean((1, 2)), s(ops.Mul(), y, y)))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"reweigh": np.abs}, False),
        ({"reweigh": first_channel(lambda w: -np.abs(w))}, False),
        ({"reweigh": first_channel(lambda w: np.abs(w) * 1e-9)}, True),
        ({"finish": lambda s, y: s(ops.Floor(), y)}, False),
        ({"finish": lambda s, y: s(ops.Log(), s(ops.Clip(low=0), y))}, False),
        ({"finish": leaky}, True),
        ({"finish": root_mean_square}, True),
    ],
)
def test_signs_and_readers_rule_winograd_out(change, expected):
    graph, _ = convolution(*WINOGRAD["3x3"], **change)
    assert uses_winograd(graph) == expected
