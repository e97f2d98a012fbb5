"""Sizes that are parameters, so that layers share code. `test_kernels.py` checks the results."""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Builder, TensorType, float32, symbol
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.platform.processor import host_target
from tests.support.crossed_cases import with_adders


def kernels_for_border(shape):
    b = Builder(evaluate)
    padded = compose.pad(b, b.input(TensorType(float32, shape)), ((1, 1), (0, 0)))
    program, kernels = compile_graph(b.finish([padded]), host_target(), evaluate)
    return set(kernels), [step.parameters for step in program.steps]


def test_copies_and_fills_of_other_sizes_have_the_same_code():
    (small, small_sizes), (large, large_sizes) = map(kernels_for_border, [(5, 300), (9, 1001)])
    assert small == large
    assert any(300 in sizes for sizes in small_sizes)
    assert any(1001 in sizes for sizes in large_sizes)


def shared_kernels(op, shapes, weight_shapes, kind):
    """How many launches and kernels of a kind there are, for one layer on each shape."""
    b, numbers = Builder(evaluate), np.random.default_rng(0)
    results = []
    for shape, weight_shape in zip(shapes, weight_shapes, strict=True):
        w, bias = (numbers.standard_normal(x, np.float32) for x in (weight_shape, weight_shape[0]))
        x = b.input(TensorType(float32, shape))
        results.append(b.add(op, x, b.constant(w), b.constant(bias)))
    program, _ = compile_graph(b.finish(results), with_adders(host_target()), evaluate)
    symbols = [step.kernel for step in program.steps if kind in step.name]
    return len(symbols), len(set(symbols))


def test_long_rows_are_scaled_by_the_same_code():
    shapes, weights = [(30, 256), (50, 448)], [(300, 256), (400, 448)]
    assert shared_kernels(ops.FullyConnected(), shapes, weights, "round rows") == (2, 1)


def test_a_slight_layer_is_not_crossed_unless_many_are_like_it():
    shapes, weights = [(4000, 128), *[(30, 128)] * 3], [(200, 128), *[(192, 128)] * 3]
    assert shared_kernels(ops.FullyConnected(), shapes[:2], weights[:2], "crossed") == (1, 1)
    assert shared_kernels(ops.FullyConnected(), shapes, weights, "crossed") == (4, 2)


def test_the_levels_of_a_pyramid_have_the_same_code():
    n = symbol("n")
    shapes = [(1, scale * n + 2, scale * n + 2, 32) for scale in (1, 8, 2)]
    launches, kernels = shared_kernels(ops.Conv2D(), shapes, [(32, 3, 3, 32)] * 3, "winograd")
    assert (launches, kernels) == (3, 1)
