"""Seeded random networks against LiteRT, which exercise the rewrites between operators."""

import os

import numpy as np
import pytest

from tests.tflite.harness import (
    RUNTIME,
    Net,
    assert_close,
    litert,
    ours,
    rewritten,
)
from tests.tflite.quantized_net import QuantizedNet
from tests.tflite.random_net import RandomNet

GRAPHS = int(os.environ.get("NNWEAVE_RANDOM_GRAPHS", "60"))
TOLERANCE = 1e-4  # a dozen layers of float32 sums in another order


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_network(seed):
    net = RandomNet(seed, Net())
    want = litert(net.model)(net.x)
    assert_close(ours(net.model)(net.x), want, tolerance=TOLERANCE)
    assert_close(litert(rewritten(net.model))(net.x), want, tolerance=TOLERANCE)


@pytest.mark.parametrize("seed", range(GRAPHS // 10))
def test_random_quantized_network(seed):
    """Errors of one step add up over layers, so LiteRT checks each operator on our own operands.

    Then the default backends, which fuse what nobody asks for, must give those very bits.
    """
    grown = RandomNet(seed, net := QuantizedNet([np.int8, np.uint8][seed % 2]))
    x, tensors = net.samples[net.inputs[0]].data, net.graph.record["tensors"]
    names = {index: tensors[index]["name"] for index in net.samples}
    every = RUNTIME.load(grown.model, backends=["builtin"], outputs=names.values()).run(x)
    for case, read, written in net.steps:
        want = litert(case.model())(*(every[names[index]] for index in read))
        assert_close([every[names[written]]], want, steps=1)
    fused = RUNTIME.load(grown.model, strict=True).run(x)
    assert_close(list(fused.values()), [every[name] for name in fused])
