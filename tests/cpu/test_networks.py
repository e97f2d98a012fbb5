"""Seeded networks that are large enough for Winograd's kernel, pipelines and threads."""

import random

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.graph_model import GraphModel
from nnweave.testing import Rig
from nnweave_builtin.kernels import evaluate
from tests.support import kernel_cases as k


def pool(d, x):
    window, stride, before = (d.pick(2, 3), d.pick(2, 3)), d.pick(1, 2), d.pick(0, 1)
    geometry = {"strides": (stride, stride), "pads": ((before, 2), (before, 2))}
    mean = ops.AveragePool2D(window, quant=d.result_quant(x), **geometry)
    return d.b.add(d.pick(mean, ops.MaxPool2D(window, **{**geometry, "pads": ((1, 1), (1, 1))})), x)


def layer(r):
    channels, taps = r.choice([3, 8, 12, 17, 24, 40, 72]), r.choice([2, 3, 3, 3, 5])

    def same_width(*layers):
        return lambda d, x: k.residual(*layers, k.conv(x.shape[3]))(d, x)

    def branches(d, x):
        y = k.conv(channels, (taps, taps))(d, x)
        return compose.concat(d.b, [k.RELU(d, y), y], 3)

    return r.choice(
        [
            *[k.conv(channels, spread=r.choice([8, 40]))] * 3,
            *[k.depthwise(taps, r.choice([1, 1, 2]), r.choice([1, 1, 1, 2]))] * 3,
            k.conv(channels, (taps, r.choice([1, 3, taps])), r.choice([1, 1, 2])),
            k.conv(72, (3, 3), dilation=r.choice([2, 3])),
            same_width(k.conv(channels), k.RELU, k.depthwise(taps)),
            lambda d, x: d.b.add(ops.HardSwish(quant=d.result_quant(x)), x),
            k.RELU,
            branches,
            pool,
        ]
    )


def network(seed):
    r = random.Random(seed)
    element, channels = r.choice([k.FLOAT, k.FLOAT, k.INT8, k.UINT8]), r.choice([3, 16, 21])
    layers = [layer(r) for _ in range(r.randint(3, 7))]
    if r.random() < 0.3:
        shape, layers = (2, k.N, k.M, channels), [k.repeated(1, 2, 3, 1), *layers]
    else:
        shape = (r.choice([1, 1, 2]), r.randint(30, 70), r.randint(30, 90), channels)
    return k.Case(f"network {seed}", "", element, shape, k.chain(*layers)).sample(evaluate)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 400))]
)
def test_network(seed, imitate):
    imitate(seed // 2)
    assert Rig("cpu", options={"threads": 1 + seed % 2}).check(network(seed)) is None


@pytest.mark.parametrize("seed", range(100, 106))
def test_a_run_leaves_nothing_for_the_next(seed):
    """Borders and slack in a reused arena hold what the last run, of any shape, put there."""
    graph, (*others, feed) = (sample := network(seed)).graph, sample.feeds[::-1]
    fresh, used = (nnweave.load(GraphModel(graph), backends=["cpu"]) for _ in range(2))
    for (x,) in (*others, feed) * 4:  # often enough for a direct call
        used.run(np.full_like(x, np.nan if x.dtype.kind == "f" else np.iinfo(x.dtype).max))
    np.testing.assert_equal(used.run(*feed), fresh.run(*feed))
