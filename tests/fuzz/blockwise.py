"""Damaged TFLite files whose weights have a scale for each block, or are int4 by channel."""

import random
from functools import cache

import numpy as np

from nnweave.ir import Quantization
from tests.tflite import damage, fuzz, harness
from tests.tflite.harness import Case, Net, const, floats, out
from tests.tflite.samples import int4

ROUNDED_ACTIVATIONS = 2e-2
"""Of the largest output. `cpu` rounds activations to 8 bits, as LiteRT does; `builtin` does not."""


def blockwise(channels, depth, block, bias=None):
    net = Net()
    scales = floats(channels, depth // block, low=0.005, high=0.02).astype(np.float16)
    details = {"scales": const(scales).declare(net.graph), "zero_points": -1, "block_size": block}
    weights = int4(channels, depth, quant=None)
    weights.fields["quantization"] = {"details": details | {"kind": "BlockwiseQuantization"}}
    bias = const(floats(channels) if bias is None else bias)
    x, y = net.input(floats(2, depth)), out("f", shape=(2, channels))
    return net.returns(net.apply("FULLY_CONNECTED", x, weights, bias, to=y)).model()


@cache
def models():
    harness.reseed(0)
    table = int4(128, 512, quant=Quantization.of(floats(128, low=0.005, high=0.02), 0, 0))
    return [
        *(blockwise(*sizes) for sizes in [(4, 64, 32), (5, 96, 32), (3, 64, 64), (128, 512, 32)]),
        Case("EMBEDDING_LOOKUP", [np.int32([2, 0]), table], out("f")).model(),
    ]


def attempt(seed, backend):
    r = random.Random(seed)
    spoil = r.choice([damage.well_formed] * 3 + [damage.changed_bytes])
    model = spoil(r, r.choice(models()))
    return fuzz.attempt(seed, backend, model=model, tolerance=ROUNDED_ACTIVATIONS)
